#include "log/style.h"

#include "ipc/clock.h"
#include "log/escape.h"
#include "log/fields.h"
#include "log/number.h"
#include "log/point.h"

static int days_in_year(int year) { return 365 + (year % 4 == 0 && (year % 100 != 0 || year % 400 == 0)); }

/* Not gmtime_r: that takes a lock, which a fork on another thread would leave held in the child. */
static void set_second(pb_styler *styler, uint64_t second) {
    int day = (int)(second / 86400), of_day = (int)(second % 86400), year = 1970, month = 0;
    for (; day >= days_in_year(year); year++) day -= days_in_year(year);
    const int lengths[] = {31, days_in_year(year) - 337, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31};
    for (; day >= lengths[month]; month++) day -= lengths[month];
    const int pairs[] = {year / 100, year % 100, month + 1, day + 1, of_day / 3600, of_day / 60 % 60, of_day % 60};
    memcpy(styler->date_time, "0000-00-00T00:00:00", sizeof styler->date_time);
    for (int i = 0; i < 7; i++) {
        uint8_t *at = styler->date_time + (i ? 3 * i - 1 : 0);
        at[0] = (uint8_t)('0' + pairs[i] / 10), at[1] = (uint8_t)('0' + pairs[i] % 10);
    }
    styler->second_ns = second * PB_SECOND;
    styler->has_second = true;
}

/* Brings `date_time` up to date and returns the microseconds. */
static inline uint32_t set_time(pb_styler *styler, int64_t time_ns) {
    uint64_t ns = time_ns < 0 ? 0 : (uint64_t)time_ns;
    if (ns - styler->second_ns >= PB_SECOND || !styler->has_second) set_second(styler, ns / PB_SECOND);
    return (uint32_t)(ns - styler->second_ns) / 1000;
}

static inline void put_fraction(pb_buffer *out, uint32_t microseconds, uint8_t then) {
    uint64_t text = '.' | (pb_digits_of(microseconds) | PB_ZEROS) >> 16 << 8 | (uint64_t)then << 56;
    pb_put(out, &text, sizeof text);
}

static inline void put_time(pb_styler *styler, int64_t time_ns, pb_buffer *out) {
    uint32_t microseconds = set_time(styler, time_ns);
    pb_put(out, styler->date_time, sizeof styler->date_time);
    put_fraction(out, microseconds, 'Z');
}

static void put_place(pb_buffer *out, const pb_site *site) {
    pb_put_escaped(out, pb_base_name(site->file), PB_ESCAPE_ONE_LINE);
    pb_put_byte(out, ':');
    pb_put_int(out, site->head.line);
}

static void put_text_site(pb_buffer *out, const pb_site *site, bool color) {
    int level = site->head.level;
    if (color)
        pb_put_text(out, level >= PB_LEVEL_ERROR     ? "\x1b[0;1;31m"
                         : level >= PB_LEVEL_WARNING ? "\x1b[0;33m"
                         : level >= PB_LEVEL_INFO    ? "\x1b[0;32m"
                                                     : "\x1b[0;34m");
    pb_put_byte(out, ' ');
    pb_put_escaped(out, site->level_name, PB_ESCAPE_ONE_LINE);
    pb_put_text(out, color ? "\x1b[0;36m " : " ");
    pb_put_escaped(out, site->worker, PB_ESCAPE_ONE_LINE);
    pb_put_text(out, color ? "\x1b[0;2m " : " ");
    put_place(out, site);
    pb_put_text(out, color ? "\x1b[0m " : " ");
}

static void put_json_site(pb_buffer *out, const pb_site *site) {
    pb_put_text(out, "\",\"level\":");
    pb_put_json_string(out, site->level_name);
    pb_put_text(out, ",\"logger\":");
    pb_put_json_string(out, site->logger);
    pb_put_text(out, ",\"file\":");
    pb_put_json_string(out, site->file);
    pb_put_text(out, ",\"line\":");
    pb_put_int(out, site->head.line);
    pb_put_text(out, ",\"function\":");
    pb_put_json_string(out, site->function);
    pb_put_text(out, ",\"pid\":");
    pb_put_uint(out, site->head.pid);
    pb_put_text(out, ",\"worker\":");
    pb_put_json_string(out, site->worker);
    pb_put_text(out, ",\"message\":\"");
}

static void put_triton_site(pb_buffer *out, const pb_site *site) {
    pb_put_uint(out, site->head.pid);
    pb_put_byte(out, ' ');
    put_place(out, site);
    pb_put_text(out, "] \"");
}

static void pack_int(pb_buffer *out, int64_t value) {
    uint64_t swapped = __builtin_bswap64((uint64_t)value);
    pb_put_byte(out, 0xD3);
    pb_put(out, &swapped, sizeof swapped);
}

enum { PACKED_BYTES = 0xC6, PACKED_TEXT = 0xDB };

static void pack_span(pb_buffer *out, uint8_t tag, pb_span bytes) {
    uint32_t swapped = __builtin_bswap32((uint32_t)bytes.size);
    pb_put_byte(out, tag);
    pb_put(out, &swapped, sizeof swapped);
    pb_put_span(out, bytes);
}

static void pack_site(pb_buffer *out, const pb_site *site) {
    pack_span(out, PACKED_TEXT, site->file);
    pack_int(out, site->head.line);
    pack_int(out, site->head.level);
    pack_int(out, site->head.pid);
    pack_span(out, PACKED_TEXT, site->worker);
    pack_span(out, PACKED_TEXT, site->logger);
    pack_span(out, PACKED_TEXT, site->function);
}

/* Appends a cached piece, or passes its failure on and lets the next record try again. */
static inline void put_cached(pb_buffer *out, pb_buffer *cached) {
    if (cached->failed) {
        out->failed = true;
        pb_buffer_clear(cached);
    }
    pb_put_buffered(out, cached->data, cached->size);
}

__attribute__((noinline)) static void render_site(pb_buffer *out, const pb_site *site, pb_style style) {
    if (style == PB_STYLE_JSON) put_json_site(out, site);
    else if (style == PB_STYLE_MSGPACK) pack_site(out, site);
    else if (style == PB_STYLE_TEXT || style == PB_STYLE_COLOR) put_text_site(out, site, style == PB_STYLE_COLOR);
    else put_triton_site(out, site);
}

static inline void put_site(pb_buffer *out, pb_site *site, pb_style style) {
    if (!site->rendered[style].size) render_site(&site->rendered[style], site, style);
    put_cached(out, &site->rendered[style]);
}

static inline void put_message(pb_buffer *out, const pb_record *record, pb_escape mode) {
    if (record->is_plain)
        pb_put_buffered(out, record->message.data, record->message.size);
    else
        pb_put_escaped(out, record->message, mode);
}

/* Bound fields repeat from record to record, so the last ones are kept rendered. */
static pb_buffer *render_fields(pb_styler *styler, pb_span packed) {
    pb_buffer *rendered = &styler->rendered_fields;
    if (rendered->size && pb_holds(&styler->packed_fields, packed)) return rendered;
    pb_buffer_clear(&styler->packed_fields);
    pb_buffer_clear(rendered);
    pb_put_span(&styler->packed_fields, packed);
    bool json = styler->style == PB_STYLE_JSON;
    pb_put_text(rendered, json ? ",\"fields\":" : "[");
    size_t start = rendered->size;
    if (!(json ? pb_put_fields_json : pb_put_fields_pairs)(rendered, packed)) {
        rendered->size = start;
        pb_put_text(rendered, json ? "{\"unreadable\":true}" : "unreadable=true");
    }
    if (!json) pb_put_text(rendered, "] ");
    return rendered;
}

static void put_text(pb_styler *styler, const pb_record *record, pb_buffer *out) {
    if (styler->style == PB_STYLE_COLOR) pb_put_text(out, "\x1b[2m");
    put_time(styler, record->head.time_ns, out);
    put_site(out, record->site, styler->style);
    if (record->fields.size) put_cached(out, render_fields(styler, record->fields));
    put_message(out, record, PB_ESCAPE_LINES);
    if (record->exception.size) {
        pb_put_text(out, "\n    ");
        pb_put_escaped(out, record->exception, PB_ESCAPE_LINES);
    }
    pb_put_byte(out, '\n');
}

static void put_json(pb_styler *styler, const pb_record *record, pb_buffer *out) {
    pb_put_text(out, "{\"time\":\"");
    put_time(styler, record->head.time_ns, out);
    put_site(out, record->site, PB_STYLE_JSON);
    put_message(out, record, PB_ESCAPE_JSON);
    pb_put_byte(out, '"');
    if (record->fields.size) put_cached(out, render_fields(styler, record->fields));
    if (record->exception.size) {
        pb_put_text(out, ",\"exception\":");
        pb_put_json_string(out, record->exception);
    }
    pb_put_text(out, "}\n");
}

static void put_triton(pb_styler *styler, const pb_record *record, pb_buffer *out) {
    int level = record->site->head.level;
    uint8_t letter = level >= PB_LEVEL_ERROR ? 'E' : level >= PB_LEVEL_WARNING ? 'W' : 'I';
    uint32_t microseconds = set_time(styler, record->head.time_ns);
    const uint8_t *stamp = styler->date_time;
    if (styler->style == PB_STYLE_TRITON) {
        pb_put(out, (uint8_t[]){letter, stamp[5], stamp[6], stamp[8], stamp[9], ' '}, 6);
        pb_put(out, stamp + 11, 8);
        put_fraction(out, microseconds, ' ');
    } else {
        pb_put(out, stamp, sizeof styler->date_time);
        pb_put(out, (uint8_t[]){'Z', ' ', letter, ' '}, 4);
    }
    put_site(out, record->site, styler->style);
    if (record->fields.size) {
        pb_buffer *rendered = render_fields(styler, record->fields);
        pb_put_escaped(out, pb_contents(rendered), PB_ESCAPE_JSON);
        out->failed |= rendered->failed;
        if (rendered->failed) pb_buffer_clear(rendered);
    }
    put_message(out, record, PB_ESCAPE_JSON);
    if (record->exception.size) pb_put_text(out, "\\n");
    pb_put_escaped(out, record->exception, PB_ESCAPE_JSON);
    pb_put_text(out, "\"\n");
}

/* The fields are the line's own keys. A point whose fields cannot be read keeps only its time and worker. */
static void put_point(pb_styler *styler, const pb_record *record, pb_buffer *out) {
    pb_put_text(out, "{\"format\":" PB_METRICS_FORMAT ",\"time\":\"");
    put_time(styler, record->head.time_ns, out);
    pb_put_text(out, "\",\"worker\":");
    pb_put_json_string(out, record->site->worker);
    size_t brace = out->size;
    if (pb_put_fields_json(out, record->fields) && !out->failed && out->size > brace + 2) {
        out->data[brace] = ',';
        out->size--;
    } else {
        out->size = brace;
    }
    pb_point_file file;
    if (pb_point_file_of(record, &file)) {
        pb_put_text(out, ",\"file\":\"");
        pb_put_escaped(out, pb_base_name(pb_contents(&styler->folder)), PB_ESCAPE_JSON);
        pb_put_byte(out, '/');
        pb_put_text(out, file.name);
        pb_put_byte(out, '"');
    }
    pb_put_text(out, "}\n");
}

/* An array of twelve, in the order that log/_wire.py unpacks. */
static void pack(const pb_record *record, pb_buffer *out) {
    pb_put_byte(out, 0x90 | 12);
    put_site(out, record->site, PB_STYLE_MSGPACK);
    pack_int(out, record->head.time_ns);
    pack_int(out, record->head.flags);
    pack_span(out, record->head.flags & PB_RECORD_POINT ? PACKED_BYTES : PACKED_TEXT, record->message);
    pack_span(out, PACKED_BYTES, record->fields);
    pack_span(out, PACKED_TEXT, record->exception);
}

void pb_style_put(pb_styler *styler, const pb_record *record, pb_buffer *out) {
    switch (styler->style) {
    case PB_STYLE_TEXT:
    case PB_STYLE_COLOR: put_text(styler, record, out); break;
    case PB_STYLE_JSON: put_json(styler, record, out); break;
    case PB_STYLE_METRICS: put_point(styler, record, out); break;
    case PB_STYLE_RELAY:
    case PB_STYLE_MSGPACK: pack(record, out); break;
    default: put_triton(styler, record, out);
    }
}

void pb_styler_free(pb_styler *styler) {
    pb_buffer_free(&styler->packed_fields);
    pb_buffer_free(&styler->rendered_fields);
    pb_buffer_free(&styler->folder);
}
