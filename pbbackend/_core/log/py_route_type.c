#include "log/py_route_type.h"

#include "log/py_emit.h"
#include "log/py_forward.h"

static PyObject *route_connection(pb_route *self, PyObject *Py_UNUSED(ignored)) {
    pb_connection *connection = pb_route_connection(self);
    return PyErr_Occurred() ? NULL : Py_NewRef(connection ? (PyObject *)connection : Py_None);
}

static PyObject *route_is_resolved(pb_route *self, PyObject *Py_UNUSED(ignored)) {
    return PyBool_FromLong(self->resolved && self->fork_count == pb_fork_count);
}

static PyObject *route_resolve(pb_route *self, PyObject *connection) {
    if (connection != Py_None && !PyObject_TypeCheck(connection, &pb_connection_type))
        return PyErr_Format(PyExc_TypeError, "expected a HubConnection or None");
    pb_route_set(self, connection == Py_None ? NULL : (pb_connection *)Py_NewRef(connection), true);
    Py_RETURN_NONE;
}

static PyObject *route_reset(pb_route *self, PyObject *Py_UNUSED(ignored)) {
    pb_route_set(self, NULL, false);
    Py_RETURN_NONE;
}

static void route_dealloc(PyObject *self) {
    pb_route_set((pb_route *)self, NULL, true);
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
            PB_METHOD("connection", route_connection, METH_NOARGS, NULL),
            PB_METHOD("is_resolved", route_is_resolved, METH_NOARGS, NULL),
            PB_METHOD("resolve", route_resolve, METH_O, NULL),
            PB_METHOD("reset", route_reset, METH_NOARGS, NULL),
            PB_METHOD("emit", pb_route_emit, METH_VARARGS, NULL),
            PB_METHOD("emit_point", pb_route_emit_point, METH_FASTCALL, NULL),
            PB_METHOD("emit_spilled", pb_route_emit_spilled, METH_VARARGS, NULL),
            PB_METHOD("forward", pb_route_forward, METH_FASTCALL, NULL),
            {0},
        },
};
