/* A line format: a record as bytes, compiled once from a description.
 *
 * A description is msgpack arrays, one for each piece. Compiling joins neighbouring pieces into steps, whose bytes are
 * kept for as long as what they depend on stays the same. So most of a line is a few copies. */
#pragma once

#include "log/record.h"

typedef struct pb_step pb_step;

/* Starts zeroed. It remembers parts of the last record, so only one thread at a time may use it. */
typedef struct {
    pb_buffer description;
    pb_buffer pieces;               /* Of pb_piece. */
    pb_step *steps[PB_HAS_ALL + 1]; /* A list for each combination of what a record has. */
    unsigned needs;                 /* The PB_HAS_ bits that make a difference. */
    pb_span hub_fields;             /* Every record but a point gets them, under its own. */
    pb_buffer own_fields, merged;   /* Those of the last record that had its own. */
} pb_line_format;

/* Returns 0, EINVAL or ENOMEM, and must be followed by pb_line_format_free in each case.
 * Formats that are used with the same sites must count `site_slots` on from one another. */
int pb_line_format_compile(pb_line_format *format, pb_span description, uint32_t *site_slots);

/* Appends the record. Sets `out->failed` if memory ran out. */
void pb_line_format_put(pb_line_format *format, const pb_record *record, pb_buffer *out);

void pb_line_format_free(pb_line_format *format);
