/* Watch: some of Python's state as it was, and whether it has changed since. Asking costs a few loads.
 *
 * It lets the log call keep an answer that depends on `logging`, which any code may change without telling anyone. */
#pragma once

#include "ipc/py_common.h"

#if PY_VERSION_HEX < 0x030C0000
#define PB_DICT_VERSION(dict) (((PyDictObject *)(dict))->ma_version_tag)
#else
extern uint64_t pb_dict_changes; /* Of all watched dictionaries together. */
#define PB_DICT_VERSION(dict) ((void)(dict), pb_dict_changes)
#endif

typedef struct {
    PyObject *subject;
    PyObject *was;    /* Borrowed, as is `subject`. A dictionary's or a list's expected contents. */
    uint64_t version; /* Of a dictionary when it was last compared, or of an object's type. */
} pb_watched;

typedef struct {
    PyObject_VAR_HEAD
    PyObject *given;                                /* Owns what the entries borrow. */
    pb_watched *lists, *objects, *end, entries[];   /* The dictionaries come first. */
} pb_watch;

extern PyTypeObject pb_watch_type;

/* Compares a dictionary whose version has moved on, which any change to it does. Runs no Python. */
bool pb_watch_compare(pb_watched *dict);

/* False once a dictionary's value, a list's member or an attribute of a type has been replaced. */
static inline bool pb_watch_holds(pb_watch *watch) {
    pb_watched *each = watch->entries;
    for (; each < watch->lists; each++)
        if (PB_DICT_VERSION(each->subject) != each->version && !pb_watch_compare(each)) return false;
    for (; each < watch->objects; each++) {
        Py_ssize_t size = PyList_GET_SIZE(each->subject);
        if (size != PyTuple_GET_SIZE(each->was)) return false;
        while (size--)
            if (PyList_GET_ITEM(each->subject, size) != PyTuple_GET_ITEM(each->was, size)) return false;
    }
    for (; each < watch->end; each++)
        if (Py_TYPE(each->subject)->tp_version_tag != each->version) return false;
    return true;
}

/* Makes PB_DICT_VERSION follow at least those keys of `dict` that the dictionary `keys` has. False with an exception. */
bool pb_watch_dict(PyObject *dict, PyObject *keys);

/* A number that no type has again once an attribute of this one, or of a base, is set. 0 if there is none to give. */
unsigned pb_type_version(PyTypeObject *type);

/* The same as a function of the module. */
PyObject *pb_type_version_of(PyObject *module, PyObject *object);
