/* The type Control. */
#pragma once

#include "ipc/py_common.h"
#include "log/hub_layout.h"

extern PyTypeObject pb_control_type;

typedef struct {
    PyObject_HEAD
    PyObject *mapping;
    pb_control *shared;
} pb_control_object;

/* Gives the slot to a new writer. False with an exception: BrokenPipeError if the hub has closed. */
bool pb_control_enter(pb_control_object *self, uint32_t slot);
