/* Numbers as Python writes them, in any locale. The functions for doubles take a finite magnitude, with no sign. */
#pragma once

#include "ipc/buffer.h"

#define PB_MAX_PRECISION 64

/* Call once, before any other. False if there is no memory. */
bool pb_number_init(void);

#define PB_EIGHT_DIGITS 100000000u
#define PB_ZEROS UINT64_C(0x3030303030303030)

/* The eight decimal digits of a value, a byte each and the first lowest, by halving all parts at once three times. */
static inline uint64_t pb_digits_of(uint32_t value) {
    uint64_t fours = value / 10000 | (uint64_t)(value % 10000) << 32;
    uint64_t hundreds = fours * 10486 >> 20 & UINT64_C(0x0000007F0000007F);
    uint64_t pairs = hundreds | (fours - hundreds * 100) << 16;
    uint64_t tens = pairs * 103 >> 10 & UINT64_C(0x000F000F000F000F);
    return tens | (pairs - tens * 10) << 8;
}

/* Appends the last `count`, from 1 to 8, of those digits. */
static inline void pb_put_last_digits(pb_buffer *out, uint64_t digits, unsigned count) {
    uint8_t *at = pb_room(out, sizeof digits);
    if (!at) return;
    out->size += count;
    memcpy(at, &(uint64_t){(digits | PB_ZEROS) >> (64 - 8 * count)}, sizeof digits);
}

void pb_put_long_uint(pb_buffer *out, uint64_t value);

static inline void pb_put_uint(pb_buffer *out, uint64_t value) {
    if (value >= PB_EIGHT_DIGITS) {
        pb_put_long_uint(out, value);
        return;
    }
    uint64_t digits = pb_digits_of((uint32_t)value);
    pb_put_last_digits(out, digits, 8 - (unsigned)__builtin_ctzll(digits | UINT64_C(1) << 56) / 8);
}

void pb_put_int(pb_buffer *out, int64_t value);
void pb_put_hex(pb_buffer *out, uint64_t value, int min_digits);

/* '%.Nf', '%.Ne' or '%.Ng'. */
void pb_put_rounded(pb_buffer *out, double magnitude, char conversion, int precision);

/* repr(): the shortest digits that read back as the same double. */
void pb_put_shortest(pb_buffer *out, double magnitude);
