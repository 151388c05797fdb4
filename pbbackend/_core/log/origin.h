/* A record's origin: the thread, process, task and trace that it was logged in. log/_origin.py writes it, and only for
 * a hub with a line format that shows any of these.
 *
 * It is a pb_origin_head, then the names of the thread, the process and the task, each after its 32-bit length. */
#pragma once

#include "ipc/buffer.h"

typedef struct {
    uint64_t thread_id;
    int64_t started_ns;               /* When the writer's `logging` was imported: where relativeCreated counts from. */
    uint8_t trace_id[16], span_id[8]; /* Big-endian, and all zeros outside a span. */
    uint64_t trace_flags;
} pb_origin_head;
_Static_assert(sizeof(pb_origin_head) == 48, "the layout changed: raise PB_LAYOUT_VERSION");

typedef struct {
    pb_origin_head head;
    pb_span thread_name, process_name, task_name; /* The last is empty outside a task. */
} pb_origin;

/* Zeros and empty names for a record that has no origin, such as a notice, or one that cannot be read. */
static inline pb_origin pb_origin_read(pb_span packed) {
    pb_origin origin;
    if (pb_take_value(&packed, &origin.head, sizeof origin.head) && pb_take_sized(&packed, &origin.thread_name) &&
        pb_take_sized(&packed, &origin.process_name) && pb_take_sized(&packed, &origin.task_name))
        return origin;
    pb_span empty = {(const uint8_t *)"", 0};
    return (pb_origin){.thread_name = empty, .process_name = empty, .task_name = empty};
}
