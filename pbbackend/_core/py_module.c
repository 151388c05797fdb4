/* The module pbbackend._core.native. Its contracts are in native.pyi. */
#include "ipc/py_claim.h"
#include "ipc/py_frames.h"
#include "ipc/py_mapping.h"
#include "ipc/py_sync.h"
#include "ipc/py_timings.h"
#include "ipc/segment.h"
#include "log/calendar.h"
#include "log/number.h"
#include "log/point.h"
#include "log/py_caller.h"
#include "log/py_control.h"
#include "log/py_draft.h"
#include "log/py_drain.h"
#include "log/py_emit.h"
#include "log/py_forward.h"
#include "log/py_line.h"
#include "log/py_json_lines.h"
#include "log/py_logger.h"
#include "log/py_origin.h"
#include "log/py_route_type.h"
#include "log/py_sigterm.h"
#include "log/repr.h"
#include "log/py_stdlib.h"
#include "log/py_watch.h"

/* Runs for a fork from C too, which os.register_at_fork would miss. */
static void after_fork_in_child(void) {
    pb_process_reset_in_child();
    pb_claims_close_in_child();
}

static PyObject *time_of_record(PyObject *Py_UNUSED(module), PyObject *args) {
    double created_s, msecs;
    if (!PyArg_ParseTuple(args, "dd", &created_s, &msecs)) return NULL;
    if (!(created_s >= 0 && created_s < 9e9)) return PyErr_Format(PyExc_ValueError, "the time is out of range");
    return PyLong_FromLongLong(pb_time_of_record(created_s, msecs));
}

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "pbbackend._core.native",
    .m_size = -1,
    .m_methods =
        (PyMethodDef[]){
            PB_METHOD("time_of_record", time_of_record, METH_VARARGS, NULL),
            PB_METHOD("encode_point_file", pb_encode_point_file, METH_VARARGS, NULL),
            PB_METHOD("encode_record", pb_encode_record, METH_VARARGS, NULL),
            PB_METHOD("levels_changed", pb_levels_changed, METH_NOARGS, NULL),
            PB_METHOD("mark_hub_thread", pb_mark_hub_thread, METH_VARARGS, NULL),
            PB_METHOD("origin", pb_origin_function, METH_O, NULL),
            PB_METHOD("set_origin_source", pb_set_origin_source, METH_O, NULL),
            PB_METHOD("type_version", pb_type_version_of, METH_O, NULL),
            PB_METHOD("set_record_class", pb_set_record_class, METH_VARARGS, NULL),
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
    CONSTANT(LAYOUT_VERSION), CONSTANT(WRITER_OVERHEAD), CONSTANT(MAX_SLOTS), CONSTANT(DIGEST_BYTES),
    CONSTANT(MAX_FILES), CONSTANT(JOURNAL_BYTES),
    CONSTANT(SENT), CONSTANT(DROPPED), CONSTANT(NO_HUB), CONSTANT(TOO_LARGE),
    CONSTANT(KIND_LOG), CONSTANT(KIND_NOTICE), CONSTANT(KIND_POINT),
    CONSTANT(RECORD_CUT), CONSTANT(RECORD_VIA_LOGGING), CONSTANT(RECORD_FROM_SINK), CONSTANT(RECORD_ECHO),
    CONSTANT(RECORD_SHOWN), CONSTANT(MAX_SHOWN),
};

static bool fill(PyObject *module) {
    PyTypeObject *types[] = {&pb_mapping_type, &pb_claim_type, &pb_mutex_type, &pb_futex_type, &pb_frames_type,
                             &pb_control_type, &pb_connection_type, &pb_route_type, &pb_logger_type, &pb_drain_type,
                             &pb_watch_type, &pb_line_format_type, &pb_timings_type};
    for (size_t i = 0; i < sizeof types / sizeof *types; i++)
        if (PyModule_AddType(module, types[i]) < 0) return false;
    for (size_t i = 0; i < sizeof constants / sizeof *constants; i++)
        if (PyModule_AddIntConstant(module, constants[i].name, constants[i].value) < 0) return false;
    if (PyModule_AddFunctions(module, pb_sigterm_functions) < 0) return false;
    if (PyModule_AddFunctions(module, pb_stdlib_functions) < 0) return false;
    if (PyModule_AddFunctions(module, pb_json_lines_functions) < 0) return false;
    return PyModule_AddObjectRef(module, "context_var", pb_context_var) == 0;
}

/* It only reads a table, so it needs no GIL. */
static bool is_printable(uint32_t character) { return Py_UNICODE_ISPRINTABLE(character); }

PyMODINIT_FUNC PyInit_native(void) {
    pb_repr_init(is_printable);
    if (!pb_process_init() || !pb_caller_init()) return NULL;
    if (!pb_number_init() || pthread_atfork(NULL, NULL, after_fork_in_child)) return PyErr_NoMemory();
    PyObject *module = PyModule_Create(&definition);
    if (module && !fill(module)) Py_CLEAR(module);
    return module;
}
