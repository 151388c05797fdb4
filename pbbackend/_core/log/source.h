/* One writer's ring as the hub reads it: positions, sites, and what to do about damage. */
#pragma once

#include "ipc/segment.h"
#include "log/hub_layout.h"
#include "log/record.h"

#define PB_RECENT 8

typedef struct {
    uint32_t pid;
    pb_buffer line;
} pb_recent_line;

/* Starts zeroed. */
typedef struct {
    pb_segment segment; /* Not mapped while the slot is unused. */
    pb_ring ring;
    uint64_t pos, released_pos;
    uint64_t due_pos;   /* This pass reads at least up to here, */
    uint64_t limit_pos; /* and at most up to here. */
    bool sealed;        /* Then limit_pos is the end for good. */
    uint64_t damage;    /* Damaged stretches, not yet reported. */
    int open_error;     /* Why the ring cannot be mapped or its next frame cannot be taken, or 0. */
    int deferred_error; /* Why this pass has left that frame for the next, or 0. */

    uint32_t checks_without_writer, checks_without_name; /* In a row, by upkeep.c. */

    pb_span frame; /* At `pos`, after pb_source_peek. */
    int64_t frame_time_ns;

    uint32_t generation;
    pb_site **sites;

    uint64_t taken_pos[PB_RECENT]; /* The last frames taken since the last commit. */
    uint64_t taken_count;
    pb_recent_line recent[PB_RECENT]; /* The last records as text, to tell what a dead process was doing. */
    uint64_t recent_count;
    uint32_t recent_generation; /* Of the writer that they are from. */
} pb_source;

/* Maps the ring, to read on from `pos`. Returns 0 or an errno value. */
int pb_source_open(pb_source *source, const char *name, uint64_t pos);
/* Unmaps the ring. The recent lines stay until pb_source_free. */
void pb_source_close(pb_source *source);
void pb_source_free(pb_source *source);

/* Counts damage and seals the ring, which sends its writer to a new one. */
void pb_source_damaged(pb_source *source);

/* Moves limit_pos up to what is published now. With `seal`, that is all there will ever be. */
void pb_source_scan(pb_source *source, const pb_slot *slot, bool seal);

/* Finds the next whole frame before limit_pos, skipping damage. */
static inline bool pb_source_peek(pb_source *source) {
    for (;;) {
        pb_frame_state state = pb_ring_peek(&source->ring, &source->pos, source->limit_pos, &source->frame);
        if (state == PB_FRAME_NONE) return false;
        if (state == PB_FRAME_FOUND && source->frame.size >= sizeof(pb_record_head)) {
            memcpy(&source->frame_time_ns, source->frame.data, sizeof source->frame_time_ns);
            return true;
        }
        pb_source_damaged(source);
        source->pos = pb_ring_resync(&source->ring, source->pos, source->limit_pos);
    }
}

pb_site *pb_source_load_site(pb_source *source, uint32_t id);

/* NULL if the table has no such site. */
static inline pb_site *pb_source_site(pb_source *source, uint32_t id) {
    if (id >= PB_MAX_SITES) return NULL;
    return source->sites[id] ? source->sites[id] : pb_source_load_site(source, id);
}
