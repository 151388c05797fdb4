/* A hub's shared memory on the heap, in place of segment.c. There AddressSanitizer sees the end of a segment, and
 * ThreadSanitizer sees both sides use the same addresses. */
#pragma once

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "log/batch.h"
#include "log/loop.h"
#include "log/number.h"

#define CHECK(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition), abort()))

#define RIG_RINGS 3
#define LOG_RECORDS (1u << PB_KIND_LOG | 1u << PB_KIND_NOTICE)
#define POINTS (1u << PB_KIND_POINT)

static struct {
    pb_control *control;
    pb_drain *drain;
    pb_segment rings[RIG_RINGS], spill;
    pb_ring_writer writers[RIG_RINGS];
} rig;

int pb_segment_open(pb_segment *segment, const char *name, const char *kind) {
    *segment = strcmp(kind, "spill") == 0 ? rig.spill : rig.rings[atoi(strchr(name, '.') + 1)];
    return segment->body ? 0 : ENOENT;
}

void pb_segment_close(pb_segment *segment) { *segment = (pb_segment){0}; }

static inline void *zeroed(size_t size) {
    void *memory = NULL;
    CHECK(posix_memalign(&memory, 128, size) == 0);
    return memset(memory, 0, size);
}

/* The description of a line format, which the test has put in the file <name>.format. */
static inline pb_buffer read_format(const char *name) {
    char path[64];
    snprintf(path, sizeof path, "%s.format", name);
    FILE *file = fopen(path, "rb");
    CHECK(file);
    pb_buffer description = {0};
    uint8_t chunk[1024];
    for (size_t size; (size = fread(chunk, 1, sizeof chunk, file));) pb_put(&description, chunk, size);
    fclose(file);
    return description;
}

static inline pb_output *add_output(const char *format, unsigned kinds, int file) {
    pb_buffer description = read_format(format);
    CHECK(pb_drain_add_output(rig.drain, (pb_filter){kinds, 0}, pb_contents(&description), file) == 0);
    pb_buffer_free(&description);
    return &rig.drain->outputs[rig.drain->output_count - 1];
}

static inline void rig_open(uint32_t ring_count, size_t capacity) {
    memset(&rig, 0, sizeof rig);
    rig.control = zeroed(sizeof *rig.control);
    rig.control->slot_count = ring_count;
    for (uint32_t slot = 0; slot < ring_count; slot++) {
        size_t size = PB_WRITER_OVERHEAD + capacity;
        pb_ring ring;
        rig.rings[slot] = (pb_segment){zeroed(size), size};
        CHECK(pb_writer_ring(rig.rings[slot].body, size, &ring) && pb_ring_writer_open(&rig.writers[slot], ring));
        rig.control->slots[slot].in_use = 1;
    }
    pb_buffer text = read_format("text");
    CHECK(rig.drain = pb_drain_new(rig.control, "pbbackend-rig", pb_contents(&text)));
    pb_buffer_free(&text);
}

static inline void rig_close(void) {
    pb_drain_free(rig.drain);
    for (int slot = 0; slot < RIG_RINGS; slot++) free(rig.rings[slot].body);
    free(rig.spill.body);
    free(rig.control);
}

static inline pb_span span_of(const char *text) { return (pb_span){(const uint8_t *)text, strlen(text)}; }

static inline void put_sized(pb_buffer *out, pb_span bytes) {
    pb_put(out, &(uint32_t){(uint32_t)bytes.size}, sizeof(uint32_t));
    pb_put_span(out, bytes);
}

static inline void describe(pb_buffer *out, pb_span format) {
    pb_put(out, &(pb_site_head){.pid = 7, .line = 12, .level = 20}, sizeof(pb_site_head));
    const char *names[] = {"INFO", "main", "app.net", "/src/app.py", "train"};
    for (int i = 0; i < 5; i++) put_sized(out, span_of(names[i]));
    put_sized(out, format);
}

static inline void publish_site(pb_ring_writer *writer, uint32_t id, pb_span description) {
    uint8_t *entry = pb_site_entry(&writer->ring, id);
    pb_span copy = {memcpy(entry + sizeof(pb_frame_head), description.data, description.size), description.size};
    memcpy(entry, &(pb_frame_head){(uint32_t)copy.size, pb_site_checksum(0, id, copy)}, sizeof(pb_frame_head));
}

/* False if the ring is full or sealed. */
static inline bool try_publish(pb_ring_writer *writer, pb_span payload) {
    uint8_t *at = payload.size <= pb_ring_max_payload(&writer->ring) ? pb_ring_reserve(writer, payload.size, 0) : NULL;
    if (at) memcpy(at, payload.data, payload.size);
    return at && pb_ring_publish(writer, payload.size);
}
