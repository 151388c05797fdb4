/* One sink as the hub's loop sees it: a filter, a line format, and a regular file or memory that Python takes. */
#pragma once

#include <sys/types.h>

#include "log/hub_layout.h"
#include "log/line_format.h"

typedef struct {
    unsigned kinds; /* A bit for each pb_kind that passes. */
    int min_level;
    unsigned skipped_flags; /* A record with any of these does not pass. */
} pb_filter;

/* For a file that is rotated by time. Its modification time is kept at that of its newest record, so that any hub can
 * tell its period. The drain knows no calendar: at a record that may be of another period, it stops and asks Python. */
typedef struct {
    bool is_set;
    bool is_known;                       /* False for a new file, and once the clock has left its span. */
    int64_t end_ns;                      /* Records before it need no question. */
    int64_t clock_from_ns, clock_end_ns; /* While the clock is in this span. */
    bool is_used;                        /* Only then is the clock read: a test may have frozen Python's. */
    int64_t newest_ns;                   /* Of the pending records. */
    bool is_asking;
    int64_t waiting_ns; /* The time of the record that it asks about. */
} pb_period;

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
    pb_period period;
    pb_buffer path; /* Ends with a NUL. Empty if nobody would reopen the file. */
    dev_t device;
    ino_t inode;
    bool is_moved;     /* At the last check, the path did not name the file. */
    bool must_reopen;  /* Python has not been told of that check. */
    pb_buffer refused; /* The last batch, if it could not be written and Python has not taken it. */
    pb_buffer folder; /* The absolute path where the files of points are saved. Empty if they are not. */

    size_t mark; /* Where the record being added starts in `pending`. */
} pb_output;

void pb_output_set_file(pb_output *output, int fd, uint64_t max_bytes);

/* False if the file has been moved or deleted. Otherwise it updates `file_bytes`, since others may change the file. */
bool pb_output_check_path(pb_output *output);

/* Cuts each batch that the hub of `control` began and did not commit off its file, unless somebody has changed the file
 * since. No such batch is looked at twice. */
void pb_outputs_undo(pb_output *outputs, int count, pb_control *control);

/* Adds a record to every output that wants it. False, with nothing added, if a file must be rotated first,
 * or may have to be. */
bool pb_outputs_add(pb_output *outputs, int count, const pb_record *record);

/* Appends what is pending to the file, all of it or none, after noting the intent under the commit to come. */
void pb_output_write(pb_output *output, uint64_t commit);

void pb_output_free(pb_output *output);
