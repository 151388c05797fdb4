#include "log/partner.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

#include "ipc/clock.h"

#define TURN_TIMEOUT_NS (500 * PB_MILLISECOND)
#define YIELD_NS 100000
#define ID_DIGITS 16

static pb_path name_partner(const char *folder, const char *hub, uint64_t id) {
    pb_path name;
    snprintf(name.text, sizeof name.text, "%s/%.*s%016" PRIx64, folder, (int)strlen(hub) - ID_DIGITS, hub, id);
    return name;
}

static void find_partner(pb_partner *partner, pb_control *own, const char *hub) {
    uint64_t id = pb_partner_id(own);
    if (id == partner->id) return;
    pb_partner_forget(partner);
    int error = pb_segment_open(&partner->segment, name_partner("", hub, id).text, "hub");
    if (!error && partner->segment.body_size >= sizeof(pb_control)) {
        partner->control = (pb_control *)partner->segment.body;
        partner->lock = id == atomic_load(&own->predecessor) ? &own->lock : &partner->control->lock;
    }
    if (!error || error == ENOENT || error == EPROTO) partner->id = id; /* Any other error may pass. */
}

void pb_turn_begin(pb_partner *partner, pb_control *own, const char *hub, pb_output *outputs, int count) {
    find_partner(partner, own, hub);
    if (!partner->control) return;
    /* A mutex is not fair: a busy hub would take it again before the other has woken. */
    if (!partner->is_stopped && atomic_exchange(&partner->control->wants_turn, 0))
        nanosleep(&(struct timespec){.tv_nsec = YIELD_NS}, NULL);
    atomic_store(&own->wants_turn, 1);
    int error = pb_lock_acquire(partner->lock, partner->is_stopped ? 0 : TURN_TIMEOUT_NS);
    atomic_store(&own->wants_turn, 0);
    if (error == EOWNERDEAD) {
        /* If this hub has appended out of turn, its own records may follow the batch, which must then stay. */
        pb_outputs_undo(outputs, partner->is_stopped ? 0 : count, partner->control);
    }
    partner->holds_lock = !error || error == EOWNERDEAD;
    partner->is_stopped = !partner->holds_lock;
}

void pb_turn_end(pb_partner *partner) {
    if (partner->holds_lock) pb_lock_release(partner->lock);
    partner->holds_lock = false;
}

void pb_partner_check(pb_partner *partner, const char *hub) {
    if (partner->control && access(name_partner(PB_SHM_FOLDER, hub, partner->id).text, F_OK) < 0 && errno == ENOENT)
        partner->has_ended = true;
}

void pb_partner_forget(pb_partner *partner) {
    pb_turn_end(partner);
    pb_segment_close(&partner->segment);
    *partner = (pb_partner){.id = partner->id};
}
