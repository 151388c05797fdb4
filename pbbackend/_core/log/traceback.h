/* The parts of a record's exception, which is a traceback's text, a stack's, or the one after the other. */
#pragma once

#include "ipc/buffer.h"

/* Each is empty if the text does not have it. */
typedef struct {
    pb_span traceback, stack;
    pb_span type, message; /* Of the last exception in the chain. The type has its module, unless it is built in. */
} pb_traceback;

pb_traceback pb_traceback_parse(pb_span text);
