/* Records and sites as the hub reads them. No length in them is trusted. */
#pragma once

#include "log/format.h"

typedef enum {
    PB_STYLE_TEXT,
    PB_STYLE_COLOR,
    PB_STYLE_JSON,
    PB_STYLE_TRITON,
    PB_STYLE_TRITON_ISO8601,
    PB_STYLE_MSGPACK, /* For Python sinks. */
    PB_STYLE_METRICS, /* Points, and no other records, as lines of JSON. */
    PB_STYLE_RELAY,   /* Points, and no other records, as msgpack for another hub. */
    PB_STYLE_COUNT,
} pb_style;

/* Where records come from. Starts zeroed. */
typedef struct {
    pb_site_head head;
    pb_span level_name, worker, logger, file, function, format_text; /* Into `description`. */
    bool has_format, is_plain; /* The format text needs no escaping. */
    pb_format format;
    pb_buffer description;
    pb_buffer rendered[PB_STYLE_COUNT]; /* The part of a line that never changes, made on first use. */
} pb_site;

/* Copies and parses a description. On failure the site is left empty. */
bool pb_site_load(pb_site *site, pb_span description);
void pb_site_free(pb_site *site);

typedef struct {
    pb_record_head head;
    pb_site *site;
    pb_span message, fields, exception;
    bool is_plain; /* The message is known to need no escaping, and lies in a pb_buffer. */
} pb_record;

/* Reads what follows the head and the site, which are already set. The message may be rendered into `scratch`. */
static inline bool pb_record_read(pb_record *record, pb_span rest, pb_buffer *scratch) {
    const pb_site *site = record->site;
    unsigned flags = record->head.flags;
    uint32_t text_args = record->head.tags & record->head.tags >> 1 & 0x55555555u;
    record->is_plain = site->is_plain && !text_args && !(flags & PB_RECORD_TEXT);
    if (flags & PB_RECORD_TEXT) {
        if (!pb_take_sized(&rest, &record->message)) return false;
    } else if (!record->head.tags) {
        record->message = site->format_text; /* As in `logging`, a message without arguments is not a format. */
    } else {
        scratch->size = 0;
        scratch->failed = false;
        if (!site->has_format) return false;
        size_t used = pb_format_render(&site->format, site->format_text.data, record->head.tags, rest, scratch);
        if (!used || scratch->failed) return false;
        rest = (pb_span){rest.data + used, rest.size - used};
        record->message = pb_contents(scratch);
    }
    record->fields.data = record->exception.data = rest.data;
    record->fields.size = record->exception.size = 0;
    if (flags & PB_RECORD_FIELDS && !pb_take_sized(&rest, &record->fields)) return false;
    if (flags & PB_RECORD_EXCEPTION && !pb_take_sized(&rest, &record->exception)) return false;
    return rest.size == 0;
}
