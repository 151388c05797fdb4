/* A line of a JSON log read back, and shown as the text line that a hub writes for the same record.
 *
 * It reads all that a hub writes, and most other spellings of it. The rest, such as a key that comes twice, is
 * `PB_LINE_UNUSUAL`: log/lines.py then says whether it is a record, and spells it the normal way. */
#pragma once

#include "ipc/buffer.h"

typedef struct {
    pb_span key, text;  /* `text` is a string's own. For any other value its data is NULL, */
    size_t start, end;  /* and the value is here in `pairs`. */
} pb_json_field;

/* Starts zeroed. Its spans last until the next line is read, and no longer than that line's bytes. */
typedef struct {
    pb_span time, level, logger, file, function, worker;
    pb_buffer place, body; /* "model.py:12"; the message, then any exception. */
    pb_buffer pairs;       /* client=3 peer="a b" */
    pb_buffer fields;      /* Of pb_json_field. */
    pb_buffer texts;       /* Of pb_span: each key and each string of the fields, at any depth. */
    pb_buffer strings, keys, number;
} pb_json_line;

typedef enum { PB_LINE_RECORD, PB_LINE_DAMAGED, PB_LINE_UNUSUAL, PB_LINE_NO_MEMORY } pb_line_kind;

/* `is_normal` is for log/lines.py's spelling: no key comes twice, `line` is text, and surrogates may be raw. */
pb_line_kind pb_json_line_read(pb_json_line *line, pb_span text, bool is_normal);
void pb_json_line_free(pb_json_line *line);

/* In colour if `tint`, the terminal's code for the level's colour, is not empty. */
void pb_json_line_put_text(const pb_json_line *line, pb_span tint, pb_buffer *out);

/* Whether the text is in any part of the record but its time. Fields count as logged and as shown. */
bool pb_json_line_holds(const pb_json_line *line, pb_span text);

/* A field's value: a string as it is, and anything else as JSON. False if there is no such field. */
bool pb_json_line_field(const pb_json_line *line, pb_span key, pb_span *value, bool *is_string);
