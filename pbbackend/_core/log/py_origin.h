/* The running thread's origin, which is kept until another thread logs or log/_origin.py's answer goes stale. */
#pragma once

#include "ipc/py_common.h"

/* Bytes, or NULL with an exception. `wants` has the WANTS_ bits of log/_control.py. May run Python. */
PyObject *pb_current_origin(unsigned wants);

/* Functions of the module. */
PyObject *pb_set_origin_source(PyObject *module, PyObject *function);
PyObject *pb_origin_function(PyObject *module, PyObject *wants);
