#include "log/py_caller.h"

static PyObject *logging_file, *importlib, *bootstrap;

struct pb_clock pb_clock;

static bool note_clock(void) {
    static const PyMethodDef none;
    PyObject *clock = PyImport_ImportModule("time");
    if (clock) Py_SETREF(clock, PyObject_GetAttrString(clock, PY_VERSION_HEX < 0x030D0000 ? "time" : "time_ns"));
    if (!clock) return false;
    pb_clock.definition = PyCFunction_Check(clock) ? ((PyCFunctionObject *)clock)->m_ml : &none;
    pb_clock.function = pb_clock.definition->ml_meth;
    return true; /* The reference is kept, for the definition's sake. */
}

bool pb_caller_init(void) {
    if (!note_clock()) return false;
    logging_file = PyObject_GetAttrString(pb_logging, "__file__");
    if (!logging_file) PyErr_Clear(), logging_file = PyUnicode_FromString("<frozen logging>");
    return logging_file && (importlib = PyUnicode_FromString("importlib")) &&
           (bootstrap = PyUnicode_FromString("_bootstrap"));
}

static bool is_internal(PyObject *file) {
    return file == logging_file || PyUnicode_Compare(file, logging_file) == 0 ||
           (PyUnicode_Contains(file, importlib) > 0 && PyUnicode_Contains(file, bootstrap) > 0);
}

static pb_site_key key_of(const pb_caller *caller, PyFrameObject *frame, PyCodeObject *code) {
    return (pb_site_key){(PyObject *)code, caller->name, caller->route, PyFrame_GetLasti(frame), caller->level};
}

pb_call_site *pb_caller_site_slowly(const pb_caller *caller) {
    PyFrameObject *frame = (PyFrameObject *)Py_XNewRef((PyObject *)PyEval_GetFrame());
    pb_call_site *site = NULL;
    if (!frame) { /* Called straight from C, as by atexit. */
        pb_site_key key = {Py_None, caller->name, caller->route, 0, caller->level};
        site = pb_site_find(&key);
        return site ? site : pb_site_add(&key, pb_names.unknown, 0, pb_names.unknown, caller->message);
    }
    for (int left = caller->stack_level;;) {
        PyCodeObject *code = PyFrame_GetCode(frame);
        Py_DECREF(code); /* The frame keeps it. */
        pb_site_key key = key_of(caller, frame, code);
        if (left <= 1 && (site = pb_site_find(&key))) break;
        bool counts = !caller->skips_logging || !is_internal(code->co_filename);
        PyFrameObject *outer = counts && left-- <= 1 ? NULL : PyFrame_GetBack(frame);
        if (!outer) {
            site = pb_site_find(&key);
            if (!site)
                site = pb_site_add(&key, code->co_filename, PyFrame_GetLineNumber(frame), code->co_name,
                                   caller->message);
            break;
        }
        Py_SETREF(frame, outer);
    }
    Py_DECREF(frame);
    return site;
}
