#include "log/py_watch.h"

#define NEVER UINT64_MAX /* No dictionary has this version. */

#if PY_VERSION_HEX < 0x030C0000
bool pb_watch_dict(PyObject *Py_UNUSED(dict), PyObject *Py_UNUSED(keys)) { return true; }

unsigned pb_type_version(PyTypeObject *type) {
    static PyObject *name;
    if (!name) name = PyUnicode_InternFromString("__init__");
    PyObject *found = name ? PyObject_GetAttr((PyObject *)type, name) : NULL; /* A lookup gives the type a version. */
    if (!found) PyErr_Clear();
    Py_XDECREF(found);
    return type->tp_version_tag;
}
#else
uint64_t pb_dict_changes = 1;

static PyObject *watched_names;

/* One count serves all, so a handler that counts its records in an attribute must not raise it. */
static int count_change(PyDict_WatchEvent event, PyObject *Py_UNUSED(dict), PyObject *key, PyObject *Py_UNUSED(value)) {
    bool is_unwatched =
        event == PyDict_EVENT_MODIFIED && PyUnicode_CheckExact(key) && !PySet_Contains(watched_names, key);
    pb_dict_changes += !is_unwatched;
    return 0;
}

/* From Python 3.13 on, an object's dictionary may share its values with the object, and 3.13.0 then sets attributes
 * without telling any watcher. A key that is no str ends the sharing, and refilling makes look-ups quick again. */
static bool stop_sharing(PyObject *dict) {
    if (PY_VERSION_HEX < 0x030D0000 || !((PyDictObject *)dict)->ma_values) return true;
    PyObject *copy = PyDict_Copy(dict);
    bool is_done = copy && PyDict_SetItem(dict, Py_None, Py_None) == 0;
    if (is_done) PyDict_Clear(dict);
    is_done = is_done && PyDict_Update(dict, copy) == 0;
    Py_XDECREF(copy);
    return is_done;
}

bool pb_watch_dict(PyObject *dict, PyObject *keys) {
    static int watcher = -1;
    if (!stop_sharing(dict)) return false;
    if (!watched_names && !(watched_names = PySet_New(NULL))) return false;
    PyObject *key;
    for (Py_ssize_t at = 0; PyDict_Next(keys, &at, &key, NULL);)
        if (PyUnicode_CheckExact(key) && PySet_Add(watched_names, key) < 0) return false;
    if (watcher < 0) watcher = PyDict_AddWatcher(count_change);
    return watcher >= 0 && PyDict_Watch(watcher, dict) == 0;
}

unsigned pb_type_version(PyTypeObject *type) {
    return PyUnstable_Type_AssignVersionTag(type) ? type->tp_version_tag : 0;
}
#endif

PyObject *pb_type_version_of(PyObject *Py_UNUSED(module), PyObject *object) {
    return PyLong_FromUnsignedLong(pb_type_version(Py_TYPE(object)));
}

/* `was` maps each watched key to its value, or to Ellipsis if it must be absent. The key Ellipsis gives the size. */
bool pb_watch_compare(pb_watched *dict) {
    PyObject *key, *value;
    for (Py_ssize_t at = 0; PyDict_Next(dict->was, &at, &key, &value);) {
        if (key == Py_Ellipsis) {
            if (!PyLong_CheckExact(value) || PyLong_AsSsize_t(value) != PyDict_GET_SIZE(dict->subject)) return false;
            continue;
        }
        PyObject *found = PyDict_GetItem(dict->subject, key);
        if ((found ? found : Py_Ellipsis) != value) return false;
    }
    dict->version = PB_DICT_VERSION(dict->subject);
    return true;
}

static PyObject *watch_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *groups[3];
    if (!PyArg_ParseTuple(args, "O!O!O!", &PyTuple_Type, &groups[0], &PyTuple_Type, &groups[1], &PyTuple_Type,
                          &groups[2]))
        return NULL;
    Py_ssize_t dicts = PyTuple_GET_SIZE(groups[0]), lists = PyTuple_GET_SIZE(groups[1]);
    Py_ssize_t count = dicts + lists + PyTuple_GET_SIZE(groups[2]);
    pb_watch *self = (pb_watch *)type->tp_alloc(type, count);
    if (!self) return NULL;
    self->given = Py_NewRef(args);
    self->lists = self->entries + dicts, self->objects = self->lists + lists, self->end = self->entries + count;
    bool is_valid = true;
    for (Py_ssize_t i = 0; is_valid && i < count; i++) {
        pb_watched *each = &self->entries[i];
        int group = (i >= dicts) + (i >= dicts + lists);
        PyObject *pair = PyTuple_GET_ITEM(groups[group], i - (group > 0 ? dicts : 0) - (group > 1 ? lists : 0));
        unsigned version = 0;
        if (!PyTuple_Check(pair))
            is_valid = PyErr_Format(PyExc_TypeError, "expected pairs");
        else if (group == 0)
            is_valid = PyArg_ParseTuple(pair, "O!O!", &PyDict_Type, &each->subject, &PyDict_Type, &each->was) &&
                       pb_watch_dict(each->subject, each->was);
        else if (group == 1)
            is_valid = PyArg_ParseTuple(pair, "O!O!", &PyList_Type, &each->subject, &PyTuple_Type, &each->was);
        else
            is_valid = PyArg_ParseTuple(pair, "OI", &each->subject, &version);
        each->version = group == 2 ? version : NEVER;
    }
    if (!is_valid) Py_CLEAR(self);
    return (PyObject *)self;
}

static void watch_dealloc(PyObject *self) {
    Py_DECREF(((pb_watch *)self)->given);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *watch_holds(pb_watch *self, PyObject *Py_UNUSED(ignored)) {
    return PyBool_FromLong(pb_watch_holds(self));
}

PyTypeObject pb_watch_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "pbbackend._core.native.Watch",
    .tp_basicsize = sizeof(pb_watch),
    .tp_itemsize = sizeof(pb_watched),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = watch_new,
    .tp_dealloc = watch_dealloc,
    .tp_methods = (PyMethodDef[]){PB_METHOD("holds", watch_holds, METH_NOARGS, NULL), {0}},
};
