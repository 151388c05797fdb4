#include "log/attributes.h"

#include "log/escape.h"
#include "log/fields.h"

/* A key as it is written: `start` and then `end`. */
typedef struct {
    pb_span start, end;
} new_key;

/* False if the field is left out. */
static bool apply(pb_span rules, pb_span key, new_key *result) {
    uint8_t bits;
    pb_span name;
    while (pb_take_value(&rules, &bits, 1) && pb_take_sized(&rules, &name) && pb_take_sized(&rules, &result->start)) {
        if (bits & PB_RULE_PREFIX ? name.size > key.size : name.size != key.size) continue;
        if (name.size && (name.data[0] != key.data[0] || !pb_starts_with(key, name))) continue;
        result->end = (pb_span){key.data + name.size, key.size - name.size};
        return !(bits & PB_RULE_SKIP);
    }
    *result = (new_key){{key.data, 0}, key};
    return true;
}

static void put_key(pb_buffer *out, new_key key, pb_escape mode) {
    pb_put_byte(out, '"');
    if (key.start.size) pb_put_escaped(out, key.start, mode);
    pb_put_escaped(out, key.end, mode);
    pb_put_byte(out, '"');
}

static bool put_json_member(pb_buffer *out, new_key key, pb_span *rest, int depth) {
    pb_item value;
    put_key(out, key, PB_ESCAPE_JSON);
    pb_put_byte(out, ':');
    return pb_take_item(rest, &value) && pb_put_json(out, &value, rest, depth);
}

static bool put_any_value(pb_buffer *out, pb_span *rest, int depth);

static bool put_key_value(pb_buffer *out, new_key key, pb_span *rest, int depth) {
    pb_put_text(out, "{\"key\":");
    put_key(out, key, PB_ESCAPE_STRICT_JSON);
    pb_put_text(out, ",\"value\":");
    if (!put_any_value(out, rest, depth)) return false;
    pb_put_byte(out, '}');
    return true;
}

static bool put_values(pb_buffer *out, const pb_item *container, pb_span *rest, int depth) {
    bool is_map = container->kind == PB_ITEM_MAP;
    pb_put_text(out, is_map ? "\"kvlistValue\":{\"values\":[" : "\"arrayValue\":{\"values\":[");
    for (uint64_t i = 0; i < container->number; i++) {
        new_key key = {0};
        if (i) pb_put_byte(out, ',');
        if (is_map && !pb_take_text(rest, &key.end)) return false;
        if (!(is_map ? put_key_value(out, key, rest, depth) : put_any_value(out, rest, depth))) return false;
    }
    pb_put_text(out, "]}");
    return true;
}

static bool put_any_value(pb_buffer *out, pb_span *rest, int depth) {
    pb_item it;
    if (!pb_take_item(rest, &it)) return false;
    pb_put_byte(out, '{');
    if (it.kind == PB_ITEM_ARRAY || it.kind == PB_ITEM_MAP) {
        if (depth >= PB_MAX_DEPTH || !put_values(out, &it, rest, depth + 1)) return false;
    } else if (it.kind == PB_ITEM_TEXT) {
        pb_put_text(out, "\"stringValue\":");
        pb_put_quoted(out, it.text, PB_ESCAPE_STRICT_JSON);
    } else if (it.kind == PB_ITEM_INT || it.kind == PB_ITEM_UINT) {
        pb_put_text(out, it.kind == PB_ITEM_UINT && it.number > INT64_MAX ? "\"stringValue\":\"" : "\"intValue\":\"");
        pb_put_json(out, &it, rest, depth);
        pb_put_byte(out, '"');
    } else if (it.kind == PB_ITEM_FLOAT || it.number != PB_MSGPACK_NULL) {
        pb_put_text(out, it.kind == PB_ITEM_FLOAT ? "\"doubleValue\":" : "\"boolValue\":");
        pb_put_json(out, &it, rest, depth);
    }
    pb_put_byte(out, '}');
    return true;
}

static bool put_each(pb_buffer *out, pb_span packed, pb_span rules, bool (*put)(pb_buffer *, new_key, pb_span *, int)) {
    pb_item map;
    if (!pb_take_item(&packed, &map) || map.kind != PB_ITEM_MAP) return false;
    while (map.number--) {
        pb_span key;
        new_key renamed;
        if (!pb_take_text(&packed, &key)) return false;
        bool is_kept = apply(rules, key, &renamed);
        if (is_kept) pb_put_byte(out, ',');
        if (!(is_kept ? put(out, renamed, &packed, 1) : pb_take_packed(&packed, &key))) return false;
    }
    return !packed.size;
}

bool pb_put_json_members(pb_buffer *out, pb_span packed, pb_span rules) {
    return put_each(out, packed, rules, put_json_member);
}

bool pb_put_otlp_attributes(pb_buffer *out, pb_span packed, pb_span rules) {
    return put_each(out, packed, rules, put_key_value);
}
