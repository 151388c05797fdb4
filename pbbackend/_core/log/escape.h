/* Users' text, made safe for where it goes. The output is always valid UTF-8. */
#pragma once

#include "ipc/buffer.h"

typedef enum {
    PB_ESCAPE_LINES,       /* Further lines are indented, so that none can pass for a record. */
    PB_ESCAPE_ONE_LINE,    /* A newline becomes \n. */
    PB_ESCAPE_JSON,        /* The inside of a JSON string. */
    PB_ESCAPE_STRICT_JSON, /* The same, but a lone surrogate becomes the text of its escape: protobuf refuses one. */
    PB_ESCAPE_CONTROLS,    /* Newlines and tabs stay as they are. */
    PB_ESCAPE_SURROGATES,  /* Only what UTF-8 cannot hold. It alone leaves a terminal's controls in. */
    PB_ESCAPE_COUNT,
} pb_escape;

void pb_put_escaped(pb_buffer *out, pb_span text, pb_escape mode);

/* Whether no mode would change the text. */
bool pb_is_plain(pb_span text);

/* Escapes what `out` holds from `start` on. */
void pb_escape_from(pb_buffer *out, size_t start, pb_escape mode);

/* Splits the first character off a text that is not empty. A byte that is not UTF-8 gives U+FFFD. */
uint32_t pb_take_character(pb_span *text);

/* As UTF-8, even if it is a surrogate. */
void pb_put_character(pb_buffer *out, uint32_t character);

static inline void pb_put_quoted(pb_buffer *out, pb_span text, pb_escape mode) {
    pb_put_byte(out, '"');
    pb_put_escaped(out, text, mode);
    pb_put_byte(out, '"');
}

static inline void pb_put_json_string(pb_buffer *out, pb_span text) { pb_put_quoted(out, text, PB_ESCAPE_JSON); }
