#include "log/drain.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

pb_drain *pb_drain_new(pb_control *control, const char *name, pb_span recent_format) {
    pb_drain *drain = calloc(1, sizeof *drain);
    if (!drain) return NULL;
    drain->control = control;
    snprintf(drain->name, sizeof drain->name, "%s", name);
    snprintf(drain->control_path.text, sizeof drain->control_path.text, PB_SHM_FOLDER "/%s", drain->name);
    pthread_mutex_init(&drain->recent_mutex, NULL);
    int error = pb_line_format_compile(&drain->recent_format, recent_format, &drain->site_slots);
    if (!error) return drain;
    pb_drain_free(drain);
    errno = error;
    return NULL;
}

void pb_drain_free(pb_drain *drain) {
    for (int i = 0; i < drain->output_count; i++) pb_output_free(&drain->outputs[i]);
    for (uint32_t slot = 0; slot < drain->source_count; slot++) {
        pb_source_free(drain->sources[slot]);
        free(drain->sources[slot]);
    }
    pb_site_free(&drain->inline_site);
    pb_buffer_free(&drain->message);
    pb_buffer_free(&drain->spills_to_remove);
    pb_buffer_free(&drain->finished_spills);
    pb_partner_forget(&drain->partner);
    pb_line_format_free(&drain->recent_format);
    for (int i = 0; i < PB_ARCHIVED_LINES; i++) pb_buffer_free(&drain->archived[i].line);
    free(drain);
}

static int add_output(pb_drain *drain, pb_filter filter, pb_span line_format, int file) {
    pb_output *output = &drain->outputs[drain->output_count];
    *output = (pb_output){.filter = filter, .intent = file < 0 ? NULL : &drain->control->intents[file], .fd = -1};
    int error = pb_line_format_compile(&output->format, line_format, &drain->site_slots);
    if (error)
        pb_output_free(output);
    else
        drain->output_count++;
    return error;
}

int pb_drain_add_output(pb_drain *drain, pb_filter filter, pb_span line_format, int file) {
    if (drain->output_count >= PB_MAX_OUTPUTS || file >= PB_MAX_FILES) return E2BIG;
    return add_output(drain, filter, line_format, file);
}

int pb_drain_add_journal(pb_drain *drain, pb_filter filter, pb_span line_format, uint64_t offset) {
    int error = drain->journal.output ? E2BIG : add_output(drain, filter, line_format, -1);
    if (!error) drain->journal = (pb_journal){.output = &drain->outputs[drain->output_count - 1], .offset = offset};
    return error;
}

pb_path pb_ring_name(const pb_drain *drain, const char *folder, uint32_t slot) {
    pb_path name;
    snprintf(name.text, sizeof name.text, "%s/%s.%u", folder, drain->name, slot);
    return name;
}

pb_path pb_spill_name(const pb_drain *drain, uint64_t token) {
    pb_path name;
    snprintf(name.text, sizeof name.text, "/%s.s%016" PRIx64, drain->name, token);
    return name;
}

/* In this order, a hub killed at any point leaves no ring with another's position. */
void pb_drain_retire(pb_drain *drain, uint32_t slot) {
    pb_control *control = drain->control;
    pb_source_close(drain->sources[slot]);
    shm_unlink(pb_ring_name(drain, "", slot).text);
    control->positions[0][slot] = control->positions[1][slot] = 0;
    atomic_store(&control->slots[slot].in_use, 0);
}

void pb_drain_move(pb_drain *drain, pb_control *control) {
    pb_control *old = drain->control;
    pb_partner_forget(&drain->partner);
    for (uint32_t slot = 0; slot < drain->source_count; slot++) {
        pb_source *source = drain->sources[slot];
        source->damage += !source->segment.body && atomic_load(&old->slots[slot].in_use); /* Removed unread. */
        source->open_error = 0;
        pb_source_close(source);
        drain->dropped_earlier += atomic_load(&old->slots[slot].dropped);
    }
    for (pb_output *output = drain->outputs; output < drain->outputs + drain->output_count; output++)
        if (output->intent) output->intent = control->intents + (output->intent - old->intents);
    control->journal_end[0] = control->journal_end[1] = pb_journal_end(old);
    atomic_store(&control->journal_start, pb_journal_end(old));
    pb_buffer_clear(&drain->finished_spills);
    drain->control = control;
    drain->flushes_seen = 0;
    drain->heap_size = drain->due_count = 0;
    drain->is_leaving = drain->has_left = drain->in_pass = false;
}

void pb_drain_recent(pb_drain *drain, uint32_t pid, pb_buffer *out) {
    pthread_mutex_lock(&drain->recent_mutex);
    for (uint64_t i = 0; i < PB_ARCHIVED_LINES; i++) {
        const pb_recent_line *archived = &drain->archived[(drain->archived_count + i) % PB_ARCHIVED_LINES];
        if (archived->pid == pid) pb_put_span(out, pb_contents(&archived->line));
    }
    for (uint32_t slot = 0; slot < drain->source_count; slot++) {
        const pb_source *source = drain->sources[slot];
        for (uint64_t i = 0; i < PB_RECENT; i++) {
            const pb_recent_line *recent = &source->recent[(source->recent_count + i) % PB_RECENT];
            if (recent->pid == pid) pb_put_span(out, pb_contents(&recent->line));
        }
    }
    pthread_mutex_unlock(&drain->recent_mutex);
}
