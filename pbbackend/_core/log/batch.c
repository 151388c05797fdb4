#include "log/batch.h"

#include <errno.h>
#include <sys/mman.h>

#include "log/point.h"

#define BATCH_BYTES (256u << 10) /* Rendered bytes stay in the core's own cache until they are written. */
#define RECENT_TEXT_BYTES 300

/* `source` may be NULL for a record that carries its site. */
static inline bool decode(pb_drain *drain, pb_source *source, pb_span payload, pb_record *record) {
    if (!pb_take_value(&payload, &record->head, sizeof record->head) || record->head.kind >= PB_KIND_COUNT)
        return false;
    if (record->head.site != PB_SITE_INLINE) {
        record->site = source ? pb_source_site(source, record->head.site) : NULL;
    } else {
        pb_span description;
        if (!pb_take_sized(&payload, &description) || !description.size) return false;
        pb_site *site = &drain->inline_site;
        bool is_loaded = pb_buffer_equals(&site->description, description) || pb_site_load(site, description);
        record->site = is_loaded ? site : NULL;
    }
    return record->site && pb_record_read(record, payload, &drain->message);
}

typedef enum { ADDED, UNREADABLE, MUST_ROTATE, DEFERRED } outcome;

/* A shortage of descriptors or memory may pass, so the earliest source keeps its frame until then. */
static bool defers(pb_drain *drain, int error) {
    if (error != EMFILE && error != ENFILE && error != ENOMEM) return false;
    drain->heap[0]->deferred_error = error;
    return true;
}

/* Saves the point's file before any output has the point, to learn whether the point must be deferred. The output saves
 * it again, which does nothing, or meets and counts any other error. */
static bool file_must_wait(pb_drain *drain, const pb_record *record) {
    for (pb_output *output = drain->outputs; output < drain->outputs + drain->output_count; output++)
        if (output->folder.size && defers(drain, pb_point_save(record, pb_contents(&output->folder)))) return true;
    return false;
}

static void count_one(_Atomic uint64_t *counter) {
    atomic_store_explicit(counter, atomic_load_explicit(counter, memory_order_relaxed) + 1, memory_order_relaxed);
}

static inline outcome add(pb_drain *drain, pb_source *source, pb_span payload) {
    pb_record record;
    if (!decode(drain, source, payload, &record)) return UNREADABLE;
    if (record.head.kind == PB_KIND_POINT && record.message.size) {
        pb_point_file file;
        record.has_file = pb_point_file_of(&record, &file);
        if (drain->heap_size && file_must_wait(drain, &record)) return DEFERRED;
    }
    if (!pb_outputs_add(drain->outputs, drain->output_count, &record)) return MUST_ROTATE;
    if (record.head.kind == PB_KIND_POINT) return ADDED;
    drain->pass_had_log = true;
    if (record.head.kind == PB_KIND_LOG) count_one(&drain->delivered);
    if (record.head.flags & PB_RECORD_CUT) count_one(&drain->cut);
    return ADDED;
}

bool pb_drain_inject(pb_drain *drain, pb_span payload) {
    if (add(drain, NULL, payload) != MUST_ROTATE) return true;
    pb_drain_begin_turn(drain);
    pb_drain_commit(drain);
    pb_turn_end(&drain->partner);
    return false;
}

static outcome add_spilled(pb_drain *drain, pb_span frame) {
    pb_span head;
    pb_spill spill;
    pb_segment segment;
    if (!pb_take(&frame, sizeof(pb_record_head), &head) || !pb_take_value(&frame, &spill, sizeof spill))
        return UNREADABLE;
    outcome result = UNREADABLE;
    int error = pb_segment_open(&segment, pb_spill_name(drain, spill.token).text, "spill");
    if (defers(drain, error)) return DEFERRED;
    if (!error) {
        pb_span payload = {segment.body, spill.size};
        if (spill.size <= (segment.body_size & ~(size_t)7) && pb_checksum(0, payload) == spill.checksum)
            result = add(drain, NULL, payload);
        pb_segment_close(&segment);
    }
    if (result == ADDED || result == UNREADABLE) pb_put(&drain->spills_to_remove, &spill.token, sizeof spill.token);
    return result;
}

static bool is_spilled(pb_span frame) { return pb_head_of(frame.data).flags & PB_RECORD_SPILLED; }
static uint8_t kind_of(pb_span frame) { return pb_head_of(frame.data).kind; }

static void sift_down(pb_drain *drain, uint32_t at) {
    pb_source **heap = drain->heap, *sinking = heap[at];
    for (uint32_t child; (child = 2 * at + 1) < drain->heap_size; at = child) {
        if (child + 1 < drain->heap_size && heap[child + 1]->frame_time_ns < heap[child]->frame_time_ns) child++;
        if (sinking->frame_time_ns <= heap[child]->frame_time_ns) break;
        heap[at] = heap[child];
    }
    heap[at] = sinking;
}

void pb_drain_order(pb_drain *drain) {
    drain->heap_size = drain->due_count = 0;
    for (uint32_t slot = 0; slot < drain->source_count; slot++) {
        pb_source *source = drain->sources[slot];
        if (!source->segment.body || !pb_source_peek(source)) continue;
        drain->heap[drain->heap_size++] = source;
        drain->due_count += source->pos < source->due_pos;
    }
    for (uint32_t at = drain->heap_size / 2; at-- > 0;) sift_down(drain, at);
}

/* Moves the earliest source on by one frame. */
static inline void advance(pb_drain *drain) {
    pb_source *source = drain->heap[0];
    bool was_due = source->pos < source->due_pos;
    if (kind_of(source->frame) != PB_KIND_POINT) source->taken_pos[source->taken_count++ % PB_RECENT] = source->pos;
    source->pos += pb_frame_bytes(source->frame.size);
    bool has_more = pb_source_peek(source);
    drain->due_count -= was_due && source->pos >= source->due_pos;
    if (!has_more) drain->heap[0] = drain->heap[--drain->heap_size];
    if (drain->heap_size > 1) sift_down(drain, 0);
}

/* Leaves the earliest source out of the rest of this pass. */
static void skip_source(pb_drain *drain) {
    drain->due_count -= drain->heap[0]->pos < drain->heap[0]->due_pos;
    drain->heap[0] = drain->heap[--drain->heap_size];
    if (drain->heap_size > 1) sift_down(drain, 0);
}

static bool batch_is_full(const pb_drain *drain) {
    for (int i = 0; i < drain->output_count; i++)
        if (drain->outputs[i].pending.size >= BATCH_BYTES) return true;
    return false;
}

void pb_drain_batch(pb_drain *drain) {
    while (drain->due_count && !batch_is_full(drain)) {
        pb_source *source = drain->heap[0];
        pb_span frame = source->frame;
        outcome result = is_spilled(frame) ? add_spilled(drain, frame) : add(drain, source, frame);
        if (result == MUST_ROTATE) break;
        if (result == UNREADABLE) pb_source_damaged(source);
        if (result == DEFERRED) skip_source(drain);
        else advance(drain);
    }
    pb_drain_commit(drain);
}

static void shorten(pb_span *text) {
    if (text->size > RECENT_TEXT_BYTES) text->size = RECENT_TEXT_BYTES;
}

/* A dead writer's ring may be taken before anyone has asked what that writer was doing. */
static void archive_recent(pb_drain *drain, pb_source *source) {
    for (uint64_t i = 0; i < PB_RECENT; i++) {
        pb_recent_line *recent = &source->recent[(source->recent_count + i) % PB_RECENT];
        if (!recent->line.size) continue;
        pb_recent_line *archived = &drain->archived[drain->archived_count++ % PB_ARCHIVED_LINES];
        pb_buffer_free(&archived->line);
        *archived = *recent;
        *recent = (pb_recent_line){0};
    }
    source->recent_generation = source->generation;
}

/* Reads the batch's last frames again, which costs less than keeping each one in case it is the last. */
static void keep_recent(pb_drain *drain, pb_source *source) {
    pthread_mutex_lock(&drain->recent_mutex);
    if (source->recent_generation != source->generation) archive_recent(drain, source);
    uint64_t count = source->taken_count;
    for (uint64_t i = count > PB_RECENT ? count - PB_RECENT : 0; i < count; i++) {
        pb_span frame;
        pb_record record;
        if (pb_ring_peek(&source->ring, &source->taken_pos[i % PB_RECENT], source->pos, &frame) != PB_FRAME_FOUND)
            continue;
        if (!decode(drain, source, frame, &record)) continue;
        shorten(&record.message);
        record.exception.size = 0;
        if (record.fields.size > RECENT_TEXT_BYTES) record.fields.size = 0;
        pb_recent_line *recent = &source->recent[source->recent_count++ % PB_RECENT];
        recent->pid = record.site->head.pid;
        pb_buffer_clear(&recent->line);
        pb_line_format_put(&drain->recent_format, &record, &recent->line);
    }
    source->taken_count = 0;
    pthread_mutex_unlock(&drain->recent_mutex);
}

void pb_drain_commit(pb_drain *drain) {
    pb_control *control = drain->control;
    uint64_t commit = atomic_load(&control->commit) + 1;
    control->journal_end[commit & 1] = control->journal_end[~commit & 1];
    if (drain->journal.output && drain->journal.output->pending.size)
        pb_journal_write(&drain->journal, control, commit, drain->control_path.text, drain->control_inode);
    for (pb_output *output = drain->outputs; output < drain->outputs + drain->output_count; output++) {
        int error_before = output->error;
        if (output->intent) pb_output_write(output, commit);
        drain->needs_python |= output->pending.size || output->must_rotate || output->error != error_before;
        drain->needs_python |= output->refused.size > 0 || output->period.is_asking;
        drain->is_stuck |= output->error && drain->must_write;
        if (drain->is_stuck) { /* A partner may append next, and the batch could not be cut off after that. */
            pb_outputs_undo(drain->outputs, drain->output_count, control);
            return;
        }
    }
    for (uint32_t slot = 0; slot < drain->source_count; slot++) {
        const pb_source *source = drain->sources[slot];
        control->positions[commit & 1][slot] =
            source->segment.body ? source->pos : control->positions[~commit & 1][slot];
    }
    /* A hub killed before this store has committed nothing, and recovery undoes its writes. */
    atomic_store(&control->commit, commit);

    pb_span tokens = pb_contents(&drain->spills_to_remove);
    for (uint64_t token; pb_take_value(&tokens, &token, sizeof token);) shm_unlink(pb_spill_name(drain, token).text);
    pb_buffer_clear(&drain->spills_to_remove);
    for (uint32_t slot = 0; slot < drain->source_count; slot++) {
        pb_source *source = drain->sources[slot];
        if (source->pos == source->released_pos) continue;
        keep_recent(drain, source);
        drain->pass_bytes += source->pos - source->released_pos;
        pb_ring_release(&source->ring, source->released_pos = source->pos);
        /* A writer that is woken for every few bytes of room spends its time being woken. */
        if (source->limit_pos - source->pos <= source->ring.capacity / 2) pb_cond_notify(&source->ring.header->space);
    }
    pb_buffer_clear(&drain->message);
}
