#include "log/number.h"

#include <locale.h>
#include <stdio.h>
#include <stdlib.h>

__extension__ typedef unsigned __int128 uint128;

static locale_t c_locale;
static uint64_t powers_of_ten[20];

bool pb_number_init(void) {
    powers_of_ten[0] = 1;
    for (int i = 1; i < 20; i++) powers_of_ten[i] = powers_of_ten[i - 1] * 10;
    if (!c_locale) c_locale = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    return c_locale != (locale_t)0;
}

static void put_many_digits(pb_buffer *out, uint64_t value, int count);

/* The last `count` digits, with leading zeros. */
static inline void put_digits(pb_buffer *out, uint64_t value, int count) {
    if (count > 8 || value >= PB_EIGHT_DIGITS)
        put_many_digits(out, value, count);
    else if (count)
        pb_put_last_digits(out, pb_digits_of((uint32_t)value), (unsigned)count);
}

static void put_many_digits(pb_buffer *out, uint64_t value, int count) {
    if (count > 8) put_digits(out, value / PB_EIGHT_DIGITS, count - 8);
    put_digits(out, value % PB_EIGHT_DIGITS, count > 8 ? 8 : count);
}

void pb_put_long_uint(pb_buffer *out, uint64_t value) {
    pb_put_uint(out, value / PB_EIGHT_DIGITS);
    put_digits(out, value % PB_EIGHT_DIGITS, 8);
}

void pb_put_int(pb_buffer *out, int64_t value) {
    if (value < 0) pb_put_byte(out, '-');
    pb_put_uint(out, value < 0 ? -(uint64_t)value : (uint64_t)value);
}

void pb_put_hex(pb_buffer *out, uint64_t value, int min_digits) {
    int count = (67 - __builtin_clzll(value | 1)) / 4;
    for (int i = (count > min_digits ? count : min_digits) - 1; i >= 0; i--)
        pb_put_byte(out, (uint8_t)"0123456789abcdef"[value >> 4 * i & 15]);
}

/* A double below 2^52 is exactly whole + fraction / 2^shift. */
typedef struct {
    uint64_t mantissa, whole, fraction;
    int shift;
} parts;

static parts split(double magnitude) {
    uint64_t bits;
    memcpy(&bits, &magnitude, sizeof bits);
    int exponent = (int)(bits >> 52);
    parts p = {.mantissa = bits & ((UINT64_C(1) << 52) - 1), .shift = exponent ? 1075 - exponent : 1074};
    if (exponent) p.mantissa |= UINT64_C(1) << 52;
    p.whole = p.shift < 64 ? p.mantissa >> p.shift : 0;
    p.fraction = p.shift < 64 ? p.mantissa - (p.whole << p.shift) : p.mantissa;
    return p;
}

/* Exact, with ties to even: 53 bits times 10^19 fit into 128. */
static void put_fixed(pb_buffer *out, double magnitude, int precision) {
    parts p = split(magnitude);
    uint64_t decimals = 0;
    if (p.shift < 64) { /* With the fraction at the top of a word, the product's halves are the digits and the rest. */
        uint128 scaled = (uint128)(p.fraction << (64 - p.shift)) * powers_of_ten[precision];
        decimals = (uint64_t)(scaled >> 64);
        decimals += (uint64_t)scaled > (UINT64_C(1) << 63) - ((precision ? decimals : p.whole) & 1);
    } else if (p.shift < 128) {
        uint128 scaled = (uint128)p.fraction * powers_of_ten[precision], half = (uint128)1 << (p.shift - 1);
        decimals = (uint64_t)(scaled >> p.shift);
        uint128 rest = scaled & (2 * half - 1);
        decimals += rest + (decimals & 1) > half;
    }
    bool carry = decimals == powers_of_ten[precision];
    pb_put_uint(out, p.whole + carry);
    if (!precision) return;
    pb_put_byte(out, '.');
    put_digits(out, carry ? 0 : decimals, precision);
}

/* Apart, so that the common case does not pay for this one's stack. */
__attribute__((noinline)) static void put_by_libc(pb_buffer *out, double magnitude, char conversion, int precision) {
    char text[320 + PB_MAX_PRECISION];
    const char *format = conversion == 'f' ? "%.*f" : conversion == 'e' ? "%.*e" : "%.*g";
    locale_t previous = uselocale(c_locale);
    snprintf(text, sizeof text, format, precision, magnitude);
    uselocale(previous);
    pb_put_text(out, text);
}

void pb_put_rounded(pb_buffer *out, double magnitude, char conversion, int precision) {
    if (conversion == 'f' && precision < 20 && magnitude < 0x1p52)
        put_fixed(out, magnitude, precision);
    else
        put_by_libc(out, magnitude, conversion, precision);
}

/* The value is digits * 10^exponent. */
typedef struct {
    uint64_t digits;
    int exponent;
} decimal;

/* Steele and White: emit digits until they name no other double. For 2^-70 <= magnitude < 2^52. */
static decimal shortest_exactly(double magnitude) {
    parts p = split(magnitude);
    decimal d = {p.whole, 0};
    if (!p.fraction) return d;
    int shift = p.shift + 2;
    bool even = !(p.mantissa & 1); /* Reading rounds ties to even, so an even mantissa owns its interval's ends. */
    uint128 rest = (uint128)p.fraction * 4, above = 2, below = p.mantissa == UINT64_C(1) << 52 ? 1 : 2;
    for (;;) {
        rest *= 5, above *= 5, below *= 5, shift--;
        uint128 one = (uint128)1 << shift;
        d = (decimal){d.digits * 10 + (uint64_t)(rest >> shift), d.exponent - 1};
        rest &= one - 1;
        bool may_stop = rest < below + even, may_round_up = rest + above + even > one;
        if (may_stop && may_round_up) may_round_up = 2 * rest + (d.digits & 1) > one;
        d.digits += may_round_up;
        if (may_stop || may_round_up) return d;
    }
}

static bool reads_back(decimal d, double magnitude) {
    char text[40];
    snprintf(text, sizeof text, "%llue%d", (unsigned long long)d.digits, d.exponent);
    return strtod(text, NULL) == magnitude;
}

static decimal shortest_by_trial(double magnitude) {
    decimal d = {0, 0};
    locale_t previous = uselocale(c_locale);
    /* Up to 15 digits come out right from rounding to 15, except for subnormals. */
    for (int decimals = magnitude < 0x1p-1022 ? 0 : 14; decimals <= 16; decimals++) {
        char text[40], *at = text;
        snprintf(text, sizeof text, "%.*e", decimals, magnitude);
        for (d.digits = 0; *at != 'e'; at++)
            if (*at != '.') d.digits = d.digits * 10 + (uint64_t)(*at - '0');
        d.exponent = atoi(at + 1) - decimals;
        if (reads_back(d, magnitude)) break;
        d.digits++; /* A power of two has more room above it than below. */
        if (reads_back(d, magnitude)) break;
    }
    uselocale(previous);
    return d;
}

/* For a number that a person could have typed. Of up to 15 digits, no other decimal reads back as the same double. */
static bool put_few_decimals(pb_buffer *out, double magnitude) {
    if (!(magnitude >= 1e-4 && magnitude < 1e9)) return false;
    int64_t millionths = (int64_t)(magnitude * 1e6 + 0.5);
    if ((double)millionths / 1e6 != magnitude) return false;
    uint64_t digits = pb_digits_of((uint32_t)(millionths % 1000000));
    pb_put_uint(out, (uint64_t)(millionths / 1000000));
    pb_put_byte(out, '.');
    pb_put_last_digits(out, digits, 6);
    if (!out->failed) out->size -= digits ? (size_t)__builtin_clzll(digits) / 8 : 5; /* The zeros at the end. */
    return true;
}

void pb_put_shortest(pb_buffer *out, double magnitude) {
    if (put_few_decimals(out, magnitude)) return;
    bool in_range = magnitude == 0 || (magnitude >= 0x1p-70 && magnitude < 0x1p52);
    decimal d = in_range ? shortest_exactly(magnitude) : shortest_by_trial(magnitude);
    while (d.digits && d.digits % 10 == 0) d = (decimal){d.digits / 10, d.exponent + 1};
    int count = 1;
    while (d.digits >= powers_of_ten[count]) count++;
    int leading = d.exponent + count - 1; /* The power of ten of the first digit. */

    if (leading < -4 || leading >= 16) {
        pb_put_uint(out, d.digits / powers_of_ten[count - 1]);
        if (count > 1) pb_put_byte(out, '.');
        put_digits(out, d.digits, count - 1);
        pb_put_text(out, leading < 0 ? "e-" : "e+");
        put_digits(out, (uint64_t)abs(leading), abs(leading) < 100 ? 2 : 3);
    } else if (d.exponent >= 0) {
        pb_put_uint(out, d.digits * powers_of_ten[d.exponent]);
        pb_put_text(out, ".0");
    } else {
        pb_put_uint(out, leading < 0 ? 0 : d.digits / powers_of_ten[-d.exponent]);
        pb_put_byte(out, '.');
        put_digits(out, d.digits, -d.exponent);
    }
}
