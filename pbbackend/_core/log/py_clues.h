/* Sparing most records the redactor's Python. A clue is lower-case text without which an entry cannot match. */
#pragma once

#include "log/py_draft.h"

#define PB_CLEARED_BYTES 2048

/* Whether the bytes hold none of the clues, in either case. `clues` is a tuple of bytes. */
bool pb_has_no_clue(PyObject *clues, pb_span text);
