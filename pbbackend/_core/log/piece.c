#include "log/piece.h"

#include "ipc/clock.h"
#include "log/calendar.h"
#include "log/fields.h"
#include "log/msgpack.h"
#include "log/number.h"
#include "log/point.h"

#define NAME(name, scope) #name,
#define SCOPE(name, scope) PB_SCOPE_##scope,
static const char *const value_names[] = {PB_VALUES(NAME)};
static const pb_scope scopes[] = {PB_VALUES(SCOPE)};

static const char *const encoding_names[] = {
    [PB_ESCAPE_LINES] = "lines", [PB_ESCAPE_ONE_LINE] = "one_line", [PB_ESCAPE_JSON] = "json",
    [PB_ENCODING_RAW] = "raw",   [PB_ENCODING_MSGPACK] = "msgpack",
};

static bool take_text(pb_span *from, pb_span *text) {
    pb_item item;
    if (!pb_take_item(from, &item) || item.kind != PB_ITEM_TEXT) return false;
    *text = item.text;
    return true;
}

static bool take_int(pb_span *from, int64_t *number) {
    pb_item item;
    if (!pb_take_item(from, &item) || (item.kind != PB_ITEM_INT && item.kind != PB_ITEM_UINT)) return false;
    *number = (int64_t)item.number;
    return true;
}

static bool take_name(pb_span *from, const char *const *names, unsigned count, unsigned *index) {
    pb_span text;
    if (!take_text(from, &text)) return false;
    for (*index = 0; *index < count; ++*index)
        if (strlen(names[*index]) == text.size && memcmp(names[*index], text.data, text.size) == 0) return true;
    return false;
}

bool pb_piece_parse(pb_piece *piece, pb_span *description) {
    pb_item array;
    unsigned value;
    int64_t needs;
    if (!pb_take_item(description, &array) || array.kind != PB_ITEM_ARRAY || array.number != 6 ||
        !take_name(description, value_names, PB_VALUE_COUNT, &value) ||
        !take_name(description, encoding_names, PB_ENCODING_COUNT, &piece->encoding) ||
        !take_text(description, &piece->text) || !take_int(description, &needs) || needs & ~PB_HAS_ALL ||
        !take_int(description, &piece->min_level) || !take_int(description, &piece->max_level))
        return false;
    piece->value = (pb_value)value;
    piece->scope = scopes[value];
    piece->needs = (unsigned)needs;
    pb_buffer trial = {0};
    bool is_valid = value != PB_VALUE_time || pb_put_time(&trial, piece->text, 0);
    pb_buffer_free(&trial);
    return is_valid;
}

static void put_text(const pb_piece *piece, pb_span text, pb_buffer *out) {
    if (piece->encoding == PB_ENCODING_RAW) pb_put_span(out, text);
    else if (piece->encoding == PB_ENCODING_MSGPACK) pb_pack_span(out, PB_MSGPACK_TEXT, text);
    else pb_put_escaped(out, text, (pb_escape)piece->encoding);
}

static void put_number(const pb_piece *piece, int64_t number, pb_buffer *out) {
    (piece->encoding == PB_ENCODING_MSGPACK ? pb_pack_int : pb_put_int)(out, number);
}

/* Writes `fallback` in place of fields that cannot be read. */
static void put_fields(bool (*put)(pb_buffer *, pb_span), pb_span fields, const char *fallback, pb_buffer *out) {
    size_t start = out->size;
    if (put(out, fields)) return;
    out->size = start;
    pb_put_text(out, fallback);
}

/* The members of the JSON object, each after a comma. */
static bool put_members(pb_buffer *out, pb_span fields) {
    size_t brace = out->size;
    if (!pb_put_fields_json(out, fields) || out->failed || out->size == brace + 2) return false;
    out->data[brace] = ',';
    out->size--;
    return true;
}

/* Pairs are safe in a line of text as they are, and need encoding only inside something else. */
static void put_pairs(const pb_piece *piece, pb_span fields, pb_buffer *out) {
    pb_buffer pairs = {0};
    bool is_raw = piece->encoding == PB_ENCODING_RAW;
    put_fields(pb_put_fields_pairs, fields, "unreadable=true", is_raw ? out : &pairs);
    if (is_raw) return;
    put_text(piece, pb_contents(&pairs), out);
    out->failed |= pairs.failed;
    pb_buffer_free(&pairs);
}

void pb_piece_put(const pb_piece *piece, const pb_record *record, pb_buffer *out) {
    const pb_site *site = record->site;
    pb_point_file file;
    switch (piece->value) {
    case PB_VALUE_literal: put_text(piece, piece->text, out); break;
    case PB_VALUE_time: pb_put_time(out, piece->text, pb_shown_time_ns(record) / PB_SECOND); break;
    case PB_VALUE_microseconds:
        pb_put_last_digits(out, pb_digits_of((uint32_t)(pb_shown_time_ns(record) % PB_SECOND / 1000)), 6);
        break;
    case PB_VALUE_level_literal:
        if (site->head.level >= piece->min_level && site->head.level <= piece->max_level)
            put_text(piece, piece->text, out);
        break;
    case PB_VALUE_level: put_number(piece, site->head.level, out); break;
    case PB_VALUE_level_name: put_text(piece, site->level_name, out); break;
    case PB_VALUE_pid: put_number(piece, site->head.pid, out); break;
    case PB_VALUE_worker: put_text(piece, site->worker, out); break;
    case PB_VALUE_logger: put_text(piece, site->logger, out); break;
    case PB_VALUE_file: put_text(piece, site->file, out); break;
    case PB_VALUE_file_name: put_text(piece, pb_base_name(site->file), out); break;
    case PB_VALUE_line: put_number(piece, site->head.line, out); break;
    case PB_VALUE_function: put_text(piece, site->function, out); break;
    case PB_VALUE_fields_pairs: put_pairs(piece, record->fields, out); break;
    case PB_VALUE_fields_json: put_fields(pb_put_fields_json, record->fields, "{\"unreadable\":true}", out); break;
    case PB_VALUE_fields_members: put_fields(put_members, record->fields, "", out); break;
    case PB_VALUE_fields_packed: pb_pack_span(out, PB_MSGPACK_BYTES, record->fields); break;
    case PB_VALUE_time_ns: put_number(piece, record->head.time_ns, out); break;
    case PB_VALUE_kind: put_number(piece, record->head.kind, out); break;
    case PB_VALUE_flags: put_number(piece, record->head.flags & PB_HISTORY_FLAGS, out); break;
    case PB_VALUE_message: put_text(piece, record->message, out); break;
    case PB_VALUE_exception: put_text(piece, record->exception, out); break;
    case PB_VALUE_point_file:
        if (pb_point_file_of(record, &file)) pb_put_text(out, file.name);
        break;
    case PB_VALUE_COUNT: break;
    }
}
