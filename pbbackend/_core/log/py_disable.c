#include "log/py_disable.h"

struct pb_disable pb_disable = {.level = LONG_MIN};

bool pb_disable_init(PyObject *logging) {
    PyObject *logger_class = PyObject_GetAttrString(logging, "Logger");
    pb_disable.manager = logger_class ? PyObject_GetAttrString(logger_class, "manager") : NULL;
    Py_XDECREF(logger_class);
    return pb_disable.manager && (pb_disable.attributes = PyObject_GenericGetDict(pb_disable.manager, NULL)) &&
           pb_watch_dict(pb_disable.attributes, pb_disable.attributes);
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
