/* A piece of a line format: one value of a record, and how it is encoded. log/_line_format.py describes them. */
#pragma once

#include "log/conversion.h"
#include "log/escape.h"
#include "log/record.h"

/* What a piece's bytes depend on, which says how long they can be reused. */
typedef enum {
    PB_SCOPE_CONSTANT,
    PB_SCOPE_SECOND,
    PB_SCOPE_SITE,
    PB_SCOPE_ORIGIN, /* And the site. */
    PB_SCOPE_FIELDS,
    PB_SCOPE_RECORD,
} pb_scope;

/* The name in a description, and the scope. To add a value, list it here and write it in piece.c.
 * The last two write nothing: they are settings of the whole format. */
#define PB_VALUES(X)                                                                                          \
    X(literal, CONSTANT)                                                                                      \
    X(time, SECOND) X(utc_strftime, SECOND) X(local_strftime, SECOND) X(utc_offset, SECOND)                   \
    X(fraction, SECOND)                                                                                       \
    X(level_literal, SITE) X(level, SITE) X(level_name, SITE) X(lower_level_name, SITE) X(pid, SITE)          \
    X(worker, SITE) X(logger, SITE) X(file, SITE) X(file_name, SITE) X(module, SITE) X(line, SITE)            \
    X(function, SITE)                                                                                         \
    X(field, FIELDS) X(fields_pairs, FIELDS) X(fields_json, FIELDS) X(fields_members, FIELDS)                 \
    X(fields_otlp, FIELDS)                                                                                    \
    X(fields_packed, RECORD) X(time_ns, RECORD) X(kind, RECORD) X(flags, RECORD) X(message, RECORD)           \
    X(point_file, RECORD) X(line_end, RECORD) X(field_or_worker, RECORD)                                      \
    X(created, RECORD) X(msecs, RECORD) X(relative_created, RECORD) X(relative_created_by_floats, RECORD)     \
    X(thread, ORIGIN) X(thread_name, ORIGIN) X(process_name, ORIGIN) X(task_name, ORIGIN)                     \
    X(trace_id, ORIGIN) X(span_id, ORIGIN) X(trace_flags, ORIGIN)                                             \
    X(exception, RECORD) X(traceback, RECORD) X(stack, RECORD) X(exception_type, RECORD)                      \
    X(exception_class, RECORD) X(exception_message, RECORD)                                                   \
    X(hub_fields, CONSTANT) X(time_zone, CONSTANT)

#define PB_VALUE_CONSTANT(name, scope) PB_VALUE_##name,
typedef enum { PB_VALUES(PB_VALUE_CONSTANT) PB_VALUE_COUNT } pb_value;

/* Those of pb_escape come first. */
enum { PB_ENCODING_RAW = PB_ESCAPE_COUNT, PB_ENCODING_MSGPACK, PB_ENCODING_COUNT };

typedef struct {
    pb_value value;
    pb_scope scope;
    unsigned encoding;
    pb_span text;                 /* A literal, a time's pattern, a field's name, or the rules for the fields' keys. */
    unsigned needs;               /* Only records with all of these PB_HAS_ bits get the piece. */
    int64_t min_level, max_level; /* Only these levels get a level_literal. */
    pb_span before, after;        /* Written around the value, unless that is empty. */
    pb_conversion conversion;
    bool is_bare;                 /* It has none of the last three. */
    pb_span zone_periods;         /* See calendar.h. */
} pb_piece;

/* Reads one piece off the front of a description. False if it is not one. Its spans point into those bytes. */
bool pb_piece_parse(pb_piece *piece, pb_span *description);

void pb_piece_put(const pb_piece *piece, const pb_record *record, pb_buffer *out);

/* A time before 1970 is shown as the start of that year. */
static inline uint64_t pb_shown_time_ns(const pb_record *record) {
    return record->head.time_ns < 0 ? 0 : (uint64_t)record->head.time_ns;
}
