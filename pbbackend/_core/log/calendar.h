/* Dates and times of day. */
#pragma once

#include "ipc/buffer.h"

/* In UTC, as strftime, for %Y %m %d %H %M %S and %%. False if the pattern has any other directive. It takes no lock. */
bool pb_put_time(pb_buffer *out, pb_span pattern, uint64_t unix_s);

/* A time zone is this process's own, unless `periods` describes another for the time in question. */
typedef struct {
    bool is_utc;
    pb_span periods; /* Of pb_zone_period, as log/_time_zone.py writes them. */
} pb_zone;

typedef struct {
    int64_t start_s, end_s;
    int32_t offset_s, is_daylight;
    char name[16];
} pb_zone_period;
_Static_assert(sizeof(pb_zone_period) == 40, "the layout changed: raise PB_LAYOUT_VERSION");

/* As Python's time.strftime. Slow, so the result is for keeping. */
void pb_put_strftime(pb_buffer *out, pb_span pattern, uint64_t unix_s, pb_zone zone);

/* The time in nanoseconds that gives a LogRecord's `created` and `msecs` back. `created_s` is from 0 to 9e9. */
int64_t pb_time_of_record(double created_s, double msecs);

/* The `created` of a time that came from the clock, or from pb_time_of_record. */
static inline double pb_created_s(int64_t time_ns) {
    return time_ns % 1000 ? (double)time_ns / 1e9 : (double)(time_ns / 1000) / 1e6;
}

/* +01:00 */
void pb_put_utc_offset(pb_buffer *out, uint64_t unix_s, pb_zone zone);
