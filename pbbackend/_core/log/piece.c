#include "log/piece.h"

#include "ipc/clock.h"
#include "log/attributes.h"
#include "log/calendar.h"
#include "log/fields.h"
#include "log/number.h"
#include "log/origin.h"
#include "log/point.h"
#include "log/traceback.h"

#define NAME(name, scope) #name,
#define SCOPE(name, scope) PB_SCOPE_##scope,
static const char *const value_names[] = {PB_VALUES(NAME)};
static const pb_scope scopes[] = {PB_VALUES(SCOPE)};

static const char *const encoding_names[] = {
    [PB_ESCAPE_LINES] = "lines",       [PB_ESCAPE_ONE_LINE] = "one_line",
    [PB_ESCAPE_JSON] = "json",         [PB_ESCAPE_STRICT_JSON] = "strict_json",
    [PB_ESCAPE_CONTROLS] = "controls", [PB_ESCAPE_SURROGATES] = "surrogates",
    [PB_ENCODING_RAW] = "raw",         [PB_ENCODING_MSGPACK] = "msgpack",
};

static bool take_int(pb_span *from, int64_t *number) {
    pb_item item;
    if (!pb_take_item(from, &item) || (item.kind != PB_ITEM_INT && item.kind != PB_ITEM_UINT)) return false;
    *number = (int64_t)item.number;
    return true;
}

static bool take_name(pb_span *from, const char *const *names, unsigned count, unsigned *index) {
    pb_span text;
    if (!pb_take_text(from, &text)) return false;
    for (*index = 0; *index < count; ++*index)
        if (pb_span_equals(text, pb_span_of(names[*index]))) return true;
    return false;
}

bool pb_piece_parse(pb_piece *piece, pb_span *description) {
    pb_item array;
    unsigned value;
    int64_t needs;
    *piece = (pb_piece){0};
    if (!pb_take_item(description, &array) || array.kind != PB_ITEM_ARRAY || array.number != 9 ||
        !take_name(description, value_names, PB_VALUE_COUNT, &value) ||
        !take_name(description, encoding_names, PB_ENCODING_COUNT, &piece->encoding) ||
        !pb_take_text(description, &piece->text) || !take_int(description, &needs) || needs & ~PB_HAS_ALL ||
        !take_int(description, &piece->min_level) || !take_int(description, &piece->max_level) ||
        !pb_take_text(description, &piece->before) || !pb_take_text(description, &piece->after) ||
        !pb_conversion_parse(&piece->conversion, description))
        return false;
    piece->value = (pb_value)value;
    piece->scope = scopes[value];
    piece->needs = (unsigned)needs;
    piece->is_bare = !piece->before.size && !piece->after.size && !piece->conversion.kind;
    if (value == PB_VALUE_fraction) return piece->is_bare && piece->text.size >= 1 && piece->text.size <= 6;
    pb_buffer trial = {0};
    bool is_valid = value != PB_VALUE_time || pb_put_time(&trial, piece->text, 0);
    pb_buffer_free(&trial);
    return is_valid;
}

static void put_item(const pb_piece *piece, const pb_item *item, pb_span members, pb_buffer *out) {
    static const pb_conversion as_str = {.kind = 's', .precision = -1};
    size_t start = out->size;
    pb_convert(piece->conversion.kind ? &piece->conversion : &as_str, item, members, out);
    if (piece->encoding < PB_ENCODING_RAW) pb_escape_from(out, start, (pb_escape)piece->encoding);
}

static void put_text(const pb_piece *piece, pb_span text, pb_buffer *out) {
    if (piece->conversion.kind) put_item(piece, &(pb_item){PB_ITEM_TEXT, 0, text}, text, out);
    else if (piece->encoding == PB_ENCODING_RAW) pb_put_span(out, text);
    else if (piece->encoding == PB_ENCODING_MSGPACK) pb_pack_span(out, PB_MSGPACK_TEXT, text);
    else pb_put_escaped(out, text, (pb_escape)piece->encoding);
}

static void put_scalar(const pb_piece *piece, pb_item_kind kind, uint64_t bits, pb_buffer *out) {
    put_item(piece, &(pb_item){.kind = kind, .number = bits}, piece->text, out);
}

static void put_number(const pb_piece *piece, int64_t number, pb_buffer *out) {
    if (piece->conversion.kind) put_scalar(piece, PB_ITEM_INT, (uint64_t)number, out);
    else (piece->encoding == PB_ENCODING_MSGPACK ? pb_pack_int : pb_put_int)(out, number);
}

static void put_float(const pb_piece *piece, double number, pb_buffer *out) {
    uint64_t bits;
    memcpy(&bits, &number, sizeof bits);
    put_scalar(piece, PB_ITEM_FLOAT, bits, out);
}

/* Writes the text that was made in `made`, and frees that. */
static void put_made(const pb_piece *piece, pb_buffer *made, pb_buffer *out) {
    put_text(piece, pb_contents(made), out);
    out->failed |= made->failed;
    pb_buffer_free(made);
}

static void put_strftime(const pb_piece *piece, uint64_t unix_s, bool is_utc, pb_buffer *out) {
    pb_buffer text = {0};
    pb_put_strftime(&text, piece->text, unix_s, (pb_zone){is_utc, piece->zone_periods});
    put_made(piece, &text, out);
}

static void put_lower_case(const pb_piece *piece, pb_span text, pb_buffer *out) {
    pb_buffer lower = {0};
    for (uint8_t byte; pb_take_value(&text, &byte, 1);)
        pb_put_byte(&lower, byte >= 'A' && byte <= 'Z' ? byte | 0x20 : byte);
    put_made(piece, &lower, out);
}

/* As os.path.splitext, for which dots at the start begin no extension. */
static pb_span without_extension(pb_span name) {
    const uint8_t *dot = memrchr(name.data, '.', name.size);
    for (const uint8_t *at = name.data; dot && at < dot; at++)
        if (*at != '.') return (pb_span){name.data, (size_t)(dot - name.data)};
    return name;
}

static pb_span without_module(pb_span name) {
    const uint8_t *dot = memrchr(name.data, '.', name.size);
    return dot ? (pb_span){dot + 1, (size_t)(name.data + name.size - dot - 1)} : name;
}

/* Writes `fallback` in place of fields that cannot be read. */
static void put_fields(bool (*put)(pb_buffer *, pb_span), pb_span fields, const char *fallback, pb_buffer *out) {
    size_t start = out->size;
    if (put(out, fields)) return;
    out->size = start;
    pb_put_text(out, fallback);
}

static void put_by_rules(bool (*put)(pb_buffer *, pb_span, pb_span), pb_span fields, pb_span rules, pb_buffer *out) {
    size_t start = out->size;
    if (!put(out, fields, rules)) out->size = start;
}

/* Pairs are safe in a line of text as they are, and need encoding only inside something else. */
static void put_pairs(const pb_piece *piece, pb_span fields, pb_buffer *out) {
    pb_buffer pairs = {0};
    bool is_raw = piece->encoding == PB_ENCODING_RAW;
    put_fields(pb_put_fields_pairs, fields, "unreadable=true", is_raw ? out : &pairs);
    if (!is_raw) put_made(piece, &pairs, out);
}

static bool put_field(const pb_piece *piece, pb_span fields, pb_buffer *out) {
    pb_span packed;
    pb_item item;
    if (!pb_find_field(fields, piece->text, &packed) || !pb_take_item(&packed, &item)) return false;
    put_item(piece, &item, packed, out);
    return true;
}

/* A dash, padded as the value would be. */
static void put_missing(const pb_piece *piece, pb_buffer *out) {
    pb_piece as_text = *piece;
    if (piece->conversion.kind) as_text.conversion.kind = 's', as_text.conversion.precision = -1;
    put_text(&as_text, pb_span_of("-"), out);
}

static void put_id(const uint8_t *bytes, size_t size, pb_buffer *out) {
    static const uint8_t digits[] = "0123456789abcdef";
    uint8_t *at = pb_room(out, 2 * size);
    for (size_t i = 0; at && i < size; i++) at[2 * i] = digits[bytes[i] >> 4], at[2 * i + 1] = digits[bytes[i] & 15];
    out->size += at ? 2 * size : 0;
}

/* A record with no origin is from no thread, at the start of a process that is named as its worker is. */
static void put_from_origin(const pb_piece *piece, const pb_record *record, pb_buffer *out) {
    pb_origin origin = pb_origin_read(record->origin);
    bool has_origin = record->origin.size;
    int64_t time_ns = (int64_t)pb_shown_time_ns(record);
    int64_t started_ns = origin.head.started_ns > 0 ? origin.head.started_ns : time_ns;
    switch (piece->value) {
    case PB_VALUE_relative_created: put_float(piece, (double)(time_ns - started_ns) / 1e6, out); break;
    case PB_VALUE_relative_created_by_floats:
        put_float(piece, (pb_created_s(time_ns) - pb_created_s(started_ns)) * 1000, out);
        break;
    case PB_VALUE_thread:
        if (piece->conversion.kind) put_scalar(piece, PB_ITEM_UINT, origin.head.thread_id, out);
        else pb_put_uint(out, origin.head.thread_id);
        break;
    case PB_VALUE_thread_name: put_text(piece, has_origin ? origin.thread_name : record->site->worker, out); break;
    case PB_VALUE_process_name: put_text(piece, has_origin ? origin.process_name : record->site->worker, out); break;
    case PB_VALUE_task_name:
        if (origin.task_name.size) put_text(piece, origin.task_name, out);
        else put_scalar(piece, PB_ITEM_CONSTANT, PB_MSGPACK_NULL, out);
        break;
    case PB_VALUE_trace_id: put_id(origin.head.trace_id, sizeof origin.head.trace_id, out); break;
    case PB_VALUE_span_id: put_id(origin.head.span_id, sizeof origin.head.span_id, out); break;
    default: put_number(piece, (uint8_t)origin.head.trace_flags, out);
    }
}

static void put_from_exception(const pb_piece *piece, pb_span exception, pb_buffer *out) {
    pb_traceback parts = pb_traceback_parse(exception);
    switch (piece->value) {
    case PB_VALUE_traceback: put_text(piece, parts.traceback, out); break;
    case PB_VALUE_stack: put_text(piece, parts.stack, out); break;
    case PB_VALUE_exception_type: put_text(piece, parts.type, out); break;
    case PB_VALUE_exception_class: put_text(piece, without_module(parts.type), out); break;
    default: put_text(piece, parts.message, out);
    }
}

static void put_value(const pb_piece *piece, const pb_record *record, pb_buffer *out) {
    const pb_site *site = record->site;
    uint64_t time_ns = pb_shown_time_ns(record);
    pb_point_file file;
    switch (piece->value) {
    case PB_VALUE_literal: put_text(piece, piece->text, out); break;
    case PB_VALUE_time: pb_put_time(out, piece->text, time_ns / PB_SECOND); break;
    case PB_VALUE_utc_strftime: put_strftime(piece, time_ns / PB_SECOND, true, out); break;
    case PB_VALUE_local_strftime: put_strftime(piece, time_ns / PB_SECOND, false, out); break;
    case PB_VALUE_utc_offset: pb_put_utc_offset(out, time_ns / PB_SECOND, (pb_zone){false, piece->zone_periods}); break;
    case PB_VALUE_fraction: pb_put_span(out, piece->text); break; /* Room for the digits, which line_format.c writes. */
    case PB_VALUE_level_literal:
        if (site->head.level >= piece->min_level && site->head.level <= piece->max_level)
            put_text(piece, piece->text, out);
        break;
    case PB_VALUE_level: put_number(piece, site->head.level, out); break;
    case PB_VALUE_level_name: put_text(piece, site->level_name, out); break;
    case PB_VALUE_lower_level_name: put_lower_case(piece, site->level_name, out); break;
    case PB_VALUE_pid: put_number(piece, site->head.pid, out); break;
    case PB_VALUE_worker: put_text(piece, site->worker, out); break;
    case PB_VALUE_logger: put_text(piece, site->logger, out); break;
    case PB_VALUE_file: put_text(piece, site->file, out); break;
    case PB_VALUE_file_name: put_text(piece, pb_base_name(site->file), out); break;
    case PB_VALUE_module: put_text(piece, without_extension(pb_base_name(site->file)), out); break;
    case PB_VALUE_line: put_number(piece, site->head.line, out); break;
    case PB_VALUE_function: put_text(piece, site->function, out); break;
    case PB_VALUE_field:
        if (!put_field(piece, record->fields, out)) put_missing(piece, out);
        break;
    case PB_VALUE_field_or_worker:
        if (!put_field(piece, record->fields, out)) put_text(piece, site->worker, out);
        break;
    case PB_VALUE_fields_pairs: put_pairs(piece, record->fields, out); break;
    case PB_VALUE_fields_json: put_fields(pb_put_fields_json, record->fields, "{\"unreadable\":true}", out); break;
    case PB_VALUE_fields_members: put_by_rules(pb_put_json_members, record->fields, piece->text, out); break;
    case PB_VALUE_fields_otlp: put_by_rules(pb_put_otlp_attributes, record->fields, piece->text, out); break;
    case PB_VALUE_fields_packed: pb_pack_span(out, PB_MSGPACK_BYTES, record->fields); break;
    case PB_VALUE_time_ns: put_number(piece, record->head.time_ns, out); break;
    case PB_VALUE_created: put_float(piece, pb_created_s((int64_t)time_ns), out); break;
    case PB_VALUE_msecs: put_float(piece, (double)(time_ns % PB_SECOND / 1000000), out); break;
    case PB_VALUE_kind: put_number(piece, record->head.kind, out); break;
    case PB_VALUE_flags: put_number(piece, record->head.flags & PB_HISTORY_FLAGS, out); break;
    case PB_VALUE_message: put_text(piece, record->message, out); break;
    case PB_VALUE_exception: put_text(piece, record->exception, out); break;
    case PB_VALUE_point_file:
        if (pb_point_file_of(record, &file)) pb_put_text(out, file.name);
        break;
    case PB_VALUE_relative_created ... PB_VALUE_trace_flags: put_from_origin(piece, record, out); break;
    case PB_VALUE_traceback ... PB_VALUE_exception_message: put_from_exception(piece, record->exception, out); break;
    default: break;
    }
}

void pb_piece_put(const pb_piece *piece, const pb_record *record, pb_buffer *out) {
    if (!piece->before.size && !piece->after.size) {
        put_value(piece, record, out);
        return;
    }
    size_t start = out->size;
    pb_put_buffered(out, piece->before.data, piece->before.size);
    size_t value_at = out->size;
    put_value(piece, record, out);
    if (out->size == value_at) out->size = start;
    else pb_put_buffered(out, piece->after.data, piece->after.size);
}
