#include "log/conversion.h"

#include <math.h>

#include "log/escape.h"
#include "log/number.h"
#include "log/repr.h"

static bool is_one_of(int64_t character, const char *characters) {
    return character > 0 && character < 0x80 && strchr(characters, (int)character);
}

bool pb_conversion_parse(pb_conversion *conversion, pb_span *from) {
    enum { KIND, ALIGN, SIGN, HAS_PREFIX, FILL, WIDTH, PRECISION, COUNT };
    int64_t given[COUNT];
    pb_item it;
    *conversion = (pb_conversion){0};
    if (!pb_take_item(from, &it) || it.kind != PB_ITEM_ARRAY || (it.number && it.number != COUNT)) return false;
    if (!it.number) return true;
    for (int i = 0; i < COUNT; i++) {
        if (!pb_take_item(from, &it) || (it.kind != PB_ITEM_INT && it.kind != PB_ITEM_UINT)) return false;
        given[i] = (int64_t)it.number;
    }
    *conversion = (pb_conversion){
        (char)given[KIND],     (char)given[ALIGN],     (char)given[SIGN],         given[HAS_PREFIX] != 0,
        (uint32_t)given[FILL], (uint32_t)given[WIDTH], (int32_t)given[PRECISION],
    };
    return is_one_of(given[KIND], "sradoxXeEfFgG") && (!given[ALIGN] || is_one_of(given[ALIGN], "<>^=")) &&
           (!given[SIGN] || is_one_of(given[SIGN], "+ ")) && conversion->fill <= 0x10FFFF &&
           conversion->width <= PB_MAX_WIDTH && conversion->precision >= -1 &&
           conversion->precision <= (is_one_of(given[KIND], "sra") ? PB_MAX_WIDTH : PB_MAX_PRECISION);
}

static void insert(pb_buffer *out, size_t at, uint32_t character, size_t count) {
    size_t end = out->size;
    if (!count) return;
    pb_put_character(out, character);
    if (out->failed || !pb_room(out, count * 4)) return;
    uint8_t encoded[4];
    size_t size = out->size - end;
    memcpy(encoded, out->data + end, sizeof encoded);
    memmove(out->data + at + count * size, out->data + at, end - at);
    if (size == 1) memset(out->data + at, encoded[0], count);
    else for (size_t i = 0; i < count; i++) memcpy(out->data + at + i * size, encoded, size);
    out->size = end + count * size;
}

/* Keeps up to `most` characters from `start` on, and returns how many there are. */
static size_t cut(pb_buffer *out, size_t start, size_t most) {
    size_t characters = 0;
    for (size_t at = start; at < out->size; at++) {
        if ((out->data[at] & 0xC0) == 0x80) continue;
        if (characters == most) out->size = at;
        else characters++;
    }
    return characters;
}

static void put_sign(const pb_conversion *conversion, bool is_negative, pb_buffer *out) {
    if (is_negative || conversion->sign) pb_put_byte(out, is_negative ? '-' : (uint8_t)conversion->sign);
}

static void put_octal(pb_buffer *out, uint64_t value) {
    if (value >> 3) put_octal(out, value >> 3);
    pb_put_byte(out, (uint8_t)('0' + (value & 7)));
}

/* Returns where the digits begin, or SIZE_MAX with nothing written if the conversion is not for such a value. */
static size_t put_number(const pb_conversion *conversion, const pb_item *value, pb_buffer *out) {
    bool is_bool = value->kind == PB_ITEM_CONSTANT && value->number != PB_MSGPACK_NULL;
    bool is_whole = is_bool || value->kind == PB_ITEM_INT || value->kind == PB_ITEM_UINT;
    if (!is_whole && value->kind != PB_ITEM_FLOAT) return SIZE_MAX;
    bool is_negative = value->kind != PB_ITEM_UINT && (int64_t)value->number < 0;
    uint64_t whole = is_bool ? value->number == PB_MSGPACK_TRUE : is_negative ? -value->number : value->number;
    double magnitude = is_whole ? (double)whole : fabs(pb_item_double(value));
    char kind = conversion->kind | 0x20; /* In lower case. */
    size_t digits_at;

    if (kind == 'd' || kind == 'o' || kind == 'x') {
        if (!is_whole && (kind != 'd' || !isfinite(magnitude))) return SIZE_MAX;
        put_sign(conversion, is_negative && magnitude >= 1, out);
        if (conversion->has_prefix && kind != 'd') pb_put(out, (char[]){'0', conversion->kind}, 2);
        digits_at = out->size;
        if (kind == 'o') put_octal(out, whole);
        else if (kind == 'x') pb_put_hex(out, whole, 1);
        else if (is_whole || magnitude < 0x1p64) pb_put_uint(out, is_whole ? whole : (uint64_t)magnitude);
        else pb_put_rounded(out, magnitude, 'f', 0);
        int64_t missing = conversion->precision - (int64_t)(out->size - digits_at);
        if (missing > 0) insert(out, digits_at, '0', (size_t)missing);
    } else {
        bool is_repr = kind == 's' || kind == 'r' || kind == 'a';
        if (is_repr && is_bool) return SIZE_MAX;
        put_sign(conversion, is_negative && !isnan(magnitude), out);
        digits_at = out->size;
        if (!isfinite(magnitude)) pb_put_text(out, isnan(magnitude) ? "nan" : "inf");
        else if (!is_repr) pb_put_rounded(out, magnitude, kind, conversion->precision < 0 ? 6 : conversion->precision);
        else if (is_whole) pb_put_uint(out, whole);
        else pb_put_shortest(out, magnitude);
    }
    for (size_t at = digits_at; kind != conversion->kind && at < out->size; at++)
        if (out->data[at] >= 'a') out->data[at] -= 'a' - 'A';
    return digits_at;
}

void pb_convert(const pb_conversion *conversion, const pb_item *value, pb_span members, pb_buffer *out) {
    size_t start = out->size, digits_at = put_number(conversion, value, out);
    char kind = conversion->kind, align = conversion->align;
    uint32_t fill = conversion->fill;
    if (digits_at == SIZE_MAX) {
        if (value->kind == PB_ITEM_TEXT && kind != 'r' && kind != 'a') pb_put_span(out, value->text);
        else pb_put_repr(out, value, &members, kind == 'a', 0);
        if (align == '=') align = '>', fill = ' ';
    }
    bool is_cut = conversion->precision >= 0 && (kind == 's' || kind == 'r' || kind == 'a');
    if (!is_cut && !conversion->width) return;
    size_t characters = cut(out, start, is_cut ? (size_t)conversion->precision : SIZE_MAX);
    if (characters >= conversion->width) return;
    if (!align) align = digits_at == SIZE_MAX ? '<' : fill == '0' ? '=' : '>';
    size_t missing = conversion->width - characters, before = align == '<' ? 0 : align == '^' ? missing / 2 : missing;
    insert(out, align == '=' && digits_at <= out->size ? digits_at : start, fill, before);
    insert(out, out->size, fill, missing - before);
}
