/* Link, Route and the level gate. Their Python subclasses in log/ find hubs and make rings. */
#include "log/py_log.h"

#include "ipc/segment.h"

PyObject *pb_context_var;
uint64_t pb_fork_count, pb_local_epoch = 1;
pid_t pb_pid;
_Thread_local pb_thread_state pb_thread;

static PyObject *link_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    static uint64_t last_id;
    PyObject *control, *claim, *mapping;
    unsigned slot;
    int drops;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "O!O!OIp",
                                     (char *[]){"control", "claim", "mapping", "slot", "drops", NULL},
                                     &pb_control_type, &control, &pb_claim_type, &claim, &mapping, &slot, &drops))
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

    pb_link *self = (pb_link *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->writer = writer;
    self->id = ++last_id;
    self->control = ((pb_control_object *)control)->shared;
    self->slot = &self->control->slots[slot];
    self->generation = atomic_load(&self->slot->generation);
    self->drops = drops;
    self->control_object = Py_NewRef(control), self->claim = Py_NewRef(claim), self->mapping = Py_NewRef(mapping);
    return (PyObject *)self;
}

static void link_dealloc(PyObject *object) {
    pb_link *self = (pb_link *)object;
    Py_DECREF(self->control_object);
    Py_DECREF(self->claim);
    Py_DECREF(self->mapping);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *link_positions(pb_link *self, PyObject *Py_UNUSED(ignored)) {
    pb_wake_hub(self->control);
    return Py_BuildValue("KK", (unsigned long long)atomic_load(&self->writer.ring.header->read_pos),
                         (unsigned long long)self->writer.write_pos);
}

PyTypeObject pb_link_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "pbbackend._core.native.Link",
    .tp_basicsize = sizeof(pb_link),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = link_new,
    .tp_dealloc = link_dealloc,
    .tp_methods = (PyMethodDef[]){PB_METHOD("positions", link_positions, METH_NOARGS, NULL), {0}},
};

/* Takes over the reference to `link`. */
static void set_link(pb_route *route, pb_link *link, bool settled) {
    pb_link *old = route->link;
    route->link = link;
    route->settled = settled;
    route->fork_count = pb_fork_count;
    pb_local_epoch++;
    Py_XDECREF(old);
}

void pb_route_lose(pb_route *route, pb_link *link) {
    if (route->link == link) set_link(route, NULL, false);
}

pb_link *pb_route_connect(pb_route *route) {
    for (;;) {
        if (route->fork_count != pb_fork_count) set_link(route, NULL, false);
        if (route->link || route->settled) return route->link;
        PyObject *result = PyObject_CallMethodNoArgs((PyObject *)route, pb_names._connect);
        if (!result) return NULL;
        Py_DECREF(result);
    }
}

bool pb_gate_refresh(pb_gate *gate, pb_route *route, PyObject *name) {
    static _Atomic uint32_t no_hub_epoch;
    for (;;) {
        pb_link *link = pb_route_link(route);
        if (PyErr_Occurred()) return false;
        pb_gate fresh = {pb_local_epoch, link ? &link->control->level_epoch : &no_hub_epoch, 0, link != NULL, 0};
        fresh.seen_epoch = atomic_load(fresh.shared_epoch);
        if (link && (atomic_load(&link->control->closed) || !atomic_load(&link->slot->in_use))) {
            pb_route_lose(route, link);
            continue;
        }
        if (link) {
            Py_INCREF(link);
            PyObject *level = PyObject_CallMethodObjArgs((PyObject *)route, pb_names._level_for, link, name, NULL);
            Py_DECREF(link);
            fresh.threshold = level ? PyLong_AsLong(level) : -1;
            Py_XDECREF(level);
            if (PyErr_Occurred()) return false;
        }
        *gate = fresh; /* If an epoch has moved on meanwhile, the next call comes here again. */
        return true;
    }
}

static PyObject *route_link(pb_route *self, PyObject *Py_UNUSED(ignored)) {
    pb_link *link = pb_route_link(self);
    return PyErr_Occurred() ? NULL : Py_NewRef(link ? (PyObject *)link : Py_None);
}

static PyObject *route_is_settled(pb_route *self, PyObject *Py_UNUSED(ignored)) {
    return PyBool_FromLong(self->settled && self->fork_count == pb_fork_count);
}

static PyObject *route_settle(pb_route *self, PyObject *link) {
    if (link != Py_None && !PyObject_TypeCheck(link, &pb_link_type))
        return PyErr_Format(PyExc_TypeError, "expected a Link or None");
    set_link(self, link == Py_None ? NULL : (pb_link *)Py_NewRef(link), true);
    Py_RETURN_NONE;
}

static PyObject *route_reset(pb_route *self, PyObject *Py_UNUSED(ignored)) {
    set_link(self, NULL, false);
    Py_RETURN_NONE;
}

static void route_dealloc(PyObject *self) {
    set_link((pb_route *)self, NULL, true);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject pb_route_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "pbbackend._core.native.Route",
    .tp_basicsize = sizeof(pb_route),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = PyType_GenericNew,
    .tp_dealloc = route_dealloc,
    .tp_methods =
        (PyMethodDef[]){
            PB_METHOD("link", route_link, METH_NOARGS, NULL),
            PB_METHOD("is_settled", route_is_settled, METH_NOARGS, NULL),
            PB_METHOD("settle", route_settle, METH_O, NULL),
            PB_METHOD("reset", route_reset, METH_NOARGS, NULL),
            PB_METHOD("put", pb_route_put, METH_VARARGS, NULL),
            PB_METHOD("put_point", pb_route_put_point, METH_FASTCALL, NULL),
            PB_METHOD("forward", pb_route_forward, METH_O, NULL),
            {0},
        },
};
