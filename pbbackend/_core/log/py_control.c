/* Control: a hub's pb_control. Each locked section runs whole without the GIL, so no signal handler, finalizer or
 * fork can come inside one. None leaves state that its holder's death would break, so EOWNERDEAD needs no repair. */
#include "log/py_control.h"

#include "ipc/py_mapping.h"
#include "ipc/segment.h"

#define LOCK_TIMEOUT_NS (2 * PB_SECOND) /* Sections take microseconds: past this, the holder is stopped. */

typedef int section(pb_control *shared, void *argument);

static bool run_locked(pb_control_object *self, section *run, void *argument) {
    int error;
    Py_BEGIN_ALLOW_THREADS
    error = pb_lock_acquire(&self->shared->lock, LOCK_TIMEOUT_NS);
    if (!error || error == EOWNERDEAD) {
        error = run(self->shared, argument);
        pb_lock_release(&self->shared->lock);
    }
    Py_END_ALLOW_THREADS
    if (error) pb_raise_errno(error);
    return !error;
}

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

static int enter(pb_control *shared, void *argument) {
    uint32_t slot = *(uint32_t *)argument;
    if (atomic_load(&shared->closed)) return EPIPE;
    atomic_fetch_add(&shared->slots[slot].generation, 1);
    atomic_store(&shared->slots[slot].pid, (uint32_t)getpid());
    if (pb_slot_count(shared) <= slot) atomic_store(&shared->slot_count, slot + 1);
    atomic_store(&shared->slots[slot].in_use, 1);
    return 0;
}

bool pb_control_enter(pb_control_object *self, uint32_t slot) { return run_locked(self, enter, &slot); }

static int do_nothing(pb_control *Py_UNUSED(shared), void *Py_UNUSED(argument)) { return 0; }

static PyObject *control_close(pb_control_object *self, PyObject *Py_UNUSED(ignored)) {
    atomic_store(&self->shared->closed, 1);
    atomic_fetch_add(&self->shared->level_epoch, 1);
    /* Whoever entered before that has finished once the lock is free. A stopped holder must not stop the close. */
    if (!run_locked(self, do_nothing, NULL)) PyErr_Clear();
    Py_RETURN_NONE;
}

typedef struct {
    uint8_t bytes[PB_LEVELS_BYTES];
    uint32_t size;
} levels;

static int copy_levels_out(pb_control *shared, void *argument) {
    levels *copy = argument;
    copy->size = shared->levels_size;
    if (copy->size > PB_LEVELS_BYTES) return EBADMSG;
    memcpy(copy->bytes, shared->levels, copy->size);
    return 0;
}

static PyObject *control_read_levels(pb_control_object *self, PyObject *Py_UNUSED(ignored)) {
    levels *copy = PyMem_Malloc(sizeof *copy);
    if (!copy) return PyErr_NoMemory();
    PyObject *packed = NULL;
    if (run_locked(self, copy_levels_out, copy)) packed = PyBytes_FromStringAndSize((char *)copy->bytes, copy->size);
    PyMem_Free(copy);
    return packed;
}

static int copy_levels_in(pb_control *shared, void *argument) {
    const pb_span *packed = argument;
    if (packed->size > PB_LEVELS_BYTES) return E2BIG;
    memcpy(shared->levels, packed->data, packed->size);
    shared->levels_size = (uint32_t)packed->size;
    atomic_fetch_add(&shared->level_epoch, 1);
    return 0;
}

static PyObject *control_write_levels(pb_control_object *self, PyObject *args) {
    const uint8_t *data;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "y#", &data, &size)) return NULL;
    return run_locked(self, copy_levels_in, &(pb_span){data, (size_t)size}) ? Py_NewRef(Py_None) : NULL;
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

static PyObject *control_unfinished_write(pb_control_object *self, PyObject *argument) {
    size_t file = PyLong_AsSize_t(argument);
    if (PyErr_Occurred()) return NULL;
    if (file >= PB_MAX_FILES) Py_RETURN_NONE;
    pb_intent *intent = &self->shared->intents[file];
    if (atomic_load(&intent->commit) <= atomic_load(&self->shared->commit)) Py_RETURN_NONE;
    return Py_BuildValue("KKKy#", (unsigned long long)intent->inode, (unsigned long long)intent->start,
                         (unsigned long long)intent->end, intent->head, (Py_ssize_t)sizeof intent->head);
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
            PB_METHOD("unfinished_write", control_unfinished_write, METH_O, NULL),
            {0},
        },
};
