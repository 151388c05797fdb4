#include "log/calendar.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <wchar.h>

#include "log/escape.h"
#include "log/number.h"

static int days_in_year(int year) { return 365 + (year % 4 == 0 && (year % 100 != 0 || year % 400 == 0)); }

bool pb_put_time(pb_buffer *out, pb_span pattern, uint64_t unix_s) {
    int day = (int)(unix_s / 86400), of_day = (int)(unix_s % 86400), year = 1970, month = 0;
    for (; day >= days_in_year(year); year++) day -= days_in_year(year);
    const int lengths[] = {31, days_in_year(year) - 337, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31};
    for (; day >= lengths[month]; month++) day -= lengths[month];

    static const char directives[] = "YmdHMS";
    const int values[] = {year, month + 1, day + 1, of_day / 3600, of_day / 60 % 60, of_day % 60};
    for (uint8_t byte; pb_take_value(&pattern, &byte, 1);) {
        bool is_directive = byte == '%';
        if (is_directive && !pb_take_value(&pattern, &byte, 1)) return false;
        if (!is_directive || byte == '%') {
            pb_put_byte(out, byte);
            continue;
        }
        const char *found = memchr(directives, byte, sizeof directives - 1);
        if (!found) return false;
        pb_put_last_digits(out, pb_digits_of((uint32_t)values[found - directives]), byte == 'Y' ? 4 : 2);
    }
    return true;
}

/* The C library's time functions take a lock, which a fork on another thread would leave held in the child. So they are
 * called under a lock of ours, for which a fork waits. */
static pthread_mutex_t libc_mutex = PTHREAD_MUTEX_INITIALIZER;
static void lock_libc(void) { pthread_mutex_lock(&libc_mutex); }
static void unlock_libc(void) { pthread_mutex_unlock(&libc_mutex); }
__attribute__((constructor)) static void guard_forks(void) { pthread_atfork(lock_libc, unlock_libc, unlock_libc); }

/* The result may point into `period`. */
static struct tm break_down(time_t unix_s, pb_zone zone, pb_zone_period *period) {
    struct tm parts = {0};
    while (!zone.is_utc && pb_take_value(&zone.periods, period, sizeof *period)) {
        if (unix_s < period->start_s || unix_s >= period->end_s) continue;
        gmtime_r(&(time_t){unix_s + period->offset_s}, &parts);
        period->name[sizeof period->name - 1] = 0;
        parts.tm_gmtoff = period->offset_s, parts.tm_isdst = period->is_daylight, parts.tm_zone = period->name;
        return parts;
    }
    (zone.is_utc ? gmtime_r : localtime_r)(&unix_s, &parts);
    return parts;
}

/* Fills in %s, for which the C library would read the environment while another thread may be changing it. */
static void widen(pb_buffer *wide, pb_span pattern, uint64_t unix_s) {
    for (bool in_directive = false; pattern.size;) {
        wchar_t character = (wchar_t)pb_take_character(&pattern);
        if (in_directive && character == 's') {
            char digits[24];
            wide->size -= wide->failed ? 0 : sizeof character;
            for (int i = 0, count = snprintf(digits, sizeof digits, "%llu", (unsigned long long)unix_s); i < count; i++)
                pb_put(wide, &(wchar_t){digits[i]}, sizeof character);
        } else {
            pb_put(wide, &character, sizeof character);
        }
        in_directive = !in_directive && character == '%';
    }
    pb_put(wide, &(wchar_t){0}, sizeof(wchar_t));
}

/* In wide characters, as Python does it, so that the locale's encoding does not matter. */
void pb_put_strftime(pb_buffer *out, pb_span pattern, uint64_t unix_s, pb_zone zone) {
    pb_buffer wide = {0};
    pb_zone_period period;
    widen(&wide, pattern, unix_s);
    size_t most = 1024 + 64 * pattern.size, count = 0;
    wchar_t *text = wide.failed ? NULL : malloc(most * sizeof *text);
    if (text) {
        lock_libc();
        struct tm parts = break_down((time_t)unix_s, zone, &period);
        count = wcsftime(text, most, (const wchar_t *)wide.data, &parts);
        unlock_libc();
    }
    out->failed |= !text;
    for (size_t i = 0; i < count; i++) pb_put_character(out, (uint32_t)text[i]);
    free(text);
    pb_buffer_free(&wide);
}

void pb_put_utc_offset(pb_buffer *out, uint64_t unix_s, pb_zone zone) {
    pb_zone_period period;
    lock_libc();
    long offset_s = break_down((time_t)unix_s, zone, &period).tm_gmtoff;
    unlock_libc();
    uint32_t minutes = (uint32_t)(labs(offset_s) / 60);
    pb_put_byte(out, offset_s < 0 ? '-' : '+');
    pb_put_last_digits(out, pb_digits_of(minutes / 60), 2);
    pb_put_byte(out, ':');
    pb_put_last_digits(out, pb_digits_of(minutes % 60), 2);
}

int64_t pb_time_of_record(double created_s, double msecs) {
    int64_t time_ns = (int64_t)(created_s * 1e6 + 0.5) * 1000;
    if (pb_created_s(time_ns) != created_s) time_ns = (int64_t)(created_s * 1e9);
    if (!(msecs >= 0 && msecs < 1000)) return time_ns;
    /* The float is exact only to a few hundred nanoseconds, which may reach into a neighbouring millisecond. */
    int64_t first_ns = (int64_t)created_s * 1000000000 + (int64_t)msecs * 1000000, last_ns = first_ns + 999999;
    int64_t nearest_ns = time_ns < first_ns ? first_ns : time_ns > last_ns ? last_ns : time_ns;
    return llabs(nearest_ns - time_ns) < 1000 ? nearest_ns : time_ns;
}
