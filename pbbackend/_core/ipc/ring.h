/* A queue of frames from one writer to one reader. Neither side takes a lock or makes a system call. */
#pragma once

#include "ipc/ring_layout.h"

typedef struct {
    pb_ring_header *header;
    uint8_t *data;
    uint64_t capacity;
} pb_ring;

/* Private to the writer. Positions are cached, so the reader's cache line is touched only when room runs short. */
typedef struct {
    pb_ring ring;
    uint64_t write_pos, read_pos, frame_pos;
} pb_ring_writer;

static inline bool pb_ring_capacity_valid(uint64_t capacity) {
    return capacity >= 64 && capacity <= UINT64_C(1) << 30 && (capacity & (capacity - 1)) == 0;
}

/* A frame of up to half the ring fits into an empty ring wherever its positions stand. */
static inline uint64_t pb_ring_max_payload(const pb_ring *ring) { return ring->capacity / 2 - sizeof(pb_frame_head); }

static inline uint8_t *pb_ring_at(const pb_ring *ring, uint64_t pos) {
    return ring->data + (pos & (ring->capacity - 1));
}

/* Whether a ring can hold the bytes from one position to another. */
static inline bool pb_ring_spans(const pb_ring *ring, uint64_t from, uint64_t to) {
    return to - from <= ring->capacity && ((from | to) & (PB_RING_SEALED | 7)) == 0;
}

/* Carries on where the last writer stopped. False if the ring is sealed or its header is damaged. */
bool pb_ring_writer_open(pb_ring_writer *writer, pb_ring ring);

uint8_t *pb_ring_reserve_slowly(pb_ring_writer *writer, uint64_t size, uint64_t spare);

/* Where to write a payload of `size` bytes, at most pb_ring_max_payload. NULL if that would leave less than `spare`
 * bytes free in a ring that is not empty. Nothing is visible until pb_ring_publish. */
static inline uint8_t *pb_ring_reserve(pb_ring_writer *writer, uint64_t size, uint64_t spare) {
    uint64_t capacity = writer->ring.capacity, bytes = pb_frame_bytes(size), pos = writer->write_pos;
    if ((pos & (capacity - 1)) + bytes > capacity || pos + bytes + spare - writer->read_pos > capacity)
        return pb_ring_reserve_slowly(writer, size, spare);
    writer->frame_pos = pos;
    return pb_ring_at(&writer->ring, pos) + sizeof(pb_frame_head);
}

void pb_ring_retract(pb_ring_writer *writer, uint64_t found_pos);

/* Publishes what was reserved. False if the ring is sealed: then the reader will not see this frame. */
static inline bool pb_ring_publish(pb_ring_writer *writer, uint64_t size) {
    uint8_t *frame = pb_ring_at(&writer->ring, writer->frame_pos);
    pb_frame_head head = {(uint32_t)size, pb_checksum(writer->frame_pos, (pb_span){frame + sizeof head, size})};
    memcpy(frame, &head, sizeof head);
    uint64_t expected = writer->write_pos, end_pos = writer->frame_pos + pb_frame_bytes(size);
    /* Pairs with the loads of write_pos by the reader. A writer killed before this has published nothing. It is an
     * exchange and not a store so that each frame falls wholly before a seal or wholly after it. */
    if (!atomic_compare_exchange_strong(&writer->ring.header->write_pos, &expected, end_pos)) {
        pb_ring_retract(writer, expected);
        return false;
    }
    writer->write_pos = end_pos;
    /* The exchange waits for this frame's cache lines, so fetch those of the frames to come. */
    __builtin_prefetch(pb_ring_at(&writer->ring, end_pos + 512), 1);
    return true;
}

/* Stops the writer for good and wakes it. Returns the end of the last frame. */
uint64_t pb_ring_seal(const pb_ring *ring);

typedef enum { PB_FRAME_NONE, PB_FRAME_FOUND, PB_FRAME_DAMAGED } pb_frame_state;

/* Finds the frame at `*pos`, moving `*pos` past filler. `limit` was loaded from write_pos, and pb_ring_spans it. */
static inline pb_frame_state pb_ring_peek(const pb_ring *ring, uint64_t *pos, uint64_t limit, pb_span *payload) {
    while (*pos != limit) {
        const uint8_t *frame = pb_ring_at(ring, *pos);
        uint64_t to_end = ring->capacity - (*pos & (ring->capacity - 1));
        pb_frame_head head;
        memcpy(&head, frame, sizeof head);
        bool filler = head.size == PB_FRAME_FILLER;
        uint64_t bytes = filler ? to_end : pb_frame_bytes(head.size);
        if (bytes > to_end || bytes > limit - *pos) return PB_FRAME_DAMAGED;
        *payload = (pb_span){frame + sizeof head, filler ? 0 : head.size};
        if (head.checksum != pb_checksum(filler ? ~*pos : *pos, *payload)) return PB_FRAME_DAMAGED;
        if (!filler) return PB_FRAME_FOUND;
        *pos += bytes;
    }
    return PB_FRAME_NONE;
}

/* The first position after damage at `pos` where a whole frame starts, or `limit`. */
uint64_t pb_ring_resync(const pb_ring *ring, uint64_t pos, uint64_t limit);

/* The end of the unbroken run of frames from `pos`: the replacement for a damaged write_pos. */
uint64_t pb_ring_find_end(const pb_ring *ring, uint64_t pos);

/* Hands the bytes before `pos` back to the writer. Pairs with the load in pb_ring_reserve_slowly. */
static inline void pb_ring_release(const pb_ring *ring, uint64_t pos) { atomic_store(&ring->header->read_pos, pos); }
