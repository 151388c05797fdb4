/* Mutex and Futex: a pb_lock and a pb_cond at an offset in a Mapping. */
#include "ipc/py_sync.h"

#include <math.h>
#include <structmember.h>

#include "ipc/cond.h"
#include "ipc/lock.h"
#include "ipc/py_mapping.h"

typedef struct {
    PyObject_HEAD
    PyObject *mapping;
    union {
        pb_lock *lock;
        pb_cond *cond;
    };
    char owner_died;
    bool pinned; /* Holds a reference to itself, which keeps a held lock mapped. */
} primitive;

static primitive *primitive_new(PyTypeObject *type, PyObject *mapping, Py_ssize_t offset) {
    void *at = pb_mapping_at(mapping, offset, sizeof(pb_lock), NULL);
    primitive *self = at ? (primitive *)type->tp_alloc(type, 0) : NULL;
    if (self) self->mapping = Py_NewRef(mapping), self->lock = at;
    return self;
}

static void primitive_dealloc(PyObject *self) {
    Py_XDECREF(((primitive *)self)->mapping);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *mutex_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *mapping;
    Py_ssize_t offset;
    int create;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "On$p", (char *[]){"mapping", "offset", "create", NULL}, &mapping,
                                     &offset, &create))
        return NULL;
    primitive *self = primitive_new(type, mapping, offset);
    int error = self && create ? pb_lock_init(self->lock) : 0;
    if (!error) return (PyObject *)self;
    Py_DECREF(self);
    return pb_raise_errno(error);
}

static PyObject *acquire(primitive *self, double timeout_s) {
    int64_t start_ns = pb_now_ns(CLOCK_MONOTONIC);
    int error = pb_lock_acquire(self->lock, 0);
    while (error == ETIMEDOUT) {
        int64_t slice_ns = pb_slice_ns(timeout_s - (double)(pb_now_ns(CLOCK_MONOTONIC) - start_ns) / 1e9);
        if (!slice_ns) Py_RETURN_FALSE;
        if (PyErr_CheckSignals() < 0) return NULL;
        Py_BEGIN_ALLOW_THREADS
        error = pb_lock_acquire(self->lock, slice_ns);
        Py_END_ALLOW_THREADS
    }
    if (error == EDEADLK) return PyErr_Format(PyExc_RuntimeError, "this thread already holds the lock");
    if (error && error != EOWNERDEAD) return pb_raise_errno(error);
    self->owner_died = error == EOWNERDEAD;
    if (!self->pinned) Py_INCREF(self);
    self->pinned = true;
    Py_RETURN_TRUE;
}

static PyObject *mutex_acquire(primitive *self, PyObject *args, PyObject *keywords) {
    PyObject *timeout = Py_None;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "|$O", (char *[]){"timeout_s", NULL}, &timeout)) return NULL;
    double timeout_s = timeout == Py_None ? (double)INFINITY : PyFloat_AsDouble(timeout);
    return PyErr_Occurred() ? NULL : acquire(self, timeout_s);
}

static PyObject *mutex_enter(primitive *self, PyObject *Py_UNUSED(ignored)) {
    PyObject *acquired = acquire(self, (double)INFINITY);
    if (!acquired) return NULL;
    Py_DECREF(acquired);
    return Py_NewRef(self);
}

static bool release(primitive *self) {
    if (pb_lock_release(self->lock)) return false;
    bool was_pinned = self->pinned;
    self->pinned = false;
    if (was_pinned) Py_DECREF(self);
    return true;
}

static PyObject *mutex_release(primitive *self, PyObject *Py_UNUSED(ignored)) {
    return release(self) ? Py_NewRef(Py_None) : PyErr_Format(PyExc_RuntimeError, "this thread does not hold the lock");
}

/* A signal can end a Condition's wait before it has the lock back. That exception must not be replaced by ours. */
static PyObject *mutex_exit(primitive *self, PyObject *exception) {
    if (!PyTuple_GET_SIZE(exception) || PyTuple_GET_ITEM(exception, 0) == Py_None) return mutex_release(self, NULL);
    release(self);
    Py_RETURN_NONE;
}

PyTypeObject pb_mutex_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "pbbackend._core.native.Mutex",
    .tp_basicsize = sizeof(primitive),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = mutex_new,
    .tp_dealloc = primitive_dealloc,
    .tp_members = (PyMemberDef[]){{"owner_died", T_BOOL, offsetof(primitive, owner_died), 0, NULL}, {0}},
    .tp_methods =
        (PyMethodDef[]){
            PB_METHOD("acquire", mutex_acquire, METH_VARARGS | METH_KEYWORDS,
                      "acquire($self, /, *, timeout_s=None)\n--\n\nWaits for the lock. False if the time ran out."),
            PB_METHOD("release", mutex_release, METH_NOARGS, "Releases the lock, which this thread must hold."),
            PB_METHOD("__enter__", mutex_enter, METH_NOARGS, NULL),
            PB_METHOD("__exit__", mutex_exit, METH_VARARGS, NULL),
            {0},
        },
};

static PyObject *futex_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *mapping;
    Py_ssize_t offset;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "On", (char *[]){"mapping", "offset", NULL}, &mapping, &offset))
        return NULL;
    return (PyObject *)primitive_new(type, mapping, offset);
}

static PyObject *futex_ticket(primitive *self, PyObject *Py_UNUSED(ignored)) {
    return PyLong_FromUnsignedLong(pb_cond_ticket(self->cond));
}

static PyObject *futex_wait(primitive *self, PyObject *args) {
    unsigned ticket;
    double timeout_s;
    bool notified;
    if (!PyArg_ParseTuple(args, "Id", &ticket, &timeout_s)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    notified = pb_cond_wait(self->cond, ticket, pb_slice_ns(timeout_s));
    Py_END_ALLOW_THREADS
    return PyBool_FromLong(notified);
}

static PyObject *futex_notify(primitive *self, PyObject *Py_UNUSED(ignored)) {
    pb_cond_notify(self->cond);
    Py_RETURN_NONE;
}

PyTypeObject pb_futex_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "pbbackend._core.native.Futex",
    .tp_basicsize = sizeof(primitive),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = futex_new,
    .tp_dealloc = primitive_dealloc,
    .tp_methods =
        (PyMethodDef[]){
            PB_METHOD("ticket", futex_ticket, METH_NOARGS, NULL),
            PB_METHOD("wait", futex_wait, METH_VARARGS, NULL),
            PB_METHOD("notify", futex_notify, METH_NOARGS, NULL),
            {0},
        },
};
