/* Control: a hub's pb_control. No writer takes a lock, so one that is stopped holds nobody up. */
#include "log/py_control.h"

#include "ipc/clock.h"
#include "ipc/py_mapping.h"
#include "ipc/segment.h"

#define LOCK_WAIT_NS PB_MILLISECOND /* With the GIL held. Only a holder that is stopped keeps the lock for that long. */

static PyObject *control_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *mapping;
    int create;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "O$p", (char *[]){"mapping", "create", NULL}, &mapping, &create))
        return NULL;
    pb_control *shared = pb_mapping_at(mapping, sizeof(pb_segment_header), sizeof *shared, NULL);
    if (!shared) return NULL;
    int error = create ? pb_lock_init(&shared->lock) : 0;
    if (create && !error) error = pb_lock_init(&shared->levels_lock);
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
    atomic_fetch_add(&self->shared->level_epoch, 2);
    Py_RETURN_NONE;
}

/* A copy counts if the epoch was the same before and after it: only the levels that do not apply are written to. */
static PyObject *control_read_levels(pb_control_object *self, PyObject *Py_UNUSED(ignored)) {
    pb_control *shared = self->shared;
    for (;;) {
        uint32_t epoch = atomic_load(&shared->level_epoch), size = shared->levels[epoch & 1].size;
        if (size > PB_LEVELS_BYTES) return pb_raise_errno(EBADMSG);
        PyObject *packed = PyBytes_FromStringAndSize((const char *)shared->levels[epoch & 1].packed, size);
        atomic_thread_fence(memory_order_acquire); /* Pairs with the fence in control_write_levels. */
        if (!packed || epoch == atomic_load(&shared->level_epoch)) return packed;
        Py_DECREF(packed);
    }
}

/* One increment both makes the new levels apply and tells every writer. So a process that is killed in here has changed
 * everything or nothing. */
static PyObject *control_write_levels(pb_control_object *self, PyObject *args) {
    const uint8_t *data;
    Py_ssize_t size;
    unsigned epoch;
    if (!PyArg_ParseTuple(args, "y#I", &data, &size, &epoch)) return NULL;
    if (size > PB_LEVELS_BYTES) return pb_raise_errno(E2BIG);
    pb_control *shared = self->shared;
    int error = pb_lock_acquire(&shared->levels_lock, LOCK_WAIT_NS);
    if (error && error != EOWNERDEAD) Py_RETURN_FALSE;
    bool is_current = epoch == atomic_load(&shared->level_epoch);
    if (is_current) {
        pb_levels *next = &shared->levels[~epoch & 1];
        atomic_thread_fence(memory_order_release);
        memcpy(next->packed, data, (size_t)size);
        next->size = (uint32_t)size;
        atomic_fetch_add(&shared->level_epoch, 1);
    }
    pb_lock_release(&shared->levels_lock);
    return PyBool_FromLong(is_current);
}

static PyObject *control_ask_flush(pb_control_object *self, PyObject *Py_UNUSED(ignored)) {
    uint64_t number = atomic_fetch_add(&self->shared->flushes_asked, 1) + 1;
    pb_wake_hub(self->shared);
    return PyLong_FromUnsignedLongLong(number);
}

static PyObject *control_answer_flushes(pb_control_object *self, PyObject *args) {
    unsigned long long number, outcome;
    if (!PyArg_ParseTuple(args, "KK", &number, &outcome)) return NULL;
    atomic_store(&self->shared->flush_outcome, outcome);
    atomic_store(&self->shared->flushes_answered, number);
    Py_RETURN_NONE;
}

static PyObject *control_flushes(pb_control_object *self, PyObject *Py_UNUSED(ignored)) {
    unsigned long long answered = atomic_load(&self->shared->flushes_answered);
    return Py_BuildValue("KKK", (unsigned long long)atomic_load(&self->shared->flushes_asked), answered,
                         (unsigned long long)atomic_load(&self->shared->flush_outcome));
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
            PB_METHOD("ask_flush", control_ask_flush, METH_NOARGS, NULL),
            PB_METHOD("answer_flushes", control_answer_flushes, METH_VARARGS, NULL),
            PB_METHOD("flushes", control_flushes, METH_NOARGS, NULL),
            PB_METHOD("succeed", control_succeed, METH_VARARGS, NULL),
            PB_METHOD("partner_id", control_partner_id, METH_NOARGS, NULL),
            PB_METHOD("journal_span", control_journal_span, METH_NOARGS, NULL),
            PB_METHOD("release_journal", control_release_journal, METH_VARARGS, NULL),
            {0},
        },
};
