#include "ipc/ring.h"

bool pb_ring_writer_open(pb_ring_writer *writer, pb_ring ring) {
    writer->ring = ring;
    writer->write_pos = atomic_load(&ring.header->write_pos);
    writer->read_pos = atomic_load(&ring.header->read_pos);
    return pb_ring_spans(&ring, writer->read_pos, writer->write_pos);
}

uint8_t *pb_ring_reserve_slowly(pb_ring_writer *writer, uint64_t size, uint64_t spare) {
    const pb_ring *ring = &writer->ring;
    uint64_t pos = writer->write_pos, read_pos = atomic_load(&ring->header->read_pos);
    if (pb_ring_spans(ring, read_pos, pos)) writer->read_pos = read_pos;

    uint64_t bytes = pb_frame_bytes(size), to_end = ring->capacity - (pos & (ring->capacity - 1));
    uint64_t filler = bytes > to_end ? to_end : 0, used = pos - writer->read_pos;
    if (used > 0 && used + filler + bytes + spare > ring->capacity) return NULL;
    if (filler) {
        pb_frame_head head = {PB_FRAME_FILLER, pb_checksum(~pos, (pb_span){ring->data, 0})};
        memcpy(pb_ring_at(ring, pos), &head, sizeof head);
    }
    writer->frame_pos = pos + filler;
    return pb_ring_at(ring, writer->frame_pos) + sizeof(pb_frame_head);
}

void pb_ring_retract(pb_ring_writer *writer, uint64_t found_pos) {
    /* Invalidate the frame, or pb_ring_find_end would deliver what the writer is about to send elsewhere. */
    pb_ring_at(&writer->ring, writer->frame_pos)[offsetof(pb_frame_head, checksum)] ^= 0xFF;
    /* Only damage puts another position there, and only the writer knows the true one. */
    if ((found_pos & ~PB_RING_SEALED) != writer->write_pos)
        atomic_store(&writer->ring.header->write_pos, writer->write_pos | PB_RING_SEALED);
}

uint64_t pb_ring_seal(const pb_ring *ring) {
    uint64_t end_pos = atomic_fetch_or(&ring->header->write_pos, PB_RING_SEALED) & ~PB_RING_SEALED;
    pb_cond_notify(&ring->header->space);
    return end_pos;
}

uint64_t pb_ring_resync(const pb_ring *ring, uint64_t pos, uint64_t limit) {
    pb_span payload;
    do pos += 8;
    while (pb_ring_peek(ring, &pos, limit, &payload) == PB_FRAME_DAMAGED);
    return pos;
}

uint64_t pb_ring_find_end(const pb_ring *ring, uint64_t pos) {
    uint64_t limit = pos + ring->capacity;
    pb_span payload;
    while (pb_ring_peek(ring, &pos, limit, &payload) == PB_FRAME_FOUND) pos += pb_frame_bytes(payload.size);
    return pos;
}
