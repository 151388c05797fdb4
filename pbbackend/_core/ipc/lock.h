/* A mutex between processes that survives the death of its holder. */
#pragma once

#include <pthread.h>
#include <stdint.h>

typedef struct {
    _Alignas(64) pthread_mutex_t mutex;
} pb_lock;
_Static_assert(sizeof(pb_lock) == 64, "the layout changed: raise PB_LAYOUT_VERSION");

/* Each returns 0 or an errno value. */
int pb_lock_init(pb_lock *lock);

/* EOWNERDEAD also means that the lock is now held. ETIMEDOUT: still busy. EDEADLK: this thread holds it.
 * The kernel finds a dead holder's locks through its mapping, so a held lock must stay mapped. */
int pb_lock_acquire(pb_lock *lock, int64_t timeout_ns);

/* EPERM unless this thread holds it. */
int pb_lock_release(pb_lock *lock);
