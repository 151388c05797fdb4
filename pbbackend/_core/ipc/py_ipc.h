/* What the bindings share. Only files named py_* include Python.h; they run with the GIL unless they say so. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "ipc/clock.h"
#include "log/hub_layout.h"

/* The longest that a wait goes without looking at signals and at its peer. */
#define PB_SLICE_NS (50 * PB_MILLISECOND)

#define PB_METHOD(name, function, flags, doc) {name, (PyCFunction)(void (*)(void))(function), flags, doc}

extern PyTypeObject pb_mapping_type, pb_claim_type, pb_mutex_type, pb_futex_type, pb_frames_type, pb_control_type;

/* What follows `offset` in a Mapping, if that is at least `size` bytes; else NULL with an exception.
 * `available` may be NULL. */
void *pb_mapping_at(PyObject *mapping, Py_ssize_t offset, size_t size, size_t *available);

/* Whether another Claim holds the byte. False too if this one is closed. */
bool pb_claim_is_held(PyObject *claim, int64_t byte);
void pb_claims_close_in_child(void);

typedef struct {
    PyObject_HEAD
    PyObject *mapping;
    pb_control *shared;
} pb_control_object;

/* Gives the slot to a new writer. False with an exception: BrokenPipeError if the hub has closed. */
bool pb_control_enter(pb_control_object *self, uint32_t slot);

static inline PyObject *pb_raise_errno(int error) {
    errno = error;
    return PyErr_SetFromErrno(PyExc_OSError);
}

/* Clamps a timeout to what one system call may wait. */
static inline int64_t pb_slice_ns(double timeout_s) {
    return timeout_s * 1e9 >= (double)PB_SLICE_NS ? PB_SLICE_NS : timeout_s > 0 ? (int64_t)(timeout_s * 1e9) : 0;
}
