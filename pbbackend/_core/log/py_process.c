#include "log/py_process.h"

#include "log/py_disable.h"
#include "log/record_layout.h"

struct pb_names pb_names;
PyObject *pb_context_var, *pb_logging, *pb_mapping_class;
uint64_t pb_fork_count, pb_local_epoch = 1;
pid_t pb_pid;
_Thread_local pb_thread_state pb_thread;

bool pb_process_init(void) {
    pb_pid = getpid();
#define INTERN(name) if (!(pb_names.name = PyUnicode_InternFromString(#name))) return false;
    PB_NAMES(INTERN)
    PyObject *abc = PyImport_ImportModule("collections.abc");
    pb_mapping_class = abc ? PyObject_GetAttrString(abc, "Mapping") : NULL;
    Py_XDECREF(abc);
    return pb_mapping_class && (pb_context_var = PyContextVar_New("pbbackend.context", Py_None)) &&
           (pb_logging = PyImport_ImportModule("logging")) && pb_disable_init(pb_logging);
}

void pb_process_reset_in_child(void) {
    pb_fork_count++;
    pb_local_epoch++;
    pb_pid = getpid();
    pb_thread = (pb_thread_state){0};
}

PyObject *pb_mark_hub_thread(PyObject *Py_UNUSED(module), PyObject *args) {
    if (!PyArg_ParseTuple(args, "I", &pb_thread.record_flags)) return NULL;
    pb_thread.record_flags &= PB_HISTORY_FLAGS;
    pb_thread.never_waits = true;
    Py_RETURN_NONE;
}

PyObject *pb_levels_changed(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored)) {
    pb_local_epoch++;
    Py_RETURN_NONE;
}
