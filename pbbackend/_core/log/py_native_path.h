/* A call of a `logging` logger that makes no LogRecord. */
#pragma once

#include "log/py_plan.h"

/* A method's arguments, from the message on. */
typedef struct {
    PyObject *const *values;
    Py_ssize_t count;
    PyObject *keywords;
} pb_arguments;

/* For a level at which the plan says that nobody could tell. 1 if the call is done, or -1 with an exception. With 0,
 * nothing has been written, and the call must take `logging`'s own path. `reserved` is the set of keys that `logging`
 * refuses in `extra`. */
int pb_native_path(pb_plan *plan, pb_route *route, PyObject *reserved, int level, const pb_arguments *given);
