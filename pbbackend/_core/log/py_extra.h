/* A call's `extra` as packed fields, for the common kinds of key and value. log/fields.py deals with every other. */
#pragma once

#include "ipc/py_common.h"

/* Adds the dictionary's items to `fields`, which are packed already and may be empty. Runs no Python.
 * Returns bytes; or NULL, with no exception if the work is left to Python. It is for a key in `reserved`, which is
 * NULL or always the same set. */
PyObject *pb_pack_extra(PyObject *fields, PyObject *extra, PyObject *reserved);

/* The same for the attributes of a LogRecord, of which those in `reserved` are left out. */
PyObject *pb_pack_attributes(PyObject *fields, PyObject *attributes, PyObject *reserved);
