/* The hub's loop: merge the rings by time, render, write, commit, release. It never needs the GIL.
 *
 * A pass takes everything that was published when it began. It goes in batches, each ending in a commit. Only the
 * hub's thread may use a pb_drain, except where a function says otherwise. */
#pragma once

#include "log/output.h"
#include "log/source.h"

#define PB_MAX_OUTPUTS 64
#define PB_MAX_NAME 128
#define PB_FORMER_LINES (64 * PB_RECENT)

typedef struct {
    pb_control *control;
    char name[PB_MAX_NAME];
    pb_output outputs[PB_MAX_OUTPUTS];
    int output_count;
    pb_source *sources[PB_MAX_SLOTS]; /* Made when a slot is first used. */
    uint32_t source_count;

    _Atomic uint64_t requested; /* Any thread. Passes asked for. */
    _Atomic bool closing;       /* Any thread. Passes now seal the rings. */
    uint64_t serving, served;   /* The request that this pass answers, and the last one answered. */
    bool in_pass;
    bool must_write; /* A batch that a file refuses is not committed, */
    bool is_stuck;   /* and from then on the drain leaves the rings as they are. */
    pb_source *heap[PB_MAX_SLOTS]; /* Sources with a frame, the earliest first. */
    uint32_t heap_size, due_count;
    uint64_t pass_bytes;
    bool pass_had_log; /* Points alone do not keep the hub polling. */
    int idle_passes;

    _Atomic uint64_t delivered, cut; /* Hub only; any thread reads. */
    bool has_news;                   /* Python has something to do. */
    int64_t drops_due_ns;

    pb_site inline_site;
    pb_buffer message, spent_spills;
    pb_styler recent_styler;
    pb_recent_line former[PB_FORMER_LINES]; /* The recent lines of writers whose ring has passed to another. */
    uint64_t former_count;
    pthread_mutex_t recent_mutex; /* Guards `sources`, `source_count`, and the recent and former lines. */
} pb_drain;

/* Reads on from the last commit in `control`, which must outlive it. NULL if there is no memory. */
pb_drain *pb_drain_new(pb_control *control, const char *name);
void pb_drain_free(pb_drain *drain);

/* `file` is an index into the control's intents, or -1 for memory. NULL if there are too many. */
pb_output *pb_drain_add_output(pb_drain *drain, pb_style style, int min_level, int file);

/* Works and sleeps until there is news: a request served, memory to take, a file to rotate or one whose error
 * changed, or losses to report. */
void pb_drain_run(pb_drain *drain);

/* Adds a self-contained record to the next batch. False if a file must be rotated first. */
bool pb_drain_inject(pb_drain *drain, pb_span payload);

/* Any thread. `served` reaches the number returned once all that was published before this call is written. */
uint64_t pb_drain_request(pb_drain *drain, bool closing);

/* Any thread. Appends the last few records of a process as text lines. */
void pb_drain_recent(pb_drain *drain, uint32_t pid, pb_buffer *out);

/* For drain.c, from batch.c. */

/* Takes frames until the batch is full or the pass is over, then writes and commits them. */
void pb_drain_batch(pb_drain *drain);
/* Writes what is pending, commits the sources' positions, and hands their bytes back. */
void pb_drain_commit(pb_drain *drain);
/* Makes a heap of the sources that have a frame. */
void pb_drain_order(pb_drain *drain);
