/* Route.forward: the common logging.LogRecord into the ring. log/_handler.py deals with every other. */
#pragma once

#include "log/py_route.h"

/* For a record that pb.install() sends in place of a handler. */
typedef struct {
    long long from_level; /* In place of the hub's level. */
    unsigned flags;
} pb_stand_in;

/* 1 if the record is dealt with, 0 if it is left to Python, or -1 with an exception. `stand_in` may be NULL. */
int pb_forward(pb_route *route, PyObject *record, const pb_stand_in *stand_in);

/* The packed fields of the task's context, and of `attributes` unless that is NULL. NULL with an exception. */
PyObject *pb_logging_fields(PyObject *attributes);

PyObject *pb_route_forward(pb_route *route, PyObject *const *args, Py_ssize_t count);
PyObject *pb_set_record_class(PyObject *module, PyObject *args);
