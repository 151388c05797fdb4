#include "ipc/lock.h"

#include <errno.h>

#include "ipc/clock.h"

int pb_lock_init(pb_lock *lock) {
    pthread_mutexattr_t attributes;
    int error = pthread_mutexattr_init(&attributes);
    if (error) return error;
    error = pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    if (!error) error = pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    if (!error) error = pthread_mutexattr_settype(&attributes, PTHREAD_MUTEX_ERRORCHECK);
    if (!error) error = pthread_mutex_init(&lock->mutex, &attributes);
    pthread_mutexattr_destroy(&attributes);
    return error;
}

int pb_lock_acquire(pb_lock *lock, int64_t timeout_ns) {
    int error = pthread_mutex_trylock(&lock->mutex);
    if (error == EBUSY) {
        struct timespec deadline = pb_timespec(pb_now_ns(CLOCK_REALTIME) + timeout_ns);
        error = timeout_ns > 0 ? pthread_mutex_timedlock(&lock->mutex, &deadline) : ETIMEDOUT;
    }
    if (error == EOWNERDEAD) pthread_mutex_consistent(&lock->mutex);
    return error;
}

int pb_lock_release(pb_lock *lock) { return pthread_mutex_unlock(&lock->mutex); }
