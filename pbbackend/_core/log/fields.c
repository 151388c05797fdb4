#include "log/fields.h"

#include <math.h>

#include "log/escape.h"
#include "log/format.h"
#include "log/number.h"

#define MAX_DEPTH 32

typedef enum { WORD, UINT, INT, FLOAT, TEXT, ARRAY, MAP } item_kind;

/* One msgpack item. An array's or a map's members follow it. */
typedef struct {
    item_kind kind;
    uint64_t number; /* The value's bits, or the number of members. */
    pb_span text;
} item;

static bool take_big_endian(pb_span *from, size_t size, uint64_t *value) {
    pb_span bytes;
    if (!pb_take(from, size, &bytes)) return false;
    for (size_t i = *value = 0; i < size; i++) *value = *value << 8 | bytes.data[i];
    return true;
}

static bool take_item(pb_span *from, item *it) {
    uint8_t tag;
    size_t size = 0; /* Of the number that follows the tag. */
    if (!pb_take_value(from, &tag, 1)) return false;
    if (tag < 0x80) *it = (item){.kind = UINT, .number = tag};
    else if (tag < 0x90) *it = (item){.kind = MAP, .number = tag & 15u};
    else if (tag < 0xA0) *it = (item){.kind = ARRAY, .number = tag & 15u};
    else if (tag < 0xC0) *it = (item){.kind = TEXT, .number = tag & 31u};
    else if (tag >= 0xE0) *it = (item){.kind = INT, .number = (uint64_t)(int64_t)(int8_t)tag};
    else if (tag == 0xC0 || tag == 0xC2 || tag == 0xC3) *it = (item){.kind = WORD, .number = tag};
    else if (tag == 0xCB) it->kind = FLOAT, size = 8;
    else if (tag >= 0xCC && tag <= 0xCF) it->kind = UINT, size = 1u << (tag - 0xCC);
    else if (tag >= 0xD0 && tag <= 0xD3) it->kind = INT, size = 1u << (tag - 0xD0);
    else if (tag >= 0xD9 && tag <= 0xDB) it->kind = TEXT, size = 1u << (tag - 0xD9);
    else if (tag >= 0xDC) it->kind = tag < 0xDE ? ARRAY : MAP, size = 2u << (tag & 1);
    else return false;

    if (size && !take_big_endian(from, size, &it->number)) return false;
    if (it->kind == INT && size && size < 8 && it->number >> (8 * size - 1)) it->number |= UINT64_MAX << 8 * size;
    return it->kind != TEXT || pb_take(from, it->number, &it->text);
}

static double as_double(const item *it) {
    double value;
    memcpy(&value, &it->number, sizeof value);
    return value;
}

static bool put_json(pb_buffer *out, const item *it, pb_span *rest, int depth);

static bool put_members(pb_buffer *out, const item *container, pb_span *rest, int depth) {
    bool is_map = container->kind == MAP;
    pb_put_byte(out, is_map ? '{' : '[');
    for (uint64_t i = 0; i < container->number; i++) {
        item key, value;
        if (i) pb_put_byte(out, ',');
        if (is_map) {
            if (!take_item(rest, &key) || key.kind != TEXT) return false;
            pb_put_json_string(out, key.text);
            pb_put_byte(out, ':');
        }
        if (!take_item(rest, &value) || !put_json(out, &value, rest, depth + 1)) return false;
    }
    pb_put_byte(out, is_map ? '}' : ']');
    return true;
}

static bool put_json(pb_buffer *out, const item *it, pb_span *rest, int depth) {
    switch (it->kind) {
    case WORD: pb_put_text(out, it->number == 0xC0 ? "null" : it->number == 0xC2 ? "false" : "true"); break;
    case UINT: pb_put_uint(out, it->number); break;
    case INT: pb_put_int(out, (int64_t)it->number); break;
    case TEXT: pb_put_json_string(out, it->text); break;
    case FLOAT:
        if (isfinite(as_double(it)))
            pb_put_double(out, as_double(it));
        else
            pb_put_text(out, isnan(as_double(it)) ? "\"NaN\"" : as_double(it) > 0 ? "\"Infinity\"" : "\"-Infinity\"");
        break;
    default: return depth < MAX_DEPTH && put_members(out, it, rest, depth);
    }
    return true;
}

bool pb_put_fields_json(pb_buffer *out, pb_span packed) {
    item map;
    return take_item(&packed, &map) && map.kind == MAP && put_json(out, &map, &packed, 0) && !packed.size;
}

/* Quotes text that could be taken for more than one pair, or for the end of them. */
static void put_word(pb_buffer *out, pb_span text) {
    bool bare = text.size > 0;
    for (size_t i = 0; bare && i < text.size; i++) bare = text.data[i] > ' ' && !strchr("\"=[]", text.data[i]);
    if (bare)
        pb_put_escaped(out, text, PB_ESCAPE_ONE_LINE);
    else
        pb_put_json_string(out, text);
}

bool pb_put_fields_pairs(pb_buffer *out, pb_span packed) {
    item map, key, value;
    if (!take_item(&packed, &map) || map.kind != MAP) return false;
    for (uint64_t i = 0; i < map.number; i++) {
        if (!take_item(&packed, &key) || key.kind != TEXT || !take_item(&packed, &value)) return false;
        if (i) pb_put_byte(out, ' ');
        put_word(out, key.text);
        pb_put_byte(out, '=');
        if (value.kind == TEXT) put_word(out, value.text);
        else if (value.kind == FLOAT) pb_put_double(out, as_double(&value));
        else if (!put_json(out, &value, &packed, 1)) return false;
    }
    return !packed.size;
}
