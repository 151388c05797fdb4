#include "log/py_line.h"

#include "log/line_format.h"

typedef struct {
    PyObject_HEAD
    pb_line_format format;
} line_format_object;

static PyObject *line_format_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    static uint32_t site_slots;
    PyObject *description;
    if (!PyArg_ParseTuple(args, "S", &description)) return NULL;
    line_format_object *self = (line_format_object *)type->tp_alloc(type, 0);
    int error = self ? pb_line_format_compile(&self->format, pb_bytes_span(description), &site_slots) : 0;
    if (!error) return (PyObject *)self;
    Py_DECREF(self);
    return error == ENOMEM ? PyErr_NoMemory() : PyErr_Format(PyExc_ValueError, "not the description of a line format");
}

static void line_format_dealloc(PyObject *self) {
    pb_line_format_free(&((line_format_object *)self)->format);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject pb_line_format_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "pbbackend._core.native.LineFormat",
    .tp_basicsize = sizeof(line_format_object),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = line_format_new,
    .tp_dealloc = line_format_dealloc,
};

/* Gives the call site what a hub would have read of it. */
static bool load(pb_call_site *site) {
    if (site->loaded && site->loaded->head.pid == (uint32_t)pb_pid) return true;
    PyObject *description = pb_describe_site(&(pb_site_values){
        {(uint32_t)pb_pid, site->line, site->key.level},
        NULL, site->key.name, site->file, site->function, site->message, NULL,
    });
    if (!description) return false;
    if (!site->loaded) site->loaded = calloc(1, sizeof *site->loaded);
    bool is_loaded = site->loaded && pb_site_load(site->loaded, pb_bytes_span(description));
    Py_DECREF(description);
    if (!is_loaded && site->loaded) site->loaded->head.pid = 0;
    return is_loaded || PyErr_NoMemory();
}

PyObject *pb_line_of(PyObject *format, pb_call_site *site, const pb_draft *draft) {
    static pb_buffer payload, message, line; /* No Python runs while they are in use. */
    if (!load(site)) return NULL;
    size_t size = pb_draft_size(draft, NULL);
    uint8_t *at = pb_room(&payload, size);
    bool is_made = at != NULL;
    if (is_made) {
        pb_draft_write(at, draft, NULL);
        pb_record record = {.head = pb_head_of(at), .site = site->loaded};
        is_made = pb_record_read(&record, (pb_span){at + sizeof record.head, size - sizeof record.head}, &message);
        if (is_made) pb_line_format_put(&((line_format_object *)format)->format, &record, &line);
    }
    PyObject *bytes = is_made && !line.failed
                          ? PyBytes_FromStringAndSize((const char *)pb_contents(&line).data, (Py_ssize_t)line.size)
                          : NULL;
    pb_buffer_clear(&payload), pb_buffer_clear(&message), pb_buffer_clear(&line);
    if (!bytes) return PyErr_NoMemory();
    Py_SETREF(bytes, PyUnicode_DecodeUTF8(PyBytes_AS_STRING(bytes), PyBytes_GET_SIZE(bytes), "surrogatepass"));
    return bytes;
}
