/* Control: a hub's pb_control. No writer takes a lock, so one that is stopped holds nobody up. */
#include "log/py_control.h"

#include <sched.h>

#include "ipc/py_mapping.h"
#include "ipc/segment.h"

#define READ_ATTEMPTS 100

static PyObject *control_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *mapping;
    int create;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "O$p", (char *[]){"mapping", "create", NULL}, &mapping, &create))
        return NULL;
    pb_control *shared = pb_mapping_at(mapping, sizeof(pb_segment_header), sizeof *shared, NULL);
    if (!shared) return NULL;
    int error = create ? pb_lock_init(&shared->lock) : 0;
    if (error) return pb_raise_errno(error);
    pb_control_object *self = (pb_control_object *)type->tp_alloc(type, 0);
    if (self) self->mapping = Py_NewRef(mapping), self->shared = shared;
    return (PyObject *)self;
}

static void control_dealloc(PyObject *self) {
    Py_DECREF(((pb_control_object *)self)->mapping);
    Py_TYPE(self)->tp_free(self);
}

/* The writer marks its slot and then reads `closed`; the hub sets `closed` and then reads the slots. So either the
 * hub's last pass sees the ring, or the writer sees that it is too late. */
bool pb_control_enter(pb_control_object *self, uint32_t slot) {
    pb_control *shared = self->shared;
    if (!atomic_load(&shared->closed)) {
        atomic_fetch_add(&shared->slots[slot].generation, 1);
        atomic_store(&shared->slots[slot].pid, (uint32_t)getpid());
        uint32_t count = atomic_load(&shared->slot_count);
        while (count <= slot && !atomic_compare_exchange_weak(&shared->slot_count, &count, slot + 1)) continue;
        uint32_t was_in_use = atomic_exchange(&shared->slots[slot].in_use, 1);
        if (!atomic_load(&shared->closed)) return true;
        atomic_store(&shared->slots[slot].in_use, was_in_use);
    }
    pb_raise_errno(EPIPE);
    return false;
}

static PyObject *control_close(pb_control_object *self, PyObject *Py_UNUSED(ignored)) {
    atomic_store(&self->shared->closed, 1);
    atomic_fetch_add(&self->shared->level_epoch, 1);
    Py_RETURN_NONE;
}

/* A copy counts if the version was even, and the same, before and after it. */
static PyObject *control_read_levels(pb_control_object *self, PyObject *Py_UNUSED(ignored)) {
    pb_control *shared = self->shared;
    for (int attempt = 0; attempt < READ_ATTEMPTS; attempt++, sched_yield()) {
        uint32_t version = atomic_load(&shared->levels_version), size = shared->levels_size;
        if (size > PB_LEVELS_BYTES) return pb_raise_errno(EBADMSG);
        PyObject *packed = PyBytes_FromStringAndSize((const char *)shared->levels, size);
        atomic_thread_fence(memory_order_acquire); /* Pairs with the fence in control_write_levels. */
        if (!packed || (!(version & 1) && version == atomic_load(&shared->levels_version))) return packed;
        Py_DECREF(packed);
    }
    return pb_raise_errno(EAGAIN); /* The hub stopped half way. If it goes on, the epoch makes callers ask again. */
}

/* Only the hub's process writes, and the GIL keeps its threads apart. */
static PyObject *control_write_levels(pb_control_object *self, PyObject *args) {
    const uint8_t *data;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "y#", &data, &size)) return NULL;
    if (size > PB_LEVELS_BYTES) return pb_raise_errno(E2BIG);
    pb_control *shared = self->shared;
    uint32_t version = atomic_fetch_or(&shared->levels_version, 1) | 1;
    atomic_thread_fence(memory_order_release);
    memcpy(shared->levels, data, (size_t)size);
    shared->levels_size = (uint32_t)size;
    atomic_store(&shared->levels_version, version + 1);
    atomic_fetch_add(&shared->level_epoch, 1);
    Py_RETURN_NONE;
}

static PyObject *control_level_epoch(pb_control_object *self, PyObject *Py_UNUSED(ignored)) {
    return PyLong_FromUnsignedLong(atomic_load(&self->shared->level_epoch));
}

static PyObject *control_is_closed(pb_control_object *self, PyObject *Py_UNUSED(ignored)) {
    return PyBool_FromLong(atomic_load(&self->shared->closed));
}

static PyObject *control_has_ring(pb_control_object *self, PyObject *argument) {
    size_t slot = PyLong_AsSize_t(argument);
    if (PyErr_Occurred()) return NULL;
    return PyBool_FromLong(slot < PB_MAX_SLOTS && atomic_load(&self->shared->slots[slot].in_use));
}

static PyObject *control_succeed(pb_control_object *self, PyObject *args) {
    pb_control_object *predecessor;
    unsigned long long predecessor_id, own_id;
    if (!PyArg_ParseTuple(args, "O!KK", &pb_control_type, &predecessor, &predecessor_id, &own_id)) return NULL;
    atomic_store(&self->shared->predecessor, predecessor_id);
    atomic_store(&predecessor->shared->successor, own_id);
    Py_RETURN_NONE;
}

static PyObject *control_partner_id(pb_control_object *self, PyObject *Py_UNUSED(ignored)) {
    return PyLong_FromUnsignedLongLong(pb_partner_id(self->shared));
}

static PyObject *control_journal_span(pb_control_object *self, PyObject *Py_UNUSED(ignored)) {
    return Py_BuildValue("KK", (unsigned long long)atomic_load(&self->shared->journal_start),
                         (unsigned long long)pb_journal_end(self->shared));
}

static PyObject *control_release_journal(pb_control_object *self, PyObject *args) {
    unsigned long long pos;
    if (!PyArg_ParseTuple(args, "K", &pos)) return NULL;
    if (pos > atomic_load(&self->shared->journal_start)) atomic_store(&self->shared->journal_start, pos);
    Py_RETURN_NONE;
}

PyTypeObject pb_control_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "pbbackend._core.native.Control",
    .tp_basicsize = sizeof(pb_control_object),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = control_new,
    .tp_dealloc = control_dealloc,
    .tp_methods =
        (PyMethodDef[]){
            PB_METHOD("close", control_close, METH_NOARGS, NULL),
            PB_METHOD("is_closed", control_is_closed, METH_NOARGS, NULL),
            PB_METHOD("has_ring", control_has_ring, METH_O, NULL),
            PB_METHOD("level_epoch", control_level_epoch, METH_NOARGS, NULL),
            PB_METHOD("read_levels", control_read_levels, METH_NOARGS, NULL),
            PB_METHOD("write_levels", control_write_levels, METH_VARARGS, NULL),
            PB_METHOD("succeed", control_succeed, METH_VARARGS, NULL),
            PB_METHOD("partner_id", control_partner_id, METH_NOARGS, NULL),
            PB_METHOD("journal_span", control_journal_span, METH_NOARGS, NULL),
            PB_METHOD("release_journal", control_release_journal, METH_VARARGS, NULL),
            {0},
        },
};
