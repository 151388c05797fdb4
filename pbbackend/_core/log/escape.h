/* Users' text, made safe for where it goes. The output is always valid UTF-8 with no terminal controls. */
#pragma once

#include "ipc/buffer.h"

typedef enum {
    PB_ESCAPE_LINES,    /* Further lines are indented, so that none can pass for a record. */
    PB_ESCAPE_ONE_LINE, /* A newline becomes \n. */
    PB_ESCAPE_JSON,     /* The inside of a JSON string. */
} pb_escape;

void pb_put_escaped(pb_buffer *out, pb_span text, pb_escape mode);

/* Whether no mode would change the text. */
bool pb_is_plain(pb_span text);

static inline void pb_put_json_string(pb_buffer *out, pb_span text) {
    pb_put_byte(out, '"');
    pb_put_escaped(out, text, PB_ESCAPE_JSON);
    pb_put_byte(out, '"');
}
