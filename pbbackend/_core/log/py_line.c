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

static pb_buffer payload, rendered, line; /* No Python runs while they are in use. */

/* As the hub would. The site is loaded. False if there is no memory. */
static bool read_draft(pb_call_site *site, const pb_draft *draft, pb_record *record) {
    size_t size = pb_draft_size(draft, NULL), head_size = sizeof record->head;
    uint8_t *at = pb_room(&payload, size);
    if (!at) return false;
    pb_draft_write(at, draft, NULL);
    *record = (pb_record){.head = pb_head_of(at), .site = site->loaded};
    return pb_record_read(record, (pb_span){at + head_size, size - head_size}, &rendered);
}

static void clear_buffers(void) { pb_buffer_clear(&payload), pb_buffer_clear(&rendered), pb_buffer_clear(&line); }

bool pb_message_of(pb_call_site *site, const pb_draft *draft, uint8_t *to, size_t room, pb_span *message) {
    if (draft->size > room || !load(site)) return false;
    pb_record record;
    bool fits = read_draft(site, draft, &record) && record.message.size <= room;
    if (fits) *message = (pb_span){memcpy(to, record.message.data, record.message.size), record.message.size};
    clear_buffers();
    return fits;
}

PyObject *pb_line_of(PyObject *format, pb_call_site *site, const pb_draft *draft) {
    if (!load(site)) return NULL;
    pb_record record;
    bool is_read = read_draft(site, draft, &record);
    if (is_read) pb_line_format_put(&((line_format_object *)format)->format, &record, &line);
    pb_span text = pb_contents(&line);
    /* Not decoded in place, since an error handler is Python. */
    PyObject *made = is_read && !line.failed ? PyBytes_FromStringAndSize((const char *)text.data, (Py_ssize_t)text.size)
                                             : PyErr_NoMemory();
    clear_buffers();
    if (made) Py_SETREF(made, PyUnicode_DecodeUTF8(PyBytes_AS_STRING(made), PyBytes_GET_SIZE(made), "surrogatepass"));
    return made;
}
