#include "log/drain.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

pb_drain *pb_drain_new(pb_control *control, const char *name, pb_span recent_format) {
    pb_drain *drain = calloc(1, sizeof *drain);
    if (!drain) return NULL;
    drain->control = control;
    snprintf(drain->name, sizeof drain->name, "%s", name);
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
    pb_line_format_free(&drain->recent_format);
    for (int i = 0; i < PB_ARCHIVED_LINES; i++) pb_buffer_free(&drain->archived[i].line);
    free(drain);
}

int pb_drain_add_output(pb_drain *drain, pb_filter filter, pb_span line_format, int file) {
    if (drain->output_count == PB_MAX_OUTPUTS || file >= PB_MAX_FILES) return E2BIG;
    pb_output *output = &drain->outputs[drain->output_count];
    *output = (pb_output){.filter = filter, .intent = file < 0 ? NULL : &drain->control->intents[file], .fd = -1};
    int error = pb_line_format_compile(&output->format, line_format, &drain->site_slots);
    if (error)
        pb_output_free(output);
    else
        drain->output_count++;
    return error;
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
