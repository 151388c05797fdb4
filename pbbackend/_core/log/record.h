/* Records and sites as the hub reads them. No length in them is trusted. */
#pragma once

#include "log/message_format.h"

/* Where records come from. Starts zeroed. */
typedef struct {
    pb_site_head head;
    pb_span level_name, worker, logger, file, function, format_text; /* Into `description`. */
    bool has_format, is_plain; /* The format text needs no escaping. */
    pb_message_format format;
    pb_buffer description;
    pb_buffer *rendered; /* The parts of lines that depend on the site alone, each made on first use. */
    uint32_t rendered_count;
} pb_site;

/* Copies and parses a description. On failure the site is left empty. */
bool pb_site_load(pb_site *site, pb_span description);
void pb_site_free(pb_site *site);

/* `rendered[slot]`, which is added if need be. NULL if there is no memory. */
pb_buffer *pb_site_slot(pb_site *site, uint32_t slot);

typedef struct {
    pb_record_head head;
    pb_site *site;
    pb_span message, fields, exception;
    pb_span origin; /* For pb_origin_read. */
    bool is_plain; /* The message is known to need no escaping, and lies in a pb_buffer. */
    bool has_file; /* A point that carries one. */
} pb_record;

/* What a record may have or lack. log/_line_format.py has the same numbers. */
enum { PB_HAS_FIELDS = 1, PB_HAS_EXCEPTION = 2, PB_HAS_FILE = 4, PB_HAS_SPAN = 8, PB_HAS_ALL = 15 };

/* Leaves out PB_HAS_SPAN, which few formats ask about. */
static inline unsigned pb_record_has(const pb_record *record) {
    if (!(record->fields.size | record->exception.size | record->has_file)) return 0;
    return (record->fields.size ? PB_HAS_FIELDS : 0u) | (record->exception.size ? PB_HAS_EXCEPTION : 0u) |
           (record->has_file ? PB_HAS_FILE : 0u);
}

/* Reads what follows the head and the site, which are already set. The message may be rendered into `scratch`. */
static inline bool pb_record_read(pb_record *record, pb_span rest, pb_buffer *scratch) {
    const pb_site *site = record->site;
    unsigned flags = record->head.flags;
    uint32_t text_args = record->head.tags & record->head.tags >> 1 & 0x55555555u;
    record->is_plain = site->is_plain && !text_args && !(flags & PB_RECORD_TEXT);
    record->has_file = false;
    if (flags & PB_RECORD_TEXT) {
        if (!pb_take_sized(&rest, &record->message)) return false;
    } else if (!record->head.tags) {
        record->message = site->format_text; /* As in `logging`, a message without arguments is not a format. */
    } else {
        scratch->size = 0;
        scratch->failed = false;
        if (!site->has_format) return false;
        size_t used =
            pb_message_format_render(&site->format, site->format_text.data, record->head.tags, rest, scratch);
        if (!used || scratch->failed) return false;
        rest = (pb_span){rest.data + used, rest.size - used};
        record->message = pb_contents(scratch);
    }
    record->fields = record->exception = record->origin = (pb_span){rest.data, 0};
    if (!rest.size) return !(flags & (PB_RECORD_FIELDS | PB_RECORD_EXCEPTION | PB_RECORD_ORIGIN));
    if (flags & PB_RECORD_FIELDS && !pb_take_sized(&rest, &record->fields)) return false;
    if (flags & PB_RECORD_EXCEPTION && !pb_take_sized(&rest, &record->exception)) return false;
    if (flags & PB_RECORD_ORIGIN && !pb_take_sized(&rest, &record->origin)) return false;
    return rest.size == 0;
}
