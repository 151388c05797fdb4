/* The module pbbackend._core.native. Its contracts are in native.pyi. */
#include "log/py_log.h"

#include "log/number.h"
#include "log/record.h"
#include "ipc/segment.h"

struct pb_names pb_names;

/* Runs for a fork from C too, which os.register_at_fork would miss. */
static void after_fork_in_child(void) {
    pb_fork_count++;
    pb_local_epoch++;
    pb_pid = getpid();
    pb_thread = (pb_thread_state){0};
    pb_claims_close_in_child();
}

static PyObject *mark_hub_thread(PyObject *Py_UNUSED(module), PyObject *args) {
    if (!PyArg_ParseTuple(args, "I", &pb_thread.record_flags)) return NULL;
    pb_thread.never_waits = true;
    Py_RETURN_NONE;
}

static PyObject *thread_flags(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored)) {
    return PyLong_FromUnsignedLong(pb_thread.record_flags);
}

static PyObject *levels_changed(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored)) {
    pb_local_epoch++;
    Py_RETURN_NONE;
}

static PyObject *checksum(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *mapping;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "On", &mapping, &size)) return NULL;
    size_t padded_size = size < 0 ? SIZE_MAX : ((size_t)size + 7) / 8 * 8;
    uint8_t *body = pb_mapping_at(mapping, sizeof(pb_segment_header), padded_size, NULL);
    return body ? PyLong_FromUnsignedLong(pb_checksum(0, (pb_span){body, (size_t)size})) : NULL;
}

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "pbbackend._core.native",
    .m_size = -1,
    .m_methods =
        (PyMethodDef[]){
            PB_METHOD("checksum", checksum, METH_VARARGS, NULL),
            PB_METHOD("levels_changed", levels_changed, METH_NOARGS, NULL),
            PB_METHOD("mark_hub_thread", mark_hub_thread, METH_VARARGS, NULL),
            PB_METHOD("set_record_class", pb_set_record_class, METH_VARARGS, NULL),
            PB_METHOD("thread_flags", thread_flags, METH_NOARGS, NULL),
            {0},
        },
};

#define CONSTANT(name) {#name, PB_##name}

static const struct {
    const char *name;
    long value;
} constants[] = {
    {"HEADER_BYTES", sizeof(pb_segment_header)},
    {"RING_HEADER_BYTES", sizeof(pb_ring_header)},
    {"CONTROL_BYTES", sizeof(pb_control)},
    CONSTANT(LAYOUT_VERSION), CONSTANT(WRITER_OVERHEAD), CONSTANT(MAX_SLOTS), CONSTANT(SITE_INLINE),
    CONSTANT(SENT), CONSTANT(DROPPED), CONSTANT(NO_HUB), CONSTANT(TOO_LARGE),
    CONSTANT(RECORD_TEXT), CONSTANT(RECORD_FIELDS), CONSTANT(RECORD_EXCEPTION), CONSTANT(RECORD_SPILLED),
    CONSTANT(RECORD_CUT), CONSTANT(RECORD_NOTICE), CONSTANT(RECORD_VIA_LOGGING), CONSTANT(RECORD_FROM_SINK),
    CONSTANT(RECORD_ECHO), CONSTANT(RECORD_POINT),
    CONSTANT(STYLE_TEXT), CONSTANT(STYLE_COLOR), CONSTANT(STYLE_JSON), CONSTANT(STYLE_TRITON),
    CONSTANT(STYLE_TRITON_ISO8601), CONSTANT(STYLE_MSGPACK), CONSTANT(STYLE_METRICS), CONSTANT(STYLE_RELAY),
};

static bool fill(PyObject *module) {
#define INTERN(name) if (!(pb_names.name = PyUnicode_InternFromString(#name))) return false;
    PB_NAMES(INTERN)
    PyTypeObject *types[] = {&pb_mapping_type, &pb_claim_type, &pb_mutex_type, &pb_futex_type,  &pb_frames_type,
                             &pb_control_type, &pb_link_type,  &pb_route_type, &pb_logger_type, &pb_drain_type};
    for (size_t i = 0; i < sizeof types / sizeof *types; i++)
        if (PyModule_AddType(module, types[i]) < 0) return false;
    for (size_t i = 0; i < sizeof constants / sizeof *constants; i++)
        if (PyModule_AddIntConstant(module, constants[i].name, constants[i].value) < 0) return false;
    pb_context_var = PyContextVar_New("pbbackend.context", Py_None);
    return PyModule_AddObjectRef(module, "context_var", pb_context_var) == 0;
}

PyMODINIT_FUNC PyInit_native(void) {
    pb_pid = getpid();
    if (!pb_number_init() || pthread_atfork(NULL, NULL, after_fork_in_child)) return PyErr_NoMemory();
    PyObject *module = PyModule_Create(&definition);
    if (module && !fill(module)) Py_CLEAR(module);
    return module;
}
