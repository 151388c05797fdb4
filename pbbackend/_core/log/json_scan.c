#include "log/json_scan.h"

#include <math.h>
#include <stdlib.h>

#include "log/escape.h"
#include "log/message_format.h"
#include "log/number.h"

#define MAX_DIGITS 4300 /* Python refuses longer integers. A longer float is left to it. */
#define MAX_EXPONENT_DIGITS 9

static void skip(pb_span *rest, size_t size) { rest->data += size, rest->size -= size; }

void pb_json_skip_space(pb_span *rest) {
    while (rest->size && memchr(" \t\r\n", rest->data[0], 4)) skip(rest, 1);
}

static bool take_byte(pb_span *rest, uint8_t byte) {
    bool is_there = rest->size && rest->data[0] == byte;
    skip(rest, is_there);
    return is_there;
}

static bool is_surrogate(uint32_t c) { return c >= 0xD800 && c < 0xE000; }

/* A backslash, "u" and four hex digits. */
static bool take_code(pb_span *rest, uint32_t *code) {
    if (rest->size < 6 || rest->data[0] != '\\' || rest->data[1] != 'u') return false;
    *code = 0;
    for (int i = 2; i < 6; i++) {
        uint32_t digit = rest->data[i] - (uint32_t)'0', letter = (rest->data[i] | 0x20u) - 'a';
        if (digit >= 10 && letter >= 6) return false;
        *code = *code << 4 | (digit < 10 ? digit : letter + 10);
    }
    skip(rest, 6);
    return true;
}

static bool take_escape(pb_span *rest, pb_buffer *scratch) {
    static const char letters[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    const char *letter = rest->size > 1 ? memchr(letters, rest->data[1], sizeof letters - 1) : NULL;
    uint32_t c, low;
    if (letter) {
        c = (uint32_t)meanings[letter - letters];
        skip(rest, 2);
    } else if (!take_code(rest, &c)) {
        return false;
    }
    pb_span after = *rest;
    if (c >> 10 == 0xD800 >> 10 && take_code(&after, &low) && low >> 10 == 0xDC00 >> 10)
        c = 0x10000 + ((c & 0x3FF) << 10 | (low & 0x3FF)), *rest = after;
    pb_put_character(scratch, c);
    return true;
}

/* Skips ASCII that stands for itself, eight bytes at a time. The lowest byte that a borrow marks is a true find. */
static void skip_plain(pb_span *rest) {
    const uint64_t ones = UINT64_C(0x0101010101010101);
    for (uint64_t word; rest->size >= sizeof word; skip(rest, sizeof word)) {
        memcpy(&word, rest->data, sizeof word);
        uint64_t marks = word | (word - ' ' * ones) | ((word ^ '"' * ones) - ones) | ((word ^ '\\' * ones) - ones);
        if (!(marks &= ones << 7)) continue;
        skip(rest, (size_t)__builtin_ctzll(marks) / 8);
        return;
    }
}

/* Takes characters up to a quote or a backslash. False at any that a string cannot hold. */
static bool take_run(pb_span *rest, bool takes_surrogates, pb_span *run) {
    pb_span start = *rest;
    for (;;) {
        skip_plain(rest);
        if (!rest->size || rest->data[0] < ' ') return false;
        if (rest->data[0] == '"' || rest->data[0] == '\\') return pb_take(&start, start.size - rest->size, run);
        size_t size_before = rest->size;
        uint32_t c = pb_take_character(rest);
        bool is_stray_byte = c >= 0x80 && size_before - rest->size == 1;
        if (is_stray_byte || (is_surrogate(c) && !takes_surrogates)) return false;
    }
}

bool pb_json_take_string(pb_span *rest, pb_buffer *scratch, bool takes_surrogates, pb_span *text) {
    if (!take_byte(rest, '"') || !take_run(rest, takes_surrogates, text)) return false;
    if (rest->data[0] == '\\') {
        size_t start = scratch->size;
        for (pb_span run = *text;;) {
            pb_put_span(scratch, run);
            if (rest->data[0] == '"') break;
            if (!take_escape(rest, scratch) || !take_run(rest, takes_surrogates, &run)) return false;
        }
        *text = (pb_span){scratch->data + start, scratch->size - start};
    }
    return pb_json_take(rest, "\"");
}

static bool take_digits(pb_span *rest, size_t most, pb_span *digits) {
    size_t count = 0;
    while (count < rest->size && rest->data[count] >= '0' && rest->data[count] <= '9') count++;
    return count && count <= most && pb_take(rest, count, digits);
}

/* Reads it back with no decimal point, so that the locale has no say. The end of `out` is the room for that. */
static void put_magnitude(pb_buffer *out, pb_span whole, pb_span fraction, int64_t exponent) {
    size_t start = out->size;
    pb_put_span(out, whole);
    pb_put_span(out, fraction);
    pb_put_byte(out, 'e');
    pb_put_int(out, exponent - (int64_t)fraction.size);
    pb_put_byte(out, 0);
    if (out->failed) return;
    double value = strtod((const char *)out->data + start, NULL);
    out->size = start;
    if (isinf(value))
        pb_put_text(out, "Infinity");
    else
        pb_put_double(out, value);
}

bool pb_json_take_number(pb_span *rest, pb_buffer *out, bool *is_integer) {
    pb_span whole, fraction = {rest->data, 0}, power = fraction;
    bool is_negative = take_byte(rest, '-'), has_negative_power = false;
    if (!take_digits(rest, MAX_DIGITS, &whole) || (whole.size > 1 && whole.data[0] == '0')) return false;
    if (take_byte(rest, '.') && !take_digits(rest, MAX_DIGITS, &fraction)) return false;
    if (take_byte(rest, 'e') || take_byte(rest, 'E')) {
        has_negative_power = !take_byte(rest, '+') && take_byte(rest, '-');
        if (!take_digits(rest, MAX_EXPONENT_DIGITS, &power)) return false;
    }
    pb_json_skip_space(rest);
    *is_integer = !fraction.size && !power.size;
    if (is_negative && !(*is_integer && whole.data[0] == '0')) pb_put_byte(out, '-');
    int64_t exponent = 0;
    for (size_t i = 0; i < power.size; i++) exponent = exponent * 10 + (power.data[i] - '0');
    if (*is_integer)
        pb_put_span(out, whole);
    else
        put_magnitude(out, whole, fraction, has_negative_power ? -exponent : exponent);
    return true;
}
