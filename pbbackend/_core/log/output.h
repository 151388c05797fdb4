/* One sink as the hub's loop sees it: a filter, a line format, and a regular file or memory that Python takes. */
#pragma once

#include "log/hub_layout.h"
#include "log/line_format.h"

typedef struct {
    unsigned kinds; /* A bit for each pb_kind that passes. */
    int min_level;
} pb_filter;

typedef struct {
    pb_filter filter;
    pb_line_format format;
    pb_buffer pending;
    uint64_t pending_records;
    uint64_t unwritten; /* Records that were meant for this output and did not get there. */
    int error;          /* errno of the last write, or 0. */
    int point_error;    /* errno of a point's file that could not be saved since then, or 0. */

    pb_intent *intent;  /* NULL for memory. */
    int fd;             /* Opened to append, and not owned. */
    uint64_t max_bytes; /* 0 for no limit. */
    uint64_t file_bytes;
    bool must_rotate;
    pb_buffer folder; /* The absolute path where the files of points are saved. Empty if they are not. */

    size_t mark; /* Where the record being added starts in `pending`. */
} pb_output;

void pb_output_set_file(pb_output *output, int fd, uint64_t max_bytes);

/* Adds a record to every output that wants it. False, with nothing added, if a file must be rotated first. */
bool pb_outputs_add(pb_output *outputs, int count, const pb_record *record);

/* Appends what is pending to the file, all of it or none, after noting the intent under the commit to come. */
void pb_output_write(pb_output *output, uint64_t commit);

void pb_output_free(pb_output *output);
