/* What a hub and its writers share. A hub named H has three kinds of segment:
 *
 *   H            "hub"    a pb_control, then the manifest that _control.py writes, then the journal
 *   H.<slot>     "writer" a pb_ring_header, a table of sites, then the ring's bytes
 *   H.s<token>   "spill"  one record that is too large for a ring */
#pragma once

#include "ipc/lock.h"
#include "ipc/ring.h"

#define PB_SHM_FOLDER "/dev/shm"
#define PB_MAX_NAME 128
#define PB_JOURNAL_BYTES (8u << 20)
#define PB_MAX_SLOTS 2048
#define PB_MAX_FILES 32
#define PB_LEVELS_BYTES 16384
#define PB_SITE_TABLE_BYTES (128u << 10)
#define PB_SITE_ALIGN 32u /* A site's id is its offset in the table over this. It is framed like a record. */
#define PB_MAX_SITES (PB_SITE_TABLE_BYTES / PB_SITE_ALIGN)

typedef struct {
    char text[PB_MAX_NAME + 40];
} pb_path;

typedef struct {
    _Atomic uint32_t in_use;     /* The writer sets it once the ring exists; the hub clears it when it retires one. */
    _Atomic uint32_t generation; /* Writer only. Goes up when a new writer takes the ring, ending the old sites. */
    _Atomic uint32_t pid;        /* Writer only. For messages; never used to judge ownership. */
    _Atomic uint64_t dropped;    /* Writer only. Records that found the ring full. */
    uint64_t dropped_reported;   /* Hub only. */
} pb_slot;

/* Hub only. The write that is under way to one file, so that recovery can undo half a batch. */
typedef struct {
    _Atomic uint64_t commit; /* The commit that will cover it. */
    uint64_t inode, start, end;
    int64_t modified_ns; /* The file's time before the batch. */
    uint8_t head[32];
} pb_intent;

typedef struct {
    uint32_t size;
    uint8_t packed[PB_LEVELS_BYTES]; /* msgpack: logger name to level. */
} pb_levels;

typedef struct {
    /* See partner.h. A hub's id is the number that ends its name, and 0 is none. Writers take no lock at all. */
    pb_lock lock;                 /* This hub and its predecessor hold it for a turn. */
    _Atomic uint64_t predecessor; /* This hub sets it before it writes. */
    _Atomic uint64_t successor;   /* That hub sets it before it writes. */
    _Atomic uint32_t wants_turn;  /* This hub sets it while it waits, and the partner clears it when it yields. */

    _Alignas(128) pb_cond work;   /* The idle hub waits here, and any record wakes it. */
    _Atomic uint32_t level_epoch; /* Goes up by 1 for new `levels`, and by 2 at `closed` or when a ring is given up. */
    _Atomic uint32_t closed;      /* Hub only. */
    _Atomic uint32_t slot_count;  /* Writers only raise it. Slots from here on have never been used. */
    _Alignas(128) pb_cond urgent; /* The busy hub waits here between polls, and a ring that is filling wakes it. */

    _Alignas(128) _Atomic uint64_t commit; /* Hub only. positions[commit & 1] is what the files hold. */
    uint64_t positions[2][PB_MAX_SLOTS];
    uint64_t journal_end[2];        /* Hub only, chosen by `commit` too. Bytes ever written to the journal. */
    _Atomic uint64_t journal_start; /* The hub's process. The sinks have all that comes before. */
    pb_intent intents[PB_MAX_FILES];
    pb_slot slots[PB_MAX_SLOTS];

    pb_lock levels_lock; /* For changing the levels, which any process may do. Reading them takes no lock. */
    pb_levels levels[2]; /* levels[level_epoch & 1] apply, and a change is written to the other. */

    _Atomic uint64_t flushes_asked;    /* Any other process raises it, to have the sinks flushed. */
    _Atomic uint64_t flushes_answered; /* The hub's process. Stored after `flush_outcome`. */
    _Atomic uint64_t flush_outcome;    /* The hub's process. See _remote_flush.py. */
} pb_control;
_Static_assert(sizeof(pb_control) == 134016, "the layout changed: raise PB_LAYOUT_VERSION");

static inline uint32_t pb_slot_count(pb_control *control) {
    uint32_t count = atomic_load(&control->slot_count);
    return count < PB_MAX_SLOTS ? count : PB_MAX_SLOTS;
}

static inline uint64_t pb_journal_end(pb_control *control) {
    return control->journal_end[atomic_load(&control->commit) & 1];
}

static inline uint64_t pb_partner_id(pb_control *control) {
    uint64_t successor = atomic_load(&control->successor);
    return successor ? successor : atomic_load(&control->predecessor);
}

static inline void pb_wake_hub(pb_control *control) {
    pb_cond_notify(&control->work);
    pb_cond_notify(&control->urgent);
}

#define PB_WRITER_OVERHEAD (sizeof(pb_ring_header) + PB_SITE_TABLE_BYTES)

/* Finds the ring in the body of a writer's segment. False if the size cannot be that of one. */
static inline bool pb_writer_ring(uint8_t *body, size_t body_size, pb_ring *ring) {
    if (body_size < PB_WRITER_OVERHEAD || !pb_ring_capacity_valid(body_size - PB_WRITER_OVERHEAD)) return false;
    *ring = (pb_ring){(pb_ring_header *)body, body + PB_WRITER_OVERHEAD, body_size - PB_WRITER_OVERHEAD};
    return true;
}

static inline uint8_t *pb_site_entry(const pb_ring *ring, uint32_t id) {
    return (uint8_t *)(ring->header + 1) + id * PB_SITE_ALIGN;
}

static inline uint32_t pb_site_checksum(uint32_t generation, uint32_t id, pb_span description) {
    return pb_checksum((uint64_t)generation << 32 | id, description);
}
