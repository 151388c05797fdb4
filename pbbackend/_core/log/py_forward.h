/* Route.forward: the common logging.LogRecord into the ring. log/_handler.py deals with every other. */
#pragma once

#include "log/py_route.h"

PyObject *pb_route_forward(pb_route *route, PyObject *record);
PyObject *pb_set_record_class(PyObject *module, PyObject *args);
