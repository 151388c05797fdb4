/* What a ring looks like in shared memory: a header, and a power of two of bytes that hold frames.
 *
 * Positions count bytes since the ring was made, and never wrap. A frame is a pb_frame_head and its payload, padded
 * to 8 bytes. No frame crosses the end of the ring: a filler frame takes up what is left there. */
#pragma once

#include "ipc/buffer.h"
#include "ipc/cond.h"

#define PB_RING_SEALED (UINT64_C(1) << 63) /* In write_pos: nothing more can be published. */
#define PB_FRAME_FILLER UINT32_MAX         /* As a frame's size. */

typedef struct {
    _Alignas(128) _Atomic uint64_t write_pos; /* The writer advances it; anyone may seal it. */
    _Atomic uint64_t first_pos;               /* Writer only, in a hub's ring. Where the present writer began. */
    _Alignas(128) _Atomic uint64_t read_pos;  /* Reader only. Bytes ever released. */
    _Alignas(128) pb_cond space;              /* The writer waits here. */
    pb_cond data;                             /* A reader of this ring alone waits here. */
} pb_ring_header;
_Static_assert(sizeof(pb_ring_header) == 384, "the layout changed: raise PB_LAYOUT_VERSION");

typedef struct {
    uint32_t size;
    uint32_t checksum; /* Seeded with the frame's position, so a frame of an earlier lap is not valid. */
} pb_frame_head;

static inline uint64_t pb_frame_bytes(uint64_t payload_size) {
    return sizeof(pb_frame_head) + ((payload_size + 7) & ~UINT64_C(7));
}

/* Fletcher's two sums over 64-bit words, then mixed. `payload` must be readable up to a multiple of 8 bytes. */
static inline uint32_t pb_checksum(uint64_t seed, pb_span payload) {
    _Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "only little-endian machines are supported");
    uint64_t sum = seed * UINT64_C(0x9E3779B97F4A7C15) + payload.size + 1, sum_of_sums = 0, word;
    size_t at = 0;
    for (; at + 8 <= payload.size; at += 8) {
        memcpy(&word, payload.data + at, 8);
        sum_of_sums += sum += word;
    }
    if (at < payload.size) {
        memcpy(&word, payload.data + at, 8);
        sum_of_sums += sum += word << (8 * (at + 8 - payload.size));
    }
    uint64_t mixed = (sum ^ sum >> 32) * UINT64_C(0xD6E8FEB86659FD93) + sum_of_sums;
    return (uint32_t)(((mixed ^ mixed >> 32) * UINT64_C(0xA0761D6478BD642F)) >> 32);
}
