#include "ipc/cond.h"

#include <limits.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "ipc/clock.h"

bool pb_cond_wait(pb_cond *cond, uint32_t ticket, int64_t timeout_ns) {
    struct timespec timeout = pb_timespec(timeout_ns);
    if (timeout_ns > 0) syscall(SYS_futex, &cond->word, FUTEX_WAIT, ticket, &timeout, NULL, 0);
    return atomic_load(&cond->word) != ticket;
}

void pb_cond_wake(pb_cond *cond, uint32_t armed_word) {
    /* Adding one clears the armed bit and counts. Whoever wins the exchange does the waking; if it is killed
     * first, waiters see the new count when their timeout ends, which is why no wait is unbounded. */
    if (atomic_compare_exchange_strong(&cond->word, &armed_word, armed_word + 1))
        syscall(SYS_futex, &cond->word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}
