#include "log/py_disable.h"

struct pb_disable pb_disable = {.level = LONG_MIN, .changes = 1};

#if PY_VERSION_HEX < 0x030C0000
static bool watch(PyObject *Py_UNUSED(attributes)) { return true; }
#else
static int count_change(PyDict_WatchEvent Py_UNUSED(event), PyObject *Py_UNUSED(attributes), PyObject *Py_UNUSED(key),
                        PyObject *Py_UNUSED(value)) {
    pb_disable.changes++;
    return 0;
}

static bool watch(PyObject *attributes) {
    int watcher = PyDict_AddWatcher(count_change);
    return watcher >= 0 && PyDict_Watch(watcher, attributes) == 0;
}
#endif

bool pb_disable_init(PyObject *logging) {
    PyObject *logger_class = PyObject_GetAttrString(logging, "Logger");
    pb_disable.manager = logger_class ? PyObject_GetAttrString(logger_class, "manager") : NULL;
    Py_XDECREF(logger_class);
    return pb_disable.manager && (pb_disable.attributes = PyObject_GenericGetDict(pb_disable.manager, NULL)) &&
           watch(pb_disable.attributes);
}

int pb_disable_allows_slowly(int level, PyObject *logger_name) {
    uint64_t change = PB_MANAGER_CHANGE;
    if (change != pb_disable.seen_change) {
        PyObject *number = PyObject_GetAttrString(pb_disable.manager, "disable");
        long disabled = number ? PyLong_AsLong(number) : -1;
        Py_XDECREF(number);
        if (PyErr_Occurred()) return -1;
        pb_disable.level = disabled ? disabled : LONG_MIN;
        pb_disable.seen_change = change;
    }
    /* These two loggers carry what a process prints, which `logging.disable` does not silence. */
    return level > pb_disable.level || PyUnicode_CompareWithASCIIString(logger_name, "stdout") == 0 ||
           PyUnicode_CompareWithASCIIString(logger_name, "stderr") == 0;
}
