#include "log/py_json_lines.h"

#include "log/fields.h"
#include "log/json_line.h"

#define UTC_TIME "2026-12-25T05:40:01.000123Z"

/* The arguments of show_lines, which native.pyi describes, and what it has made so far. */
typedef struct {
    int as_json;
    PyObject *workers, *fields, *text, *since, *is_recent, *tint_of, *normalise;
    pb_json_line line;
    pb_buffer out, level;
    PyObject *tint; /* What `tint_of` said of `level`. */
    Py_ssize_t records, damaged;
} showing;

static pb_span span_of(PyObject *bytes) {
    return (pb_span){(const uint8_t *)PyBytes_AS_STRING(bytes), (size_t)PyBytes_GET_SIZE(bytes)};
}

static PyObject *call(PyObject *function, pb_span argument) {
    return PyObject_CallFunction(function, "y#", argument.data, (Py_ssize_t)argument.size);
}

static PyObject *call_for_bytes_or_none(PyObject *function, pb_span argument) {
    PyObject *result = call(function, argument);
    if (!result || result == Py_None || PyBytes_Check(result)) return result;
    Py_DECREF(result);
    return PyErr_Format(PyExc_TypeError, "%R must return bytes or None", function);
}

static bool is_bytes_tuple(PyObject *tuple) {
    bool is_valid = PyTuple_Check(tuple);
    for (Py_ssize_t i = 0; is_valid && i < PyTuple_GET_SIZE(tuple); i++)
        is_valid = PyBytes_Check(PyTuple_GET_ITEM(tuple, i));
    return is_valid;
}

static bool is_among(pb_span text, PyObject *tuple, Py_ssize_t first) {
    for (Py_ssize_t i = first; i < PyTuple_GET_SIZE(tuple); i++)
        if (pb_span_equals(text, span_of(PyTuple_GET_ITEM(tuple, i)))) return true;
    return false;
}

static pb_span literal(const char *text) { return (pb_span){(const uint8_t *)text, strlen(text)}; }

static bool has_field(const pb_json_line *line, PyObject *wanted) {
    static const char *const constants[][2] = {{"true", "True"}, {"false", "False"}, {"null", "None"}};
    pb_span value;
    bool is_string;
    if (!pb_json_line_field(line, span_of(PyTuple_GET_ITEM(wanted, 0)), &value, &is_string)) return false;
    for (size_t i = 0; !is_string && i < sizeof constants / sizeof *constants; i++)
        if (pb_span_equals(value, literal(constants[i][0])) && is_among(literal(constants[i][1]), wanted, 1))
            return true;
    return is_among(value, wanted, 1);
}

/* 1, 0, or -1 with an exception. A hub's times in UTC are in the order of their bytes. */
static int is_recent(const showing *s) {
    pb_span time = s->line.time, since = span_of(s->since);
    if (time.size == since.size && time.size == strlen(UTC_TIME) && time.data[10] == 'T' && time.data[26] == 'Z')
        return memcmp(time.data, since.data, time.size) >= 0;
    PyObject *answer = call(s->is_recent, time);
    int result = answer ? PyObject_IsTrue(answer) : -1;
    Py_XDECREF(answer);
    return result;
}

/* As is_recent. Sets `tint`. */
static int passes(showing *s) {
    const pb_json_line *line = &s->line;
    if (!s->tint || s->level.failed || !pb_buffer_equals(&s->level, line->level)) {
        Py_XSETREF(s->tint, call_for_bytes_or_none(s->tint_of, line->level));
        if (!s->tint) return -1;
        pb_buffer_clear(&s->level);
        pb_put_span(&s->level, line->level);
    }
    if (s->tint == Py_None || (PyTuple_GET_SIZE(s->workers) && !is_among(line->worker, s->workers, 0))) return 0;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(s->fields); i++)
        if (!has_field(line, PyTuple_GET_ITEM(s->fields, i))) return 0;
    if (PyBytes_GET_SIZE(s->text) && !pb_json_line_holds(line, span_of(s->text))) return 0;
    return PyBytes_GET_SIZE(s->since) ? is_recent(s) : 1;
}

static bool show_line(showing *s, pb_span raw) {
    PyObject *normal = NULL;
    pb_line_kind kind = pb_json_line_read(&s->line, raw, false);
    if (kind == PB_LINE_UNUSUAL) {
        if (!(normal = call_for_bytes_or_none(s->normalise, raw))) return false;
        if (normal != Py_None) kind = pb_json_line_read(&s->line, span_of(normal), true);
    }
    int result = kind == PB_LINE_RECORD ? passes(s) : 0;
    if (result > 0 && s->as_json) pb_put_span(&s->out, raw), pb_put_byte(&s->out, '\n');
    if (result > 0 && !s->as_json) pb_json_line_put_text(&s->line, span_of(s->tint), &s->out);
    s->records += kind == PB_LINE_RECORD, s->damaged += kind != PB_LINE_RECORD;
    Py_XDECREF(normal);
    if (result >= 0 && (kind == PB_LINE_NO_MEMORY || s->out.failed)) return PyErr_NoMemory() != NULL;
    return result >= 0;
}

/* Without what an editor may have added: a byte order mark, and space around it. */
static pb_span take_line(pb_span *block) {
    const uint8_t *newline = memchr(block->data, '\n', block->size);
    pb_span line = *block, mark;
    pb_take(block, newline ? (size_t)(newline + 1 - block->data) : block->size, &line);
    if (line.size >= 3 && memcmp(line.data, "\xEF\xBB\xBF", 3) == 0) pb_take(&line, 3, &mark);
    while (line.size && Py_ISSPACE(line.data[line.size - 1])) line.size--;
    while (line.size && Py_ISSPACE(line.data[0])) line.data++, line.size--;
    return line;
}

static PyObject *show_lines(PyObject *Py_UNUSED(module), PyObject *args, PyObject *keywords) {
    static char *names[] = {"", "as_json", "workers", "fields", "text", "since", "is_recent",
                            "tint_of", "normalise", NULL};
    showing s = {0};
    PyObject *bytes;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "S$pOO!SSOOO", names, &bytes, &s.as_json, &s.workers,
                                     &PyTuple_Type, &s.fields, &s.text, &s.since, &s.is_recent, &s.tint_of,
                                     &s.normalise))
        return NULL;
    bool is_ok = is_bytes_tuple(s.workers);
    for (Py_ssize_t i = 0; is_ok && i < PyTuple_GET_SIZE(s.fields); i++)
        is_ok = is_bytes_tuple(PyTuple_GET_ITEM(s.fields, i)) && PyTuple_GET_SIZE(PyTuple_GET_ITEM(s.fields, i));
    if (!is_ok) return PyErr_Format(PyExc_TypeError, "the workers, and each field, must be a tuple of bytes");

    for (pb_span block = span_of(bytes); is_ok && block.size;) {
        pb_span raw = take_line(&block);
        is_ok = !raw.size || show_line(&s, raw);
    }
    PyObject *result =
        is_ok ? Py_BuildValue("y#nn", pb_contents(&s.out).data, (Py_ssize_t)s.out.size, s.records, s.damaged) : NULL;
    Py_XDECREF(s.tint);
    pb_json_line_free(&s.line);
    pb_buffer_free(&s.level);
    pb_buffer_free(&s.out);
    return result;
}

static PyObject *text_line(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *time, *level, *worker, *place, *body, *fields;
    if (!PyArg_ParseTuple(args, "SSSSSS", &time, &level, &worker, &place, &body, &fields)) return NULL;
    pb_json_line line = {.time = span_of(time), .level = span_of(level), .worker = span_of(worker)};
    pb_buffer out = {0};
    pb_put_span(&line.place, span_of(place));
    pb_put_span(&line.body, span_of(body));
    if (PyBytes_GET_SIZE(fields)) pb_put_fields_pairs(&line.pairs, span_of(fields));
    pb_json_line_put_text(&line, literal(""), &out);
    bool failed = out.failed || line.place.failed || line.body.failed || line.pairs.failed;
    PyObject *result =
        failed ? PyErr_NoMemory() : PyUnicode_DecodeUTF8((const char *)out.data, (Py_ssize_t)out.size, NULL);
    pb_json_line_free(&line);
    pb_buffer_free(&out);
    return result;
}

PyMethodDef pb_json_lines_functions[] = {
    PB_METHOD("show_lines", show_lines, METH_VARARGS | METH_KEYWORDS, NULL),
    PB_METHOD("text_line", text_line, METH_VARARGS, NULL),
    {0},
};
