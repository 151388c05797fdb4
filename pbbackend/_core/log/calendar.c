#include "log/calendar.h"

#include "log/number.h"

static int days_in_year(int year) { return 365 + (year % 4 == 0 && (year % 100 != 0 || year % 400 == 0)); }

/* Not gmtime_r: that takes a lock, which a fork on another thread would leave held in the child. */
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
