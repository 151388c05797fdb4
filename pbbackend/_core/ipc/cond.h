/* A condition between processes: one futex word, with no list of waiters that a death could leave broken.
 * (A process-shared pthread_cond_t hangs its notifier once a waiter has been killed.)
 *
 * A waiter takes a ticket, checks its predicate, then waits on the ticket. A notifier changes the state, then
 * notifies. Both sides are sequentially consistent, so either the waiter sees the state or the notifier sees it. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#define PB_COND_ARMED 1u

typedef struct {
    _Atomic uint32_t word; /* Anyone. Bit 0: somebody may be waiting. The rest counts notifications. */
} pb_cond;

static inline uint32_t pb_cond_ticket(pb_cond *cond) {
    return atomic_fetch_or(&cond->word, PB_COND_ARMED) | PB_COND_ARMED;
}

/* True if notified since the ticket was taken; false after the timeout or a signal. */
bool pb_cond_wait(pb_cond *cond, uint32_t ticket, int64_t timeout_ns);

void pb_cond_wake(pb_cond *cond, uint32_t armed_word);

/* Wakes every waiter. Costs one load when there is none. */
static inline void pb_cond_notify(pb_cond *cond) {
    uint32_t word = atomic_load(&cond->word);
    if (word & PB_COND_ARMED) pb_cond_wake(cond, word);
}
