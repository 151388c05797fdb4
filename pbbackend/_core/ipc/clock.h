/* Clocks, in nanoseconds. */
#pragma once

#include <stdint.h>
#include <time.h>

#define PB_MILLISECOND INT64_C(1000000)
#define PB_SECOND INT64_C(1000000000)

static inline int64_t pb_now_ns(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * PB_SECOND + now.tv_nsec;
}

static inline struct timespec pb_timespec(int64_t ns) {
    return (struct timespec){.tv_sec = ns / PB_SECOND, .tv_nsec = ns % PB_SECOND};
}
