/* What the bindings share. Only files named py_* include Python.h; they run with the GIL unless they say so. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>

#include "ipc/clock.h"

/* The longest that a wait goes without checking for signals and for its peer's death. */
#define PB_SLICE_NS (50 * PB_MILLISECOND)

#define PB_METHOD(name, function, flags, doc) {name, (PyCFunction)(void (*)(void))(function), flags, doc}

static inline PyObject *pb_raise_errno(int error) {
    errno = error;
    return PyErr_SetFromErrno(PyExc_OSError);
}

/* Clamps a timeout to what one system call may wait. */
static inline int64_t pb_slice_ns(double timeout_s) {
    return timeout_s * 1e9 >= (double)PB_SLICE_NS ? PB_SLICE_NS : timeout_s > 0 ? (int64_t)(timeout_s * 1e9) : 0;
}
