/* A record as a line of text, a line of JSON, or msgpack. */
#pragma once

#include "log/record.h"

/* One style, and what it remembers of the last record. Starts zeroed but for `style`. */
typedef struct {
    pb_style style;
    bool has_second;
    uint64_t second_ns;
    uint8_t date_time[19]; /* That second, as 2026-12-25T05:40:01. */
    pb_buffer packed_fields, rendered_fields;
    pb_buffer folder; /* The absolute path for the files of points. */
} pb_styler;

/* Appends the record. Sets `out->failed` if memory ran out. */
void pb_style_put(pb_styler *styler, const pb_record *record, pb_buffer *out);
void pb_styler_free(pb_styler *styler);
