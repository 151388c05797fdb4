#include "log/drain.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "ipc/clock.h"

#define NAP_NS PB_MILLISECOND
#define NAPS_BEFORE_SLEEP 3
#define SLEEP_NS (500 * PB_MILLISECOND) /* Bounds the cost of a writer killed in the middle of waking the hub. */
#define BUSY_PASS_BYTES (32u << 10)
#define DROP_REPORT_NS PB_SECOND

pb_drain *pb_drain_new(pb_control *control, const char *name) {
    pb_drain *drain = calloc(1, sizeof *drain);
    if (!drain) return NULL;
    drain->control = control;
    snprintf(drain->name, sizeof drain->name, "%s", name);
    drain->recent_styler.style = PB_STYLE_TEXT;
    pthread_mutex_init(&drain->recent_mutex, NULL);
    return drain;
}

void pb_drain_free(pb_drain *drain) {
    for (int i = 0; i < drain->output_count; i++) pb_output_free(&drain->outputs[i]);
    for (uint32_t slot = 0; slot < drain->source_count; slot++) {
        pb_source_free(drain->sources[slot]);
        free(drain->sources[slot]);
    }
    pb_site_free(&drain->inline_site);
    pb_buffer_free(&drain->message);
    pb_buffer_free(&drain->spent_spills);
    pb_styler_free(&drain->recent_styler);
    for (int i = 0; i < PB_FORMER_LINES; i++) pb_buffer_free(&drain->former[i].line);
    free(drain);
}

pb_output *pb_drain_add_output(pb_drain *drain, pb_style style, int min_level, int file) {
    if (drain->output_count == PB_MAX_OUTPUTS || file >= PB_MAX_FILES) return NULL;
    pb_output *output = &drain->outputs[drain->output_count++];
    output->styler.style = style;
    output->min_level = min_level;
    output->intent = file < 0 ? NULL : &drain->control->intents[file];
    output->fd = -1;
    return output;
}

typedef struct {
    char text[PB_MAX_NAME + 16];
} ring_name;

static ring_name name_ring(const pb_drain *drain, uint32_t slot) {
    ring_name name;
    snprintf(name.text, sizeof name.text, "/%s.%u", drain->name, slot);
    return name;
}

/* Frees the slot for a new ring. In this order, a hub killed at any point leaves no ring with another's position. */
static void retire(pb_drain *drain, uint32_t slot) {
    pb_control *control = drain->control;
    pb_source_close(drain->sources[slot]);
    shm_unlink(name_ring(drain, slot).text);
    control->positions[0][slot] = control->positions[1][slot] = 0;
    atomic_store(&control->slots[slot].in_use, 0);
}

static void open_source(pb_drain *drain, uint32_t slot) {
    pb_control *control = drain->control;
    pb_source *source = drain->sources[slot];
    uint64_t pos = control->positions[atomic_load(&control->commit) & 1][slot];
    int error = pb_source_open(source, name_ring(drain, slot).text, pos);
    if (error == ENOENT || error == EPROTO) {
        source->damage++;
        retire(drain, slot);
        atomic_fetch_add(&control->level_epoch, 1); /* The ring cannot be sealed, so this tells its writer. */
        error = 0;
    }
    /* Anything else, such as running out of descriptors, may pass: the next pass tries again. */
    drain->has_news |= error != source->open_error;
    source->open_error = error;
}

static void look_at_rings(pb_drain *drain, bool seal) {
    pb_control *control = drain->control;
    for (uint32_t count = pb_slot_count(control); drain->source_count < count;) {
        pb_source *source = calloc(1, sizeof *source);
        if (!source) break;
        pthread_mutex_lock(&drain->recent_mutex);
        drain->sources[drain->source_count++] = source;
        pthread_mutex_unlock(&drain->recent_mutex);
    }
    for (uint32_t slot = 0; slot < drain->source_count; slot++) {
        pb_source *source = drain->sources[slot];
        if (!source->segment.body && atomic_load(&control->slots[slot].in_use)) open_source(drain, slot);
        if (source->segment.body) pb_source_look(source, &control->slots[slot], seal);
    }
}

/* Looks twice. If a record is seen by the first look, all that happened before it, in any process, is seen by the
 * second. So merging by time until the first look is used up never puts an effect before its cause. */
static void begin_pass(pb_drain *drain) {
    drain->serving = atomic_load(&drain->requested);
    bool closing = atomic_load(&drain->closing);
    look_at_rings(drain, closing);
    for (uint32_t slot = 0; slot < drain->source_count; slot++)
        drain->sources[slot]->due_pos = drain->sources[slot]->limit_pos;
    look_at_rings(drain, closing);
    pb_drain_order(drain);
    drain->pass_bytes = 0;
    drain->pass_had_log = false;
    drain->in_pass = true;
}

static void end_pass(pb_drain *drain) {
    bool has_drops = false;
    bool may_retire = !atomic_load(&drain->closing) && !drain->must_write; /* Its last batch may be uncommitted. */
    for (uint32_t slot = 0; slot < drain->source_count; slot++) {
        pb_source *source = drain->sources[slot];
        pb_slot *shared = &drain->control->slots[slot];
        if (source->segment.body) {
            drain->has_news |= source->shortage != source->open_error;
            source->open_error = source->shortage;
            source->shortage = 0;
        }
        if (source->sealed && source->pos == source->limit_pos && may_retire) retire(drain, slot);
        drain->has_news |= source->damage > 0;
        has_drops |= atomic_load(&shared->dropped) != shared->dropped_reported;
    }
    if (has_drops && pb_now_ns(CLOCK_MONOTONIC) >= drain->drops_due_ns) {
        drain->drops_due_ns = pb_now_ns(CLOCK_MONOTONIC) + DROP_REPORT_NS;
        drain->has_news = true;
    }
    drain->has_news |= drain->served != drain->serving;
    drain->served = drain->serving;
    drain->in_pass = false;
    drain->idle_passes = drain->pass_had_log ? 0 : drain->idle_passes + (drain->idle_passes <= NAPS_BEFORE_SLEEP);
}

/* Whether any ring holds more than `1 / share` of its capacity; with a share of 0, anything at all. */
static bool has_backlog(pb_drain *drain, unsigned share) {
    if (atomic_load(&drain->requested) != drain->served) return true;
    for (uint32_t slot = 0, count = pb_slot_count(drain->control); slot < count; slot++) {
        const pb_source *source = slot < drain->source_count ? drain->sources[slot] : NULL;
        if (source && source->open_error) continue;
        if (source && source->segment.body) {
            uint64_t backlog = atomic_load(&source->ring.header->write_pos) - source->pos;
            if (backlog > (share ? source->ring.capacity / share : 0)) return true;
        } else if (atomic_load(&drain->control->slots[slot].in_use)) {
            return true;
        }
    }
    return false;
}

/* While records come, the hub polls, and writers make no system call. Once they stop, it sleeps until the next. */
static void rest(pb_drain *drain) {
    if (drain->pass_bytes >= BUSY_PASS_BYTES) return;
    bool napping = drain->idle_passes < NAPS_BEFORE_SLEEP;
    pb_cond *cond = napping ? &drain->control->urgent : &drain->control->work;
    uint32_t ticket = pb_cond_ticket(cond);
    if (!has_backlog(drain, napping ? 8 : 0)) pb_cond_wait(cond, ticket, napping ? NAP_NS : SLEEP_NS);
}

void pb_drain_run(pb_drain *drain) {
    bool injected = false;
    for (int i = 0; i < drain->output_count; i++) injected |= drain->outputs[i].pending.size > 0;
    for (drain->has_news = false; !drain->has_news && !drain->is_stuck; injected = false) {
        if (!drain->in_pass) {
            if (!injected) rest(drain);
            begin_pass(drain);
        }
        pb_drain_batch(drain);
        if (!drain->due_count && !drain->is_stuck) end_pass(drain);
    }
}

uint64_t pb_drain_request(pb_drain *drain, bool closing) {
    if (closing) atomic_store(&drain->closing, true);
    uint64_t request = atomic_fetch_add(&drain->requested, 1) + 1;
    pb_wake_hub(drain->control);
    return request;
}

void pb_drain_recent(pb_drain *drain, uint32_t pid, pb_buffer *out) {
    pthread_mutex_lock(&drain->recent_mutex);
    for (uint64_t i = 0; i < PB_FORMER_LINES; i++) {
        const pb_recent_line *former = &drain->former[(drain->former_count + i) % PB_FORMER_LINES];
        if (former->pid == pid) pb_put_span(out, pb_contents(&former->line));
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
