/* Frames: a pb_ring at an offset in a Mapping. It caches no position, so either role can pass to another process. */
#include "ipc/py_frames.h"

#include "ipc/py_mapping.h"
#include "ipc/ring.h"

typedef struct {
    PyObject_HEAD
    PyObject *mapping;
    pb_ring ring;
} frames;

static PyObject *frames_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *mapping;
    Py_ssize_t offset;
    size_t available;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "On", (char *[]){"mapping", "offset", NULL}, &mapping, &offset))
        return NULL;
    pb_ring_header *header = pb_mapping_at(mapping, offset, sizeof *header, &available);
    if (!header) return NULL;
    pb_ring ring = {header, (uint8_t *)(header + 1), available - sizeof *header};
    if (!pb_ring_capacity_valid(ring.capacity)) return PyErr_Format(PyExc_ValueError, "not the size of a ring");
    frames *self = (frames *)type->tp_alloc(type, 0);
    if (self) self->mapping = Py_NewRef(mapping), self->ring = ring;
    return (PyObject *)self;
}

static void frames_dealloc(PyObject *self) {
    Py_DECREF(((frames *)self)->mapping);
    Py_TYPE(self)->tp_free(self);
}

static void wait_one_slice(pb_cond *cond, uint32_t ticket, double timeout_s) {
    Py_BEGIN_ALLOW_THREADS
    pb_cond_wait(cond, ticket, pb_slice_ns(timeout_s));
    Py_END_ALLOW_THREADS
}

/* Each of these returns None when it would have to wait, and raises OSError(EBADMSG) for damage. */

static PyObject *try_put(const pb_ring *ring, const Py_buffer *data) {
    pb_ring_writer writer;
    uint64_t size = (uint64_t)data->len;
    if (size > pb_ring_max_payload(ring))
        return PyErr_Format(PyExc_ValueError, "a message of %zd bytes is too large: this ring takes up to %llu",
                            data->len, (unsigned long long)pb_ring_max_payload(ring));
    if (!pb_ring_writer_open(&writer, *ring)) return pb_raise_errno(EBADMSG);
    uint8_t *at = pb_ring_reserve(&writer, size, 0);
    if (!at) Py_RETURN_NONE;
    memcpy(at, data->buf, size);
    if (!pb_ring_publish(&writer, size)) return pb_raise_errno(EBADMSG);
    pb_cond_notify(&ring->header->data);
    Py_RETURN_TRUE;
}

static PyObject *try_get(const pb_ring *ring) {
    uint64_t pos = atomic_load(&ring->header->read_pos), limit = atomic_load(&ring->header->write_pos);
    if (!pb_ring_spans(ring, pos, limit)) return pb_raise_errno(EBADMSG);
    pb_span payload;
    pb_frame_state state = pb_ring_peek(ring, &pos, limit, &payload);
    if (state == PB_FRAME_NONE) Py_RETURN_NONE;
    bool whole = state == PB_FRAME_FOUND;
    PyObject *message = whole ? PyBytes_FromStringAndSize((const char *)payload.data, (Py_ssize_t)payload.size) : NULL;
    if (whole && !message) return NULL;
    pb_ring_release(ring, whole ? pos + pb_frame_bytes(payload.size) : pb_ring_resync(ring, pos, limit));
    pb_cond_notify(&ring->header->space);
    return whole ? message : pb_raise_errno(EBADMSG);
}

static PyObject *frames_put(frames *self, PyObject *args) {
    Py_buffer data;
    double timeout_s;
    if (!PyArg_ParseTuple(args, "y*d", &data, &timeout_s)) return NULL;
    PyObject *result = try_put(&self->ring, &data);
    if (result == Py_None && timeout_s > 0) {
        uint32_t ticket = pb_cond_ticket(&self->ring.header->space);
        Py_SETREF(result, try_put(&self->ring, &data));
        if (result == Py_None) wait_one_slice(&self->ring.header->space, ticket, timeout_s);
    }
    PyBuffer_Release(&data);
    return result;
}

static PyObject *frames_get(frames *self, PyObject *args) {
    double timeout_s;
    if (!PyArg_ParseTuple(args, "d", &timeout_s)) return NULL;
    PyObject *result = try_get(&self->ring);
    if (result == Py_None && timeout_s > 0) {
        uint32_t ticket = pb_cond_ticket(&self->ring.header->data);
        Py_SETREF(result, try_get(&self->ring));
        if (result == Py_None) wait_one_slice(&self->ring.header->data, ticket, timeout_s);
    }
    return result;
}

PyTypeObject pb_frames_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "pbbackend._core.native.Frames",
    .tp_basicsize = sizeof(frames),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = frames_new,
    .tp_dealloc = frames_dealloc,
    .tp_methods =
        (PyMethodDef[]){
            PB_METHOD("put", frames_put, METH_VARARGS, NULL),
            PB_METHOD("get", frames_get, METH_VARARGS, NULL),
            {0},
        },
};
