/* Two hubs that write the same files while one server replaces another. They take turns, a batch at a time, so that
 * each can rotate a file, and so that an uncommitted batch is always at a file's end, where it can be cut off. */
#pragma once

#include "ipc/segment.h"
#include "log/output.h"

/* Starts zeroed. Without a partner, a turn costs two loads. */
typedef struct {
    uint64_t id; /* The last partner that was looked for. */
    pb_segment segment;
    pb_control *control; /* NULL without a partner. */
    pb_lock *lock;
    bool holds_lock;
    bool is_stopped; /* It kept the lock for too long, so this hub appends without it. */
    bool has_ended;
} pb_partner;

/* Waits for the partner's batch, but not for a stopped partner. Cuts off what a killed one has left uncommitted.
 * `hub` is the name of the hub that owns `own`. */
void pb_turn_begin(pb_partner *partner, pb_control *own, const char *hub, pb_output *outputs, int count);
void pb_turn_end(pb_partner *partner);

/* Sets `has_ended` once the partner has closed or been recovered. */
void pb_partner_check(pb_partner *partner, const char *hub);
void pb_partner_forget(pb_partner *partner);
