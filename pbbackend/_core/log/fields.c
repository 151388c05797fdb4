#include "log/fields.h"

#include <math.h>

#include "log/escape.h"
#include "log/message_format.h"
#include "log/number.h"

static void put_json_double(pb_buffer *out, double value) {
    if (isfinite(value)) pb_put_double(out, value);
    else pb_put_text(out, isnan(value) ? "\"NaN\"" : value > 0 ? "\"Infinity\"" : "\"-Infinity\"");
}

static bool put_members(pb_buffer *out, const pb_item *container, pb_span *rest, int depth) {
    bool is_map = container->kind == PB_ITEM_MAP;
    pb_put_byte(out, is_map ? '{' : '[');
    for (uint64_t i = 0; i < container->number; i++) {
        pb_item key, value;
        if (i) pb_put_byte(out, ',');
        if (is_map) {
            if (!pb_take_item(rest, &key) || key.kind != PB_ITEM_TEXT) return false;
            pb_put_json_string(out, key.text);
            pb_put_byte(out, ':');
        }
        if (!pb_take_item(rest, &value) || !pb_put_json(out, &value, rest, depth + 1)) return false;
    }
    pb_put_byte(out, is_map ? '}' : ']');
    return true;
}

bool pb_put_json(pb_buffer *out, const pb_item *it, pb_span *rest, int depth) {
    switch (it->kind) {
    case PB_ITEM_CONSTANT:
        pb_put_text(out, it->number == PB_MSGPACK_NULL ? "null" : it->number == PB_MSGPACK_FALSE ? "false" : "true");
        break;
    case PB_ITEM_UINT: pb_put_uint(out, it->number); break;
    case PB_ITEM_INT: pb_put_int(out, (int64_t)it->number); break;
    case PB_ITEM_TEXT: pb_put_json_string(out, it->text); break;
    case PB_ITEM_FLOAT: put_json_double(out, pb_item_double(it)); break;
    default: return depth < PB_MAX_DEPTH && put_members(out, it, rest, depth);
    }
    return true;
}

bool pb_put_fields_json(pb_buffer *out, pb_span packed) {
    pb_item map;
    return pb_take_item(&packed, &map) && map.kind == PB_ITEM_MAP && pb_put_json(out, &map, &packed, 0) && !packed.size;
}

/* Copies a word of printable ASCII that needs no quotes. False, with nothing added, for any other. */
static inline bool put_plain_word(pb_buffer *out, pb_span text) {
    static const bool is_plain[256] = {['!'] = 1, ['#' ... '<'] = 1, ['>' ... 'Z'] = 1, ['\\'] = 1, ['^' ... '~'] = 1};
    uint8_t *at = text.size ? pb_room(out, text.size) : NULL;
    if (!at) return false;
    for (size_t i = 0; i < text.size; i++)
        if (!is_plain[at[i] = text.data[i]]) return false;
    out->size += text.size;
    return true;
}

void pb_put_word(pb_buffer *out, pb_span text) {
    if (put_plain_word(out, text)) return;
    bool bare = text.size > 0;
    for (size_t i = 0; bare && i < text.size; i++) bare = text.data[i] > ' ' && !strchr("\"=[]", text.data[i]);
    if (bare)
        pb_put_escaped(out, text, PB_ESCAPE_ONE_LINE);
    else
        pb_put_json_string(out, text);
}

bool pb_put_fields_pairs(pb_buffer *out, pb_span packed) {
    pb_item map, key, value;
    if (!pb_take_item(&packed, &map) || map.kind != PB_ITEM_MAP) return false;
    for (uint64_t i = 0; i < map.number; i++) {
        if (!pb_take_item(&packed, &key) || key.kind != PB_ITEM_TEXT || !pb_take_item(&packed, &value)) return false;
        if (i) pb_put_byte(out, ' ');
        if (!put_plain_word(out, key.text)) pb_put_word(out, key.text);
        pb_put_byte(out, '=');
        if (value.kind == PB_ITEM_TEXT) pb_put_word(out, value.text);
        else if (value.kind == PB_ITEM_FLOAT) pb_put_double(out, pb_item_double(&value));
        else if (value.kind == PB_ITEM_INT) pb_put_int(out, (int64_t)value.number);
        else if (!pb_put_json(out, &value, &packed, 1)) return false;
    }
    return !packed.size;
}

bool pb_find_field(pb_span packed, pb_span name, pb_span *value) {
    pb_item map;
    if (!pb_take_item(&packed, &map) || map.kind != PB_ITEM_MAP) return false;
    for (pb_span key; map.number-- && pb_take_text(&packed, &key) && pb_take_packed(&packed, value);)
        if (pb_span_equals(key, name)) return true;
    return false;
}

/* Appends the members of `packed` with the values that `other` has for them, or else only those that it lacks. */
static bool copy_members(pb_buffer *out, pb_span packed, pb_span other, bool takes_its_values, uint32_t *count) {
    pb_item map;
    if (!pb_take_item(&packed, &map) || map.kind != PB_ITEM_MAP) return false;
    for (pb_span key, value, others; map.number--;) {
        if (!pb_take_text(&packed, &key) || !pb_take_packed(&packed, &value)) return false;
        bool is_in_both = pb_find_field(other, key, &others);
        if (is_in_both && !takes_its_values) continue;
        pb_pack_span(out, PB_MSGPACK_TEXT, key);
        pb_put_span(out, is_in_both ? others : value);
        ++*count;
    }
    return !packed.size;
}

bool pb_merge_fields(pb_buffer *out, pb_span first, pb_span second) {
    uint32_t count = 0;
    size_t start = out->size;
    pb_put(out, "\xDF\0\0\0", 1 + sizeof count);
    if (!copy_members(out, first, second, true, &count) || !copy_members(out, second, first, false, &count))
        return false;
    if (!out->failed) memcpy(out->data + start + 1, &(uint32_t){__builtin_bswap32(count)}, sizeof count);
    return true;
}
