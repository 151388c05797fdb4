/* A frame stays in its ring after the hub has taken it, until a later one overwrites it. This file only reads. */
#include "log/py_recent.h"

#include "log/line_format.h"
#include "log/source.h"

#define TEXT_BYTES 300

/* Fills `taken_pos` with the last frames of the ring's present writer, and sets `limit_pos`. */
static void find_last_frames(pb_source *source) {
    const pb_ring *ring = &source->ring;
    uint64_t pos = atomic_load(&ring->header->first_pos);
    uint64_t end_pos = source->limit_pos = atomic_load(&ring->header->write_pos) & ~PB_RING_SEALED;
    if (end_pos - pos > ring->capacity) pos = end_pos - ring->capacity;
    if (!pb_ring_spans(ring, pos, end_pos)) return;
    pb_span frame;
    for (pb_frame_state state; (state = pb_ring_peek(ring, &pos, end_pos, &frame)) != PB_FRAME_NONE;) {
        if (state == PB_FRAME_DAMAGED) { /* The oldest frame is usually overwritten in part. */
            pos = pb_ring_resync(ring, pos, end_pos);
            continue;
        }
        if (frame.size >= sizeof(pb_record_head) && pb_head_of(frame.data).kind == PB_KIND_LOG)
            source->taken_pos[source->taken_count++ % PB_RECENT] = pos;
        pos += pb_frame_bytes(frame.size);
    }
}

static void put_line(pb_source *source, pb_span frame, pb_line_format *format, pb_buffer *out) {
    pb_record record = {0};
    pb_site inline_site = {0};
    pb_buffer message = {0};
    pb_span description;
    if (!pb_take_value(&frame, &record.head, sizeof record.head) || record.head.flags & PB_RECORD_SPILLED) return;
    if (record.head.site != PB_SITE_INLINE)
        record.site = pb_source_site(source, record.head.site);
    else if (pb_take_sized(&frame, &description) && pb_site_load(&inline_site, description))
        record.site = &inline_site;
    if (record.site && pb_record_read(&record, frame, &message)) {
        if (record.message.size > TEXT_BYTES) record.message.size = TEXT_BYTES;
        if (record.fields.size > TEXT_BYTES) record.fields.size = 0;
        record.exception.size = 0;
        pb_line_format_put(format, &record, out);
    }
    pb_buffer_free(&message);
    pb_site_free(&inline_site);
}

static void put_lines(const char *name, uint32_t generation, pb_line_format *format, pb_buffer *out) {
    pb_source source = {.generation = generation};
    if (!pb_segment_open(&source.segment, name, "writer") &&
        pb_writer_ring(source.segment.body, source.segment.body_size, &source.ring) &&
        (source.sites = calloc(PB_MAX_SITES, sizeof *source.sites)))
        find_last_frames(&source);
    uint64_t count = source.taken_count;
    for (uint64_t i = count > PB_RECENT ? count - PB_RECENT : 0; i < count; i++) {
        pb_span frame;
        if (pb_ring_peek(&source.ring, &source.taken_pos[i % PB_RECENT], source.limit_pos, &frame) == PB_FRAME_FOUND)
            put_line(&source, frame, format, out);
    }
    pb_source_close(&source);
}

PyObject *pb_recent_lines(pb_control *control, PyObject *args) {
    const char *hub;
    unsigned pid;
    const uint8_t *description;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "sIy#", &hub, &pid, &description, &size)) return NULL;
    pb_line_format format = {0};
    pb_buffer lines = {0};
    int error = pb_line_format_compile(&format, (pb_span){description, (size_t)size}, &(uint32_t){0});
    for (uint32_t number = 0; !error && number < pb_slot_count(control); number++) {
        pb_slot *slot = &control->slots[number];
        uint32_t generation = atomic_load(&slot->generation);
        if (!atomic_load(&slot->in_use) || atomic_load(&slot->pid) != pid) continue;
        char name[NAME_MAX + 1];
        snprintf(name, sizeof name, "/%s.%u", hub, number);
        size_t size_before = lines.size;
        put_lines(name, generation, &format, &lines);
        if (atomic_load(&slot->generation) != generation) lines.size = size_before; /* A new writer took the ring. */
    }
    const char *bytes = (const char *)pb_contents(&lines).data;
    PyObject *text = error ? pb_raise_errno(error) : PyUnicode_DecodeUTF8(bytes, (Py_ssize_t)lines.size, "replace");
    pb_line_format_free(&format);
    pb_buffer_free(&lines);
    return text;
}
