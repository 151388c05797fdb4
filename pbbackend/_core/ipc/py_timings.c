/* Timings: a histogram of seconds. In Python, counting a pool's call takes 3% of an empty one. */
#include "ipc/py_timings.h"

#define MAX_BUCKETS 64

typedef struct {
    PyObject_HEAD
    Py_ssize_t size;
    double sum_s, bounds_s[MAX_BUCKETS];
    unsigned long long counts[MAX_BUCKETS];
} timings;

static PyObject *timings_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *bounds;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "O!", (char *[]){"bounds_s", NULL}, &PyTuple_Type, &bounds))
        return NULL;
    Py_ssize_t size = PyTuple_GET_SIZE(bounds);
    if (size < 1 || size > MAX_BUCKETS) return PyErr_Format(PyExc_ValueError, "expected 1 to %d bounds", MAX_BUCKETS);
    timings *self = (timings *)type->tp_alloc(type, 0);
    for (Py_ssize_t i = 0; self && i < size; i++) {
        self->bounds_s[self->size++] = PyFloat_AsDouble(PyTuple_GET_ITEM(bounds, i));
        if (PyErr_Occurred()) Py_CLEAR(self);
    }
    return (PyObject *)self;
}

/* From the start, since short times are the ones that must be counted quickly. */
static PyObject *count(timings *self, double seconds) {
    Py_ssize_t bucket = 0;
    while (bucket < self->size - 1 && seconds > self->bounds_s[bucket]) bucket++;
    self->counts[bucket]++;
    self->sum_s += seconds;
    Py_RETURN_NONE;
}

static PyObject *timings_add(timings *self, PyObject *argument) {
    double seconds = PyFloat_AsDouble(argument);
    return seconds == -1 && PyErr_Occurred() ? NULL : count(self, seconds);
}

static PyObject *timings_add_since(timings *self, PyObject *argument) {
    double start_s = PyFloat_AsDouble(argument);
    if (start_s == -1 && PyErr_Occurred()) return NULL;
    return count(self, (double)pb_now_ns(CLOCK_MONOTONIC) / (double)PB_SECOND - start_s);
}

static PyObject *timings_read(timings *self, PyObject *Py_UNUSED(ignored)) {
    PyObject *counts = PyTuple_New(self->size);
    for (Py_ssize_t i = 0; counts && i < self->size; i++) {
        PyObject *each = PyLong_FromUnsignedLongLong(self->counts[i]);
        if (each)
            PyTuple_SET_ITEM(counts, i, each);
        else
            Py_CLEAR(counts);
    }
    return counts ? Py_BuildValue("Nd", counts, self->sum_s) : NULL;
}

PyTypeObject pb_timings_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "pbbackend._core.native.Timings",
    .tp_basicsize = sizeof(timings),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = timings_new,
    .tp_methods =
        (PyMethodDef[]){
            PB_METHOD("add", timings_add, METH_O, NULL),
            PB_METHOD("add_since", timings_add_since, METH_O, NULL),
            PB_METHOD("read", timings_read, METH_NOARGS, NULL),
            {0},
        },
};
