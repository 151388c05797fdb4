#include "log/py_draft.h"

#include "log/point.h"
#include "log/py_process.h"

static PyObject *take_as_bytes(pb_buffer *buffer) {
    PyObject *bytes =
        buffer->failed ? PyErr_NoMemory() : PyBytes_FromStringAndSize((char *)buffer->data, (Py_ssize_t)buffer->size);
    pb_buffer_free(buffer);
    return bytes;
}

static bool put_sized_text(pb_buffer *out, PyObject *text) {
    PyObject *encoded = text ? PyUnicode_AsEncodedString(text, "utf-8", "surrogatepass") : PyBytes_FromString("");
    if (!encoded) return false;
    pb_put(out, &(uint32_t){(uint32_t)PyBytes_GET_SIZE(encoded)}, sizeof(uint32_t));
    pb_put_span(out, pb_bytes_span(encoded));
    Py_DECREF(encoded);
    return true;
}

PyObject *pb_level_name(int level) {
    PyObject *name = PyLong_FromLong(level);
    if (name) Py_SETREF(name, PyObject_CallMethodOneArg(pb_logging, pb_names.getLevelName, name));
    if (name) Py_SETREF(name, PyObject_Str(name));
    return name;
}

PyObject *pb_describe_site(const pb_site_values *site) {
    bool is_named = site->level_name && PyUnicode_GET_LENGTH(site->level_name);
    PyObject *name = is_named ? Py_NewRef(site->level_name) : pb_level_name(site->head.level);
    if (name) Py_SETREF(name, PyUnicode_Substring(name, 0, PB_MAX_NAME_CHARACTERS));
    if (!name) return NULL;
    PyObject *const texts[] = {name, site->worker, site->logger, site->file, site->function, site->format};
    pb_buffer description = {0};
    pb_put(&description, &site->head, sizeof site->head);
    bool is_whole = true;
    for (size_t i = 0; is_whole && i < sizeof texts / sizeof *texts; i++)
        is_whole = put_sized_text(&description, texts[i]);
    Py_DECREF(name);
    if (is_whole) return take_as_bytes(&description);
    pb_buffer_free(&description);
    return NULL;
}

/* A converter for PyArg_ParseTuple. */
static int clamp_to_int32(PyObject *number, void *result) {
    int overflow;
    long long value = PyLong_AsLongLongAndOverflow(number, &overflow);
    if (overflow) value = overflow > 0 ? INT32_MAX : INT32_MIN;
    *(int32_t *)result = (int32_t)(value > INT32_MAX ? INT32_MAX : value < INT32_MIN ? INT32_MIN : value);
    return !PyErr_Occurred();
}

PyObject *pb_draft_raw_record(pb_draft *record, PyObject *raw, PyObject *worker) {
    if (!PyTuple_Check(raw)) return PyErr_Format(PyExc_TypeError, "expected a RawRecord");
    pb_site_values site = {0};
    long long time_ns;
    unsigned kind, flags;
    PyObject *message, *fields, *exception, *origin;
    if (!PyArg_ParseTuple(raw, "O&UUO&UIULIISSSUS", clamp_to_int32, &site.head.level, &site.logger, &site.file,
                          clamp_to_int32, &site.head.line, &site.function, &site.head.pid, &site.worker, &time_ns,
                          &kind, &flags, &message, &fields, &exception, &site.level_name, &origin))
        return NULL;
    if (kind >= PB_KIND_COUNT) return PyErr_Format(PyExc_ValueError, "%u is not a kind of record", kind);
    if (!site.head.pid) site.head.pid = (uint32_t)pb_pid;
    if (!PyUnicode_GET_LENGTH(site.worker)) site.worker = worker;
    flags = (flags & PB_HISTORY_FLAGS) | PB_RECORD_TEXT | pb_thread.record_flags;
    pb_draft_start(record, (pb_kind)kind, time_ns, flags);
    record->site = PB_SITE_INLINE;
    pb_draft_add_bytes(record, PyBytes_AS_STRING(message), PyBytes_GET_SIZE(message));
    pb_draft_add_optional(record, fields, PB_RECORD_FIELDS);
    pb_draft_add_optional(record, exception, PB_RECORD_EXCEPTION);
    pb_draft_add_optional(record, origin, PB_RECORD_ORIGIN);
    return pb_describe_site(&site);
}

PyObject *pb_encode_record(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *raw, *worker;
    pb_draft record;
    if (!PyArg_ParseTuple(args, "OU", &raw, &worker)) return NULL;
    PyObject *description = pb_draft_raw_record(&record, raw, worker);
    if (!description) return NULL;
    PyObject *encoded = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)pb_draft_size(&record, description));
    if (encoded) pb_draft_write((uint8_t *)PyBytes_AS_STRING(encoded), &record, description);
    Py_DECREF(description);
    return encoded;
}

PyObject *pb_encode_point_file(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *suffix;
    PyObject *digest, *content;
    if (!PyArg_ParseTuple(args, "sSS", &suffix, &digest, &content)) return NULL;
    uint8_t head[PB_POINT_FILE_HEAD_BYTES];
    if (!pb_point_file_head(head, suffix, pb_bytes_span(digest)))
        return PyErr_Format(PyExc_ValueError, "not the suffix and the digest of a point's file");
    PyObject *encoded = PyBytes_FromStringAndSize((const char *)head, sizeof head);
    PyBytes_Concat(&encoded, content);
    return encoded;
}
