/* The type Mapping. */
#pragma once

#include "ipc/py_common.h"

extern PyTypeObject pb_mapping_type;

/* What follows `offset` in a Mapping, if that is at least `size` bytes; else NULL with an exception.
 * `available` may be NULL. */
void *pb_mapping_at(PyObject *mapping, Py_ssize_t offset, size_t size, size_t *available);
