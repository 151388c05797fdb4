#include "log/loop.h"

#include <errno.h>
#include <stdlib.h>

#include "ipc/clock.h"
#include "log/batch.h"
#include "log/upkeep.h"

#define POLL_NS PB_MILLISECOND
#define POLLS_BEFORE_SLEEP 3
#define SLEEP_NS (500 * PB_MILLISECOND) /* Bounds the cost of a writer killed in the middle of waking the hub. */
#define BUSY_PASS_BYTES (32u << 10)
#define DROP_REPORT_NS PB_SECOND

static void open_source(pb_drain *drain, uint32_t slot) {
    pb_control *control = drain->control;
    pb_source *source = drain->sources[slot];
    uint64_t pos = control->positions[atomic_load(&control->commit) & 1][slot];
    int error = pb_source_open(source, pb_ring_name(drain, "", slot).text, pos);
    if (error && !atomic_load(&control->slots[slot].in_use)) return; /* Its writer came too late, and withdrew. */
    if (error == ENOENT || error == EPROTO) {
        source->damage++;
        pb_drain_retire(drain, slot);
        atomic_fetch_add(&control->level_epoch, 2); /* The ring cannot be sealed, so this tells its writer. */
        error = 0;
    }
    /* Anything else, such as running out of descriptors, may pass: the next pass tries again. */
    drain->needs_python |= error != source->open_error;
    source->open_error = error;
}

static void scan_rings(pb_drain *drain, bool seal) {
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
        bool is_new = !source->segment.body && atomic_load(&control->slots[slot].in_use);
        if (is_new && !drain->is_leaving) open_source(drain, slot); /* Or the name may be the next control's ring. */
        if (source->segment.body) pb_source_scan(source, &control->slots[slot], seal);
    }
}

/* Scans twice. If a record is seen by the first scan, all that happened before it, in any process, is seen by the
 * second. So merging by time until the first scan is used up never puts an effect before its cause. */
static void begin_pass(pb_drain *drain) {
    drain->serving = atomic_load(&drain->requested);
    bool closing = atomic_load(&drain->closing) || drain->is_leaving;
    scan_rings(drain, closing);
    for (uint32_t slot = 0; slot < drain->source_count; slot++)
        drain->sources[slot]->due_pos = drain->sources[slot]->limit_pos;
    scan_rings(drain, closing);
    pb_drain_order(drain);
    drain->pass_bytes = 0;
    drain->pass_had_log = false;
    drain->in_pass = true;
}

static void end_pass(pb_drain *drain) {
    bool has_drops = false, rings_have_ended = true;
    /* With `must_write`, a ring's last batch may be uncommitted. */
    bool may_retire = !atomic_load(&drain->closing) && !drain->must_write && !drain->is_leaving;
    for (uint32_t slot = 0; slot < drain->source_count; slot++) {
        pb_source *source = drain->sources[slot];
        pb_slot *shared = &drain->control->slots[slot];
        if (source->segment.body) {
            drain->needs_python |= source->deferred_error != source->open_error;
            source->open_error = source->deferred_error;
            source->deferred_error = 0;
            rings_have_ended &= source->sealed && source->pos == source->limit_pos;
        }
        if (source->sealed && source->pos == source->limit_pos && may_retire) pb_drain_retire(drain, slot);
        drain->needs_python |= source->damage > 0;
        has_drops |= atomic_load(&shared->dropped) != shared->dropped_reported;
    }
    if (has_drops && pb_now_ns(CLOCK_MONOTONIC) >= drain->drops_due_ns) {
        drain->drops_due_ns = pb_now_ns(CLOCK_MONOTONIC) + DROP_REPORT_NS;
        drain->needs_python = true;
    }
    if (drain->is_leaving) {
        drain->needs_python |= drain->has_left = rings_have_ended;
    } else {
        drain->needs_python |= drain->served != drain->serving;
        drain->served = drain->serving;
    }
    uint64_t flushes_asked = atomic_load(&drain->control->flushes_asked);
    drain->needs_python |= flushes_asked != drain->flushes_seen;
    drain->flushes_seen = flushes_asked;
    if (may_retire) pb_upkeep(drain);
    drain->in_pass = false;
    drain->idle_passes = drain->pass_had_log ? 0 : drain->idle_passes + (drain->idle_passes <= POLLS_BEFORE_SLEEP);
}

/* Whether any ring holds more than `1 / share` of its capacity; with a share of 0, anything at all. */
static bool has_backlog(pb_drain *drain, unsigned share) {
    if (atomic_load(&drain->requested) != drain->served) return true;
    if (atomic_load(&drain->control->flushes_asked) != drain->flushes_seen) return true;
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
static void wait_for_records(pb_drain *drain) {
    if (drain->pass_bytes >= BUSY_PASS_BYTES) return;
    bool polling = drain->idle_passes < POLLS_BEFORE_SLEEP;
    pb_cond *cond = polling ? &drain->control->urgent : &drain->control->work;
    uint32_t ticket = pb_cond_ticket(cond);
    int64_t wait_ns = polling ? POLL_NS : SLEEP_NS;
    if (drain->return_by_ns && !polling) wait_ns = drain->return_by_ns - pb_now_ns(CLOCK_MONOTONIC);
    if (wait_ns > 0 && !has_backlog(drain, polling ? 8 : 0)) pb_cond_wait(cond, ticket, wait_ns);
}

/* False if Python must reopen a file first. An idle hub leaves a removed file alone, unless it has a partner: the file
 * must stay claimed after that one has rotated it and ended. */
static bool check_paths(pb_drain *drain, bool has_records) {
    bool is_skipped = drain->skips_path_check || !(has_records || drain->partner.control), are_in_place = true;
    for (int i = 0; i < drain->output_count && !is_skipped; i++)
        are_in_place &= pb_output_check_path(&drain->outputs[i]);
    drain->skips_path_check = !are_in_place;
    return are_in_place;
}

void pb_drain_run(pb_drain *drain) {
    bool injected = false;
    for (int i = 0; i < drain->output_count; i++) injected |= drain->outputs[i].pending.size > 0;
    for (drain->needs_python = false; !drain->needs_python && !drain->is_stuck; injected = false) {
        if (!drain->in_pass) {
            if (!injected) wait_for_records(drain);
            begin_pass(drain);
        }
        pb_drain_begin_turn(drain);
        bool may_write = check_paths(drain, drain->due_count || injected);
        if (may_write) pb_drain_batch(drain);
        pb_turn_end(&drain->partner);
        if (!may_write) return;
        if (drain->partner.has_ended) pb_partner_forget(&drain->partner);
        if (!drain->due_count && !drain->is_stuck) end_pass(drain);
        if (drain->return_by_ns && pb_now_ns(CLOCK_MONOTONIC) >= drain->return_by_ns) return;
    }
}

uint64_t pb_drain_request(pb_drain *drain, bool closing) {
    if (closing) atomic_store(&drain->closing, true);
    uint64_t request = atomic_fetch_add(&drain->requested, 1) + 1;
    pb_wake_hub(drain->control);
    return request;
}
