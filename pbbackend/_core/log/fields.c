#include "log/fields.h"

#include <math.h>

#include "log/escape.h"
#include "log/message_format.h"
#include "log/msgpack.h"
#include "log/number.h"

#define MAX_DEPTH 32

static double as_double(const pb_item *it) {
    double value;
    memcpy(&value, &it->number, sizeof value);
    return value;
}

static bool put_json(pb_buffer *out, const pb_item *it, pb_span *rest, int depth);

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
        if (!pb_take_item(rest, &value) || !put_json(out, &value, rest, depth + 1)) return false;
    }
    pb_put_byte(out, is_map ? '}' : ']');
    return true;
}

static bool put_json(pb_buffer *out, const pb_item *it, pb_span *rest, int depth) {
    switch (it->kind) {
    case PB_ITEM_CONSTANT:
        pb_put_text(out, it->number == 0xC0 ? "null" : it->number == 0xC2 ? "false" : "true");
        break;
    case PB_ITEM_UINT: pb_put_uint(out, it->number); break;
    case PB_ITEM_INT: pb_put_int(out, (int64_t)it->number); break;
    case PB_ITEM_TEXT: pb_put_json_string(out, it->text); break;
    case PB_ITEM_FLOAT:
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
    pb_item map;
    return pb_take_item(&packed, &map) && map.kind == PB_ITEM_MAP && put_json(out, &map, &packed, 0) && !packed.size;
}

/* Quotes text that could be taken for more than one pair, or for the end of them. */
static void put_quoted_if_needed(pb_buffer *out, pb_span text) {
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
        put_quoted_if_needed(out, key.text);
        pb_put_byte(out, '=');
        if (value.kind == PB_ITEM_TEXT) put_quoted_if_needed(out, value.text);
        else if (value.kind == PB_ITEM_FLOAT) pb_put_double(out, as_double(&value));
        else if (!put_json(out, &value, &packed, 1)) return false;
    }
    return !packed.size;
}
