/* LineFormat: a compiled line format, with which the calling process writes a plain `logging` handler's line. */
#pragma once

#include "log/py_draft.h"
#include "log/py_site.h"

extern PyTypeObject pb_line_format_type;

/* Copies the record's message out. False, perhaps with an exception, if that takes more room. May run Python. */
bool pb_message_of(pb_call_site *site, const pb_draft *record, uint8_t *to, size_t room, pb_span *message);

/* The record's line as a str, or NULL with an exception. `format` is a LineFormat. May run Python. */
PyObject *pb_line_of(PyObject *format, pb_call_site *site, const pb_draft *record);
