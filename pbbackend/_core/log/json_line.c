#include "log/json_line.h"

#include "log/escape.h"
#include "log/fields.h"
#include "log/json_scan.h"

#define MAX_DEPTH 500
#define MAX_COMPARED_KEYS 256 /* Each is compared with all before it. Python is quicker for a larger object. */

#define SPAN(literal) {(const uint8_t *)literal, sizeof literal - 1}

/* In the order in which a hub writes them. */
enum { TIME, LEVEL, LOGGER, FILE_, LINE, FUNCTION, PID, WORKER, MESSAGE, FIELDS, EXCEPTION, KEY_COUNT };
static const pb_span key_names[KEY_COUNT] = {
    SPAN("time"), SPAN("level"),  SPAN("logger"),  SPAN("file"),   SPAN("line"),      SPAN("function"),
    SPAN("pid"),  SPAN("worker"), SPAN("message"), SPAN("fields"), SPAN("exception"),
};
#define REQUIRED (1u << TIME | 1u << LEVEL | 1u << FILE_ | 1u << LINE | 1u << WORKER | 1u << MESSAGE)

typedef struct {
    pb_json_line *line;
    pb_span rest;
    bool is_normal;
} parser;

static bool take_string(parser *p, pb_span *text) {
    return pb_json_take_string(&p->rest, &p->line->strings, p->is_normal, text);
}

static bool take_text(parser *p, pb_span *text) {
    if (!take_string(p, text)) return false;
    pb_put(&p->line->texts, text, sizeof *text);
    return true;
}

static bool starts_string(const parser *p) { return p->rest.size && p->rest.data[0] == '"'; }

/* The object's earlier keys are in `keys`, from `first` on. */
static bool take_key(parser *p, size_t first, pb_span *key) {
    pb_buffer *keys = &p->line->keys;
    if (!take_text(p, key) || !pb_json_take(&p->rest, ":")) return false;
    if (p->is_normal) return true;
    if (keys->size - first >= MAX_COMPARED_KEYS * sizeof *key) return false;
    for (size_t at = first; at < keys->size; at += sizeof *key)
        if (pb_span_equals(*(const pb_span *)(keys->data + at), *key)) return false;
    pb_put(keys, key, sizeof *key);
    return true;
}

static bool copy_token(parser *p, const char *token, pb_buffer *out) {
    if (!pb_json_take(&p->rest, token)) return false;
    pb_put_text(out, token);
    return true;
}

static bool copy_value(parser *p, pb_buffer *out, int depth);

static bool copy_members(parser *p, pb_buffer *out, bool is_object, int depth) {
    size_t first_key = p->line->keys.size;
    const char *closing = is_object ? "}" : "]";
    if (depth > MAX_DEPTH) return false;
    if (copy_token(p, closing, out)) return true;
    do {
        if (is_object) {
            pb_span key;
            if (!take_key(p, first_key, &key)) return false;
            pb_put_json_string(out, key);
            pb_put_byte(out, ':');
        }
        if (!copy_value(p, out, depth + 1)) return false;
    } while (copy_token(p, ",", out));
    p->line->keys.size = first_key;
    return copy_token(p, closing, out);
}

/* Appends the value as a hub writes JSON. */
static bool copy_value(parser *p, pb_buffer *out, int depth) {
    pb_span text;
    bool is_integer;
    switch (p->rest.size ? p->rest.data[0] : 0) {
    case '"':
        if (!take_text(p, &text)) return false;
        pb_put_json_string(out, text);
        return true;
    case '{': return copy_token(p, "{", out) && copy_members(p, out, true, depth);
    case '[': return copy_token(p, "[", out) && copy_members(p, out, false, depth);
    case 't': return copy_token(p, "true", out);
    case 'f': return copy_token(p, "false", out);
    case 'n': return copy_token(p, "null", out);
    case 'N': return copy_token(p, "NaN", out);
    case 'I': return copy_token(p, "Infinity", out);
    default: return copy_token(p, "-Infinity", out) || pb_json_take_number(&p->rest, out, &is_integer);
    }
}

static bool take_fields(parser *p) {
    pb_buffer *pairs = &p->line->pairs;
    if (!pb_json_take(&p->rest, "{")) return false;
    if (pb_json_take(&p->rest, "}")) return true;
    do {
        pb_json_field field = {0};
        if (!take_key(p, 0, &field.key)) return false;
        if (pairs->size) pb_put_byte(pairs, ' ');
        pb_put_word(pairs, field.key);
        pb_put_byte(pairs, '=');
        field.start = pairs->size;
        if (!(starts_string(p) ? take_text(p, &field.text) : copy_value(p, pairs, 1))) return false;
        if (field.text.data) pb_put_word(pairs, field.text);
        field.end = pairs->size;
        pb_put(&p->line->fields, &field, sizeof field);
    } while (pb_json_take(&p->rest, ","));
    return pb_json_take(&p->rest, "}");
}

/* It is written to `body`, which is filled later, and taken back. */
static bool skip_value(parser *p) {
    size_t texts_size = p->line->texts.size;
    bool is_valid = copy_value(p, &p->line->body, 1);
    p->line->texts.size = texts_size, p->line->body.size = 0;
    return is_valid;
}

static bool take_member(parser *p, int key, pb_span *values) {
    bool is_integer;
    if (key == FIELDS) return take_fields(p);
    if (key == PID || key == KEY_COUNT) return skip_value(p);
    if (key != LINE || p->is_normal) return take_string(p, &values[key]);
    if (!pb_json_take_number(&p->rest, &p->line->number, &is_integer)) return false;
    values[LINE] = pb_contents(&p->line->number);
    return is_integer;
}

/* KEY_COUNT for any other name. */
static int key_of(pb_span name, int previous) {
    for (int step = 1; step <= KEY_COUNT; step++)
        if (pb_span_equals(name, key_names[(previous + step) % KEY_COUNT])) return (previous + step) % KEY_COUNT;
    return KEY_COUNT;
}

static pb_line_kind take_record(parser *p) {
    pb_span values[KEY_COUNT], name;
    unsigned seen = 0;
    int key = -1;
    for (int i = 0; i < KEY_COUNT; i++) values[i] = (pb_span)SPAN("");
    if (!pb_json_take(&p->rest, "{")) return PB_LINE_DAMAGED;
    do {
        if (!take_string(p, &name) || !pb_json_take(&p->rest, ":")) return PB_LINE_UNUSUAL;
        key = key_of(name, key);
        if ((key < KEY_COUNT && seen >> key & 1) || !take_member(p, key, values)) return PB_LINE_UNUSUAL;
        seen |= 1u << key;
    } while (pb_json_take(&p->rest, ","));
    if (!pb_json_take(&p->rest, "}") || p->rest.size || (seen & REQUIRED) != REQUIRED) return PB_LINE_DAMAGED;

    pb_json_line *line = p->line;
    line->time = values[TIME], line->level = values[LEVEL], line->logger = values[LOGGER];
    line->file = values[FILE_], line->function = values[FUNCTION], line->worker = values[WORKER];
    pb_put_span(&line->place, pb_base_name(line->file));
    pb_put_byte(&line->place, ':');
    pb_put_span(&line->place, values[LINE]);
    pb_put_span(&line->body, values[MESSAGE]);
    if (values[EXCEPTION].size) pb_put_byte(&line->body, '\n');
    pb_put_span(&line->body, values[EXCEPTION]);
    return PB_LINE_RECORD;
}

#define BUFFERS(line) \
    {&line->place, &line->body, &line->pairs, &line->fields, &line->texts, \
     &line->strings, &line->keys, &line->number, NULL}

pb_line_kind pb_json_line_read(pb_json_line *line, pb_span text, bool is_normal) {
    pb_buffer *buffers[] = BUFFERS(line);
    for (pb_buffer **each = buffers; *each; each++) (*each)->size = 0;
    if (!pb_room(&line->strings, text.size)) return PB_LINE_NO_MEMORY;
    pb_line_kind kind = take_record(&(parser){line, text, is_normal});
    for (pb_buffer **each = buffers; *each; each++)
        if ((*each)->failed) return PB_LINE_NO_MEMORY;
    return kind;
}

void pb_json_line_free(pb_json_line *line) {
    pb_buffer *buffers[] = BUFFERS(line);
    for (pb_buffer **each = buffers; *each; each++) pb_buffer_free(*each);
}

/* The layout of TEXT and of its coloured form in log/_styles.py. */
void pb_json_line_put_text(const pb_json_line *line, pb_span tint, pb_buffer *out) {
    if (tint.size) pb_put_text(out, "\x1b[2m");
    pb_put_escaped(out, line->time, PB_ESCAPE_ONE_LINE);
    if (tint.size) pb_put_text(out, "\x1b[0;"), pb_put_span(out, tint), pb_put_byte(out, 'm');
    pb_put_byte(out, ' ');
    pb_put_escaped(out, line->level, PB_ESCAPE_ONE_LINE);
    if (tint.size) pb_put_text(out, "\x1b[0;36m");
    pb_put_byte(out, ' ');
    pb_put_escaped(out, line->worker, PB_ESCAPE_ONE_LINE);
    if (tint.size) pb_put_text(out, "\x1b[0;2m");
    pb_put_byte(out, ' ');
    pb_put_escaped(out, pb_contents(&line->place), PB_ESCAPE_ONE_LINE);
    if (tint.size) pb_put_text(out, "\x1b[0m");
    pb_put_byte(out, ' ');
    if (line->pairs.size) pb_put_byte(out, '['), pb_put_span(out, pb_contents(&line->pairs)), pb_put_text(out, "] ");
    pb_put_escaped(out, pb_contents(&line->body), PB_ESCAPE_LINES);
    pb_put_byte(out, '\n');
}

static bool is_in(pb_span text, pb_span whole) { return memmem(whole.data, whole.size, text.data, text.size) != NULL; }

bool pb_json_line_holds(const pb_json_line *line, pb_span text) {
    pb_span parts[] = {pb_contents(&line->body), pb_contents(&line->pairs), pb_contents(&line->place),
                       line->level, line->logger, line->worker, line->file, line->function};
    for (size_t i = 0; i < sizeof parts / sizeof *parts; i++)
        if (is_in(text, parts[i])) return true;
    for (size_t at = 0; at < line->texts.size; at += sizeof(pb_span))
        if (is_in(text, *(const pb_span *)(line->texts.data + at))) return true;
    return false;
}

bool pb_json_line_field(const pb_json_line *line, pb_span key, pb_span *value, bool *is_string) {
    for (size_t at = 0; at < line->fields.size; at += sizeof(pb_json_field)) {
        const pb_json_field *field = (const pb_json_field *)(line->fields.data + at);
        if (!pb_span_equals(field->key, key)) continue;
        *is_string = field->text.data != NULL;
        *value = *is_string ? field->text : (pb_span){line->pairs.data + field->start, field->end - field->start};
        return true;
    }
    return false;
}
