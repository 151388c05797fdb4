#include "log/py_connection.h"

#include <structmember.h>

#include "ipc/py_claim.h"
#include "ipc/py_mapping.h"
#include "ipc/segment.h"
#include "log/py_control.h"
#include "log/py_recent.h"
#include "log/record_layout.h"

static PyObject *connection_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    static uint64_t last_id;
    PyObject *control, *claim, *mapping, *worker;
    unsigned slot;
    int drops_when_full;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "O!O!OIpU",
                                     (char *[]){"control", "claim", "mapping", "slot", "drops_when_full", "worker",
                                                NULL},
                                     &pb_control_type, &control, &pb_claim_type, &claim, &mapping, &slot,
                                     &drops_when_full, &worker))
        return NULL;
    size_t size;
    uint8_t *body = pb_mapping_at(mapping, sizeof(pb_segment_header), 0, &size);
    if (!body) return NULL;
    pb_ring ring;
    pb_ring_writer writer;
    if (slot >= PB_MAX_SLOTS || !pb_writer_ring(body, size, &ring) || !pb_ring_writer_open(&writer, ring) ||
        writer.read_pos != writer.write_pos)
        return pb_raise_errno(EAGAIN); /* The hub still needs the last writer's sites, or is retiring the ring. */
    if (!pb_control_enter((pb_control_object *)control, slot)) return NULL;
    atomic_store(&ring.header->first_pos, writer.write_pos);

    pb_connection *self = (pb_connection *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->writer = writer;
    self->id = ++last_id;
    self->control = ((pb_control_object *)control)->shared;
    self->slot = &self->control->slots[slot];
    self->generation = atomic_load(&self->slot->generation);
    self->drops_when_full = drops_when_full;
    self->control_object = Py_NewRef(control), self->claim = Py_NewRef(claim), self->mapping = Py_NewRef(mapping);
    if (!(self->worker = PyUnicode_Substring(worker, 0, PB_MAX_NAME_CHARACTERS))) Py_CLEAR(self);
    return (PyObject *)self;
}

static void connection_dealloc(PyObject *object) {
    pb_connection *self = (pb_connection *)object;
    Py_DECREF(self->control_object);
    Py_DECREF(self->claim);
    Py_DECREF(self->mapping);
    Py_XDECREF(self->worker);
    Py_XDECREF(self->redactor);
    Py_XDECREF(self->clues);
    Py_XDECREF(self->point_site);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *connection_positions(pb_connection *self, PyObject *Py_UNUSED(ignored)) {
    pb_wake_hub(self->control);
    return Py_BuildValue("KK", (unsigned long long)atomic_load(&self->writer.ring.header->read_pos),
                         (unsigned long long)self->writer.write_pos);
}

static PyObject *connection_max_record_bytes(pb_connection *self, PyObject *Py_UNUSED(ignored)) {
    return PyLong_FromUnsignedLongLong(pb_ring_max_payload(&self->writer.ring));
}

static PyObject *connection_recent(pb_connection *self, PyObject *args) { return pb_recent_lines(self->control, args); }

PyTypeObject pb_connection_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "pbbackend._core.native.HubConnection",
    .tp_basicsize = sizeof(pb_connection),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = connection_new,
    .tp_dealloc = connection_dealloc,
    .tp_members =
        (PyMemberDef[]){
            {"worker", T_OBJECT, offsetof(pb_connection, worker), READONLY, NULL},
            {"wants", T_UINT, offsetof(pb_connection, wants), 0, NULL},
            {"redactor", T_OBJECT, offsetof(pb_connection, redactor), 0, NULL},
            {"clues", T_OBJECT, offsetof(pb_connection, clues), 0, NULL},
            {0},
        },
    .tp_methods =
        (PyMethodDef[]){
            PB_METHOD("positions", connection_positions, METH_NOARGS, NULL),
            PB_METHOD("recent", connection_recent, METH_VARARGS, NULL),
            PB_METHOD("max_record_bytes", connection_max_record_bytes, METH_NOARGS, NULL),
            {0},
        },
};
