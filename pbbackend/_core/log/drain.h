/* The state of the hub's loop. Only the hub's thread may use a pb_drain, except where a function says otherwise. */
#pragma once

#include "log/journal.h"
#include "log/output.h"
#include "log/partner.h"
#include "log/source.h"

#define PB_MAX_OUTPUTS 64
#define PB_ARCHIVED_LINES (64 * PB_RECENT)

typedef struct {
    pb_control *control;
    char name[PB_MAX_NAME];
    pb_path control_path;
    ino_t control_inode;                   /* What that path should name. 0 in a recovery, which does no upkeep. */
    pb_output outputs[PB_MAX_OUTPUTS + 1]; /* The journal's comes last. */
    int output_count;
    pb_journal journal;
    pb_partner partner;
    uint32_t site_slots; /* How many the line formats have taken. */
    pb_source *sources[PB_MAX_SLOTS]; /* Made when a slot is first used. */
    uint32_t source_count;

    _Atomic uint64_t requested; /* Any thread. Passes asked for. */
    _Atomic bool closing;       /* Any thread. Passes now seal the rings. */
    uint64_t serving, served;   /* The request that this pass answers, and the last one answered. */
    uint64_t flushes_seen;      /* The control's `flushes_asked`, when Python was last told of it. */
    bool in_pass;
    bool must_write; /* A batch that a file refuses is not committed, */
    bool is_stuck;   /* and from then on the drain leaves the rings as they are. */
    pb_source *heap[PB_MAX_SLOTS]; /* Sources with a frame, the earliest first. */
    uint32_t heap_size, due_count;
    uint64_t pass_bytes;
    bool pass_had_log; /* Points alone do not keep the hub polling. */
    int idle_passes;
    bool skips_path_check; /* For one batch, because Python has just been told, and could not reopen the file. */

    int64_t upkeep_due_ns;
    pb_buffer finished_spills; /* Tokens of spills that no writer had open when the last pass ended. */
    bool name_is_gone;         /* Python has not been told yet. */
    bool is_leaving;           /* Passes seal the rings and serve no request, since another control has the name. */
    bool has_left;             /* Those rings are empty, so it is time for pb_drain_move. */
    uint64_t dropped_earlier;  /* Counted in the controls that it has left. */

    _Atomic uint64_t delivered, cut; /* Hub only; any thread reads. */
    bool needs_python;               /* Ends pb_drain_run. */
    int64_t return_by_ns;            /* So does this time, unless it is 0. */
    int64_t drops_due_ns;

    pb_site inline_site;
    pb_buffer message, spills_to_remove;
    pb_line_format recent_format;
    pb_recent_line archived[PB_ARCHIVED_LINES]; /* The recent lines of writers whose ring has passed to another. */
    uint64_t archived_count;
    pthread_mutex_t recent_mutex; /* Guards `sources`, `source_count`, and the recent and archived lines. */
} pb_drain;

/* Reads on from the last commit in `control`, which must outlive it. `recent_format` describes the recent lines.
 * NULL with errno set as by pb_line_format_compile. */
pb_drain *pb_drain_new(pb_control *control, const char *name, pb_span recent_format);
void pb_drain_free(pb_drain *drain);

/* `file` is an index into the control's intents, or -1 for memory.
 * Returns 0, E2BIG for too many outputs or files, or the error of pb_line_format_compile. */
int pb_drain_add_output(pb_drain *drain, pb_filter filter, pb_span line_format, int file);

/* Adds the journal, after every other output. Returns as pb_drain_add_output does. */
int pb_drain_add_journal(pb_drain *drain, pb_filter filter, pb_span line_format, uint64_t offset);

/* With "" as the folder, and for a spill, it is the name that shm_open takes. */
pb_path pb_ring_name(const pb_drain *drain, const char *folder, uint32_t slot);
pb_path pb_spill_name(const pb_drain *drain, uint64_t token);

/* Removes a ring, and frees its slot for a new one. */
void pb_drain_retire(pb_drain *drain, uint32_t slot);

/* Goes on with another control, once `has_left` is set. No other thread may use the drain meanwhile. */
void pb_drain_move(pb_drain *drain, pb_control *control);

static inline void pb_drain_begin_turn(pb_drain *drain) {
    pb_turn_begin(&drain->partner, drain->control, drain->name, drain->outputs, drain->output_count);
}

/* Any thread. Appends the last few records of a process as lines. */
void pb_drain_recent(pb_drain *drain, uint32_t pid, pb_buffer *out);
