/* Mapping: shared memory that keeps no descriptor (Python's mmap keeps one), and is unmapped only once nothing
 * refers to it, so no view or held lock can outlive its pages. */
#include "ipc/py_mapping.h"

#include <sys/mman.h>

typedef struct {
    PyObject_HEAD
    uint8_t *data;
    Py_ssize_t size;
} mapping;

static PyObject *mapping_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    int fd;
    Py_ssize_t size;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "in", (char *[]){"fd", "size", NULL}, &fd, &size))
        return NULL;
    void *data = mmap(NULL, (size_t)size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (data == MAP_FAILED) return pb_raise_errno(errno);
    mapping *self = (mapping *)type->tp_alloc(type, 0);
    if (self)
        self->data = data, self->size = size;
    else
        munmap(data, (size_t)size);
    return (PyObject *)self;
}

static void mapping_dealloc(PyObject *object) {
    mapping *self = (mapping *)object;
    munmap(self->data, (size_t)self->size);
    Py_TYPE(self)->tp_free(self);
}

static int mapping_get_buffer(PyObject *object, Py_buffer *view, int flags) {
    mapping *self = (mapping *)object;
    return PyBuffer_FillInfo(view, object, self->data, self->size, 0, flags);
}

static PyObject *mapping_view(PyObject *self, PyObject *Py_UNUSED(ignored)) { return PyMemoryView_FromObject(self); }

PyTypeObject pb_mapping_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "pbbackend._core.native.Mapping",
    .tp_basicsize = sizeof(mapping),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = mapping_new,
    .tp_dealloc = mapping_dealloc,
    .tp_as_buffer = &(PyBufferProcs){.bf_getbuffer = mapping_get_buffer},
    .tp_methods = (PyMethodDef[]){PB_METHOD("view", mapping_view, METH_NOARGS, NULL), {0}},
};

void *pb_mapping_at(PyObject *object, Py_ssize_t offset, size_t size, size_t *available) {
    if (!PyObject_TypeCheck(object, &pb_mapping_type)) return PyErr_Format(PyExc_TypeError, "expected a Mapping");
    mapping *self = (mapping *)object;
    if (offset < 0 || offset % 128 || offset > self->size || size > (size_t)(self->size - offset))
        return PyErr_Format(PyExc_ValueError, "a mapping of %zd bytes has no %zu aligned bytes at %zd",
                            self->size, size, offset);
    if (available) *available = (size_t)(self->size - offset);
    return self->data + offset;
}
