/* LineFormat: a compiled line format, with which the calling process writes a plain `logging` handler's line. */
#pragma once

#include "log/py_draft.h"
#include "log/py_site.h"

extern PyTypeObject pb_line_format_type;

/* The record's line as a str, or NULL with an exception. `format` is a LineFormat. May run Python. */
PyObject *pb_line_of(PyObject *format, pb_call_site *site, const pb_draft *record);
