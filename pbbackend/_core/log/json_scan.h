/* The strings and numbers of JSON text, read as Python's `json` reads them. */
#pragma once

#include "ipc/buffer.h"

void pb_json_skip_space(pb_span *rest);

/* Takes these bytes, and the space after them, if `rest` starts with them. */
static inline bool pb_json_take(pb_span *rest, const char *token) {
    pb_span taken;
    size_t size = strlen(token);
    if (rest->size < size || memcmp(rest->data, token, size) != 0) return false;
    pb_take(rest, size, &taken);
    if (rest->size && rest->data[0] <= ' ') pb_json_skip_space(rest);
    return true;
}

/* `text` lies in `rest`, or in `scratch` if it had escapes. That must have room for all of `rest`, so it never moves.
 * Lone surrogates are three bytes each in `text`, and may be so in `rest` only with `takes_surrogates`. */
bool pb_json_take_string(pb_span *rest, pb_buffer *scratch, bool takes_surrogates, pb_span *text);

/* Appends the number as Python would write it again. */
bool pb_json_take_number(pb_span *rest, pb_buffer *out, bool *is_integer);
