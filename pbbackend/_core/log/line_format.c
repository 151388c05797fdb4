#include "log/line_format.h"

#include <errno.h>
#include <stdlib.h>

#include "ipc/clock.h"
#include "log/fields.h"
#include "log/number.h"
#include "log/origin.h"
#include "log/piece.h"

#define NO_SECOND (UINT64_C(1) << 63) /* More than a second away from every time that is shown. */

typedef enum {
    END,
    PER_SECOND, /* Kept until the second changes. Its fraction is written over the copy. */
    PER_SITE,   /* Kept in the site. */
    PER_ORIGIN, /* Kept in the site too, beside the origin that it is for: most sites have one thread at a time. */
    PER_FIELDS, /* Kept until the fields change: bound fields repeat from record to record. */
    MESSAGE,    /* The message as text, and the literals after it. */
    PER_RECORD, /* Not kept. */
    LINE_END,   /* A newline, unless the record's text ends with one. */
} step_kind;

struct pb_step {
    step_kind kind;
    const pb_piece *first, *end; /* Without those that need more than `has`. */
    unsigned has;
    pb_buffer kept;
    uint64_t second_ns;
    size_t fraction_digits, fraction_at;
    uint32_t site_slot;
    pb_buffer fields;
};

static step_kind kind_for(const pb_piece *piece) {
    if (piece->value == PB_VALUE_message && piece->encoding < PB_ENCODING_RAW && piece->is_bare) return MESSAGE;
    if (piece->value == PB_VALUE_line_end) return LINE_END;
    switch (piece->scope) {
    case PB_SCOPE_SECOND: return PER_SECOND;
    case PB_SCOPE_ORIGIN: return PER_ORIGIN;
    case PB_SCOPE_FIELDS: return PER_FIELDS;
    case PB_SCOPE_RECORD: return PER_RECORD;
    default: return PER_SITE;
    }
}

/* Adds the piece to the step, unless it has to start a new one. `is_constant`: the step holds only literals. */
static bool join(pb_step *step, const pb_piece *piece, bool is_constant) {
    step_kind kind = kind_for(piece);
    bool is_fraction = piece->value == PB_VALUE_fraction;
    if (step->kind == END) {
        step->kind = kind, step->first = piece;
    } else if (step->kind == LINE_END || kind == LINE_END) {
        return false;
    } else if (piece->scope != PB_SCOPE_CONSTANT) {
        if (kind == MESSAGE || (kind != step->kind && !is_constant)) return false;
        if (is_fraction && step->fraction_digits) return false;
        step->kind = kind;
    } else if (step->kind == MESSAGE) {
        pb_piece_put(piece, &(pb_record){0}, &step->kept);
    }
    if (is_fraction) step->fraction_digits = piece->text.size;
    step->end = piece + 1;
    return true;
}

static bool compile_steps(pb_line_format *format, unsigned has, uint32_t *site_slots) {
    const pb_piece *pieces = (const pb_piece *)format->pieces.data;
    size_t count = format->pieces.size / sizeof *pieces;
    pb_step *step = format->steps[has] = calloc(count + 1, sizeof *step);
    if (!step) return false;
    bool is_constant = true;
    for (size_t i = 0; i < count; i++) {
        if (pieces[i].needs & ~has) continue;
        if (!join(step, &pieces[i], is_constant)) join(++step, &pieces[i], true);
        is_constant &= pieces[i].scope == PB_SCOPE_CONSTANT;
    }
    for (step = format->steps[has]; step->kind != END; step++) {
        step->has = has;
        step->second_ns = NO_SECOND;
        step->site_slot = *site_slots;
        *site_slots += step->kind == PER_SITE ? 1 : step->kind == PER_ORIGIN ? 2 : 0;
        if (step->kept.failed) return false;
    }
    return true;
}

int pb_line_format_compile(pb_line_format *format, pb_span description, uint32_t *site_slots) {
    pb_put_span(&format->description, description);
    for (pb_span rest = pb_contents(&format->description), periods = {0}; rest.size;) {
        pb_piece piece;
        if (!pb_piece_parse(&piece, &rest)) return EINVAL;
        piece.zone_periods = periods;
        if (piece.value == PB_VALUE_time_zone) periods = piece.text;
        else if (piece.value == PB_VALUE_hub_fields) format->hub_fields = piece.text;
        else pb_put(&format->pieces, &piece, sizeof piece);
        format->needs |= piece.needs;
    }
    if (format->description.failed || format->pieces.failed) return ENOMEM;
    for (unsigned has = 0; has <= PB_HAS_ALL; has++)
        if (!(has & ~format->needs) && !compile_steps(format, has, site_slots)) return ENOMEM;
    return 0;
}

void pb_line_format_free(pb_line_format *format) {
    for (unsigned has = 0; has <= PB_HAS_ALL; has++) {
        for (pb_step *step = format->steps[has]; step && step->kind != END; step++) {
            pb_buffer_free(&step->kept);
            pb_buffer_free(&step->fields);
        }
        free(format->steps[has]);
    }
    pb_buffer_free(&format->own_fields);
    pb_buffer_free(&format->merged);
    pb_buffer_free(&format->pieces);
    pb_buffer_free(&format->description);
    *format = (pb_line_format){0};
}

__attribute__((noinline)) static void put_pieces(pb_step *step, const pb_record *record, pb_buffer *out) {
    for (const pb_piece *piece = step->first; piece < step->end; piece++) {
        if (piece->needs & ~step->has) continue;
        if (piece->value == PB_VALUE_fraction) step->fraction_at = out->size;
        if (piece->value == PB_VALUE_literal && piece->encoding == PB_ENCODING_RAW && piece->is_bare)
            pb_put_buffered(out, piece->text.data, piece->text.size);
        else
            pb_piece_put(piece, record, out);
    }
}

/* Renders the step into `kept`. If memory runs out, so that the next record tries again, leaves it empty. */
__attribute__((noinline)) static bool keep(pb_step *step, const pb_record *record, pb_buffer *kept, pb_buffer *out) {
    if (kept) {
        pb_buffer_clear(kept);
        put_pieces(step, record, kept);
        if (!kept->failed) return true;
        pb_buffer_clear(kept);
    }
    out->failed = true;
    return false;
}

static inline void put_per_second(pb_step *step, const pb_record *record, pb_buffer *out) {
    uint64_t time_ns = pb_shown_time_ns(record);
    if (time_ns - step->second_ns >= PB_SECOND) {
        step->second_ns = NO_SECOND;
        if (!keep(step, record, &step->kept, out)) return;
        step->second_ns = time_ns - time_ns % PB_SECOND;
    }
    size_t start = out->size;
    pb_put_buffered(out, step->kept.data, step->kept.size);
    if (!step->fraction_digits || out->failed) return;
    uint64_t digits = (pb_digits_of((uint32_t)(time_ns - step->second_ns) / 1000) | PB_ZEROS) >> 16;
    uint8_t *at = out->data + start + step->fraction_at;
    if (step->fraction_digits == 6) memcpy(at, &digits, 6); /* A copy of a known size needs no call. */
    else if (step->fraction_digits == 3) memcpy(at, &digits, 3);
    else memcpy(at, &digits, step->fraction_digits);
}

static inline void put_per_site(pb_step *step, const pb_record *record, pb_buffer *out) {
    pb_site *site = record->site;
    uint32_t slot = step->site_slot;
    if ((slot < site->rendered_count && site->rendered[slot].size) || keep(step, record, pb_site_slot(site, slot), out))
        pb_put_buffered(out, site->rendered[slot].data, site->rendered[slot].size);
}

static inline void put_per_origin(pb_step *step, const pb_record *record, pb_buffer *out) {
    pb_site *site = record->site;
    uint32_t slot = step->site_slot + 1;
    pb_buffer *kept = slot < site->rendered_count ? &site->rendered[slot] : pb_site_slot(site, slot);
    if (!kept) {
        out->failed = true;
        return;
    }
    pb_buffer *origin = kept - 1;
    if (!kept->size || origin->failed || !pb_buffer_equals(origin, record->origin)) {
        pb_buffer_clear(origin);
        pb_put_span(origin, record->origin);
        keep(step, record, kept, out);
    }
    pb_put_buffered(out, kept->data, kept->size);
}

static inline void put_per_fields(pb_step *step, const pb_record *record, pb_buffer *out) {
    if (!step->kept.size || step->fields.failed || !pb_buffer_equals(&step->fields, record->fields)) {
        pb_buffer_clear(&step->fields);
        pb_put_span(&step->fields, record->fields);
        keep(step, record, &step->kept, out);
    }
    pb_put_buffered(out, step->kept.data, step->kept.size);
}

static inline void put_message(const pb_step *step, const pb_record *record, pb_buffer *out) {
    if (record->is_plain)
        pb_put_buffered(out, record->message.data, record->message.size);
    else
        pb_put_escaped(out, record->message, (pb_escape)step->first->encoding);
    pb_put_buffered(out, step->kept.data, step->kept.size);
}

static void end_line(pb_buffer *out, size_t start) {
    if (out->size == start || out->data[out->size - 1] != '\n') pb_put_byte(out, '\n');
}

/* A record's own fields alone, if they cannot be read. */
static pb_span with_hub_fields(pb_line_format *format, pb_span own, pb_buffer *out) {
    if (!own.size) return format->hub_fields;
    if (!format->merged.size || !pb_buffer_equals(&format->own_fields, own)) {
        pb_buffer_clear(&format->own_fields);
        pb_buffer_clear(&format->merged);
        pb_put_span(&format->own_fields, own);
        bool is_merged = pb_merge_fields(&format->merged, format->hub_fields, pb_contents(&format->own_fields));
        out->failed |= format->merged.failed || format->own_fields.failed;
        if (!is_merged || out->failed) format->merged.size = 0;
    }
    return format->merged.size ? pb_contents(&format->merged) : own;
}

static bool has_span(const pb_record *record) {
    pb_origin_head head;
    static const uint8_t no_trace[sizeof head.trace_id];
    return pb_take_value(&(pb_span){record->origin.data, record->origin.size}, &head, sizeof head) &&
           memcmp(head.trace_id, no_trace, sizeof no_trace) != 0;
}

void pb_line_format_put(pb_line_format *format, const pb_record *record, pb_buffer *out) {
    pb_record extended;
    if (format->hub_fields.size && record->head.kind != PB_KIND_POINT) {
        extended = *record;
        extended.fields = with_hub_fields(format, record->fields, out);
        record = &extended;
    }
    size_t start = out->size;
    unsigned has = pb_record_has(record) & format->needs;
    if (format->needs & PB_HAS_SPAN && has_span(record)) has |= PB_HAS_SPAN;
    /* Not a switch: most formats have their steps in this order, and then one round of the loop writes the line. */
    for (pb_step *step = format->steps[has]; step->kind != END;) {
        if (step->kind == PER_SECOND) put_per_second(step++, record, out);
        if (step->kind == PER_SITE) put_per_site(step++, record, out);
        if (step->kind == PER_ORIGIN) put_per_origin(step++, record, out);
        if (step->kind == PER_FIELDS) put_per_fields(step++, record, out);
        if (step->kind == MESSAGE) put_message(step++, record, out);
        if (step->kind == PER_RECORD) put_pieces(step++, record, out);
        if (step->kind == LINE_END) end_line(out, start), step++;
    }
}
