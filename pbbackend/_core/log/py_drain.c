/* Drain: a pb_drain for log/_drain_thread.py. During `run`, only `request`, `recent` and `counts` may be called. */
#include "log/py_drain.h"

#include "ipc/clock.h"
#include "log/batch.h"
#include "log/loop.h"
#include "log/py_control.h"
#include "log/py_process.h"

typedef struct {
    PyObject_HEAD
    PyObject *control;
    pb_drain *drain;
    uint64_t fork_count;
} drain_object;

static PyObject *raise_format_error(int error) {
    return error == ENOMEM ? PyErr_NoMemory() : PyErr_Format(PyExc_ValueError, "not the description of a line format");
}

static PyObject *drain_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *control;
    const char *name;
    const uint8_t *format;
    Py_ssize_t format_size;
    int must_write;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "O!s$y#p",
                                     (char *[]){"control", "name", "recent_format", "must_write", NULL},
                                     &pb_control_type, &control, &name, &format, &format_size, &must_write))
        return NULL;
    drain_object *self = (drain_object *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->control = Py_NewRef(control);
    self->drain = pb_drain_new(((pb_control_object *)control)->shared, name, (pb_span){format, (size_t)format_size});
    self->fork_count = pb_fork_count;
    if (!self->drain) {
        int error = errno;
        Py_DECREF(self);
        return raise_format_error(error);
    }
    self->drain->must_write = must_write;
    return (PyObject *)self;
}

static void drain_dealloc(PyObject *object) {
    drain_object *self = (drain_object *)object;
    /* A forked child has a copy that the hub's thread may have been half way through changing. */
    if (self->drain && self->fork_count == pb_fork_count) pb_drain_free(self->drain);
    Py_DECREF(self->control);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *drain_add_output(drain_object *self, PyObject *args) {
    pb_filter filter = {0};
    const uint8_t *format;
    Py_ssize_t format_size;
    int file;
    if (!PyArg_ParseTuple(args, "Iiy#i|I", &filter.kinds, &filter.min_level, &format, &format_size, &file,
                          &filter.skipped_flags))
        return NULL;
    int error = pb_drain_add_output(self->drain, filter, (pb_span){format, (size_t)format_size}, file);
    if (error == E2BIG)
        return PyErr_Format(PyExc_ValueError, "a hub takes up to %d sinks, %d of them files", PB_MAX_OUTPUTS,
                            PB_MAX_FILES);
    return error ? raise_format_error(error) : PyLong_FromLong(self->drain->output_count - 1);
}

static PyObject *drain_add_journal(drain_object *self, PyObject *args) {
    pb_filter filter = {0};
    const uint8_t *format;
    Py_ssize_t size;
    unsigned long long offset;
    if (!PyArg_ParseTuple(args, "Iiy#K", &filter.kinds, &filter.min_level, &format, &size, &offset)) return NULL;
    int error = pb_drain_add_journal(self->drain, filter, (pb_span){format, (size_t)size}, offset);
    return error ? raise_format_error(error) : Py_NewRef(Py_None);
}

static pb_output *output_at(drain_object *self, long index) {
    if (index >= 0 && index < self->drain->output_count) return &self->drain->outputs[index];
    PyErr_Format(PyExc_IndexError, "no output %ld", index);
    return NULL;
}

static PyObject *drain_set_file(drain_object *self, PyObject *args) {
    int index, fd;
    unsigned long long max_bytes;
    pb_output *output = PyArg_ParseTuple(args, "iiK", &index, &fd, &max_bytes) ? output_at(self, index) : NULL;
    if (!output) return NULL;
    pb_output_set_file(output, fd, max_bytes);
    self->drain->skips_path_check = false;
    Py_RETURN_NONE;
}

static PyObject *drain_set_period(drain_object *self, PyObject *args) {
    int index;
    long long end_ns, clock_from_ns, clock_end_ns;
    if (!PyArg_ParseTuple(args, "iLLL", &index, &end_ns, &clock_from_ns, &clock_end_ns)) return NULL;
    pb_output *output = output_at(self, index);
    if (!output) return NULL;
    pb_period *period = &output->period;
    period->is_set = period->is_known = true, period->is_used = false;
    period->end_ns = end_ns, period->clock_from_ns = clock_from_ns, period->clock_end_ns = clock_end_ns;
    Py_RETURN_NONE;
}

static PyObject *drain_set_path(drain_object *self, PyObject *args) {
    int index;
    const char *path;
    pb_output *output = PyArg_ParseTuple(args, "iy", &index, &path) ? output_at(self, index) : NULL;
    if (!output) return NULL;
    pb_buffer_clear(&output->path);
    pb_put(&output->path, path, strlen(path) + 1);
    return output->path.failed ? PyErr_NoMemory() : Py_NewRef(Py_None);
}

static PyObject *drain_set_folder(drain_object *self, PyObject *args) {
    int index;
    const char *path;
    pb_output *output = PyArg_ParseTuple(args, "iy", &index, &path) ? output_at(self, index) : NULL;
    if (!output) return NULL;
    pb_buffer_clear(&output->folder);
    pb_put_text(&output->folder, path);
    return output->folder.failed ? PyErr_NoMemory() : Py_NewRef(Py_None);
}

static PyObject *drain_status(drain_object *self, PyObject *index) {
    pb_output *output = output_at(self, PyLong_AsLong(index));
    if (!output) return NULL;
    pb_span refused = pb_contents(&output->refused);
    PyObject *waiting = output->period.is_asking ? PyLong_FromLongLong(output->period.waiting_ns) : Py_NewRef(Py_None);
    PyObject *status = Py_BuildValue("iKNNNy#", output->error, (unsigned long long)output->unwritten,
                                     PyBool_FromLong(output->must_rotate), PyBool_FromLong(output->must_reopen),
                                     waiting, refused.data, (Py_ssize_t)refused.size);
    output->must_reopen = output->period.is_asking = false;
    pb_buffer_clear(&output->refused);
    return status;
}

static PyObject *drain_take(drain_object *self, PyObject *index) {
    pb_output *output = output_at(self, PyLong_AsLong(index));
    if (!output) return NULL;
    pb_span pending = pb_contents(&output->pending);
    PyObject *taken = Py_BuildValue("y#K", pending.data, (Py_ssize_t)pending.size,
                                    (unsigned long long)output->pending_records);
    output->pending_records = 0;
    pb_buffer_clear(&output->pending);
    return taken;
}

static PyObject *drain_begin_turn(drain_object *self, PyObject *Py_UNUSED(ignored)) {
    Py_BEGIN_ALLOW_THREADS
    pb_drain_begin_turn(self->drain);
    Py_END_ALLOW_THREADS
    return PyBool_FromLong(self->drain->partner.control != NULL);
}

static PyObject *drain_end_turn(drain_object *self, PyObject *Py_UNUSED(ignored)) {
    pb_turn_end(&self->drain->partner);
    Py_RETURN_NONE;
}

static PyObject *drain_undo_uncommitted(drain_object *self, PyObject *Py_UNUSED(ignored)) {
    pb_outputs_undo(self->drain->outputs, self->drain->output_count, self->drain->control);
    Py_RETURN_NONE;
}

static PyObject *drain_start_upkeep(drain_object *self, PyObject *args) {
    unsigned long long inode;
    if (!PyArg_ParseTuple(args, "K", &inode)) return NULL;
    self->drain->control_inode = (ino_t)inode;
    Py_RETURN_NONE;
}

static PyObject *drain_name_is_gone(drain_object *self, PyObject *Py_UNUSED(ignored)) {
    bool is_gone = self->drain->name_is_gone;
    self->drain->name_is_gone = false;
    return PyBool_FromLong(is_gone);
}

static PyObject *drain_leave(drain_object *self, PyObject *Py_UNUSED(ignored)) {
    self->drain->is_leaving = true;
    pb_drain_request(self->drain, false);
    Py_RETURN_NONE;
}

static PyObject *drain_has_left(drain_object *self, PyObject *Py_UNUSED(ignored)) {
    return PyBool_FromLong(self->drain->has_left);
}

static PyObject *drain_move(drain_object *self, PyObject *args) {
    pb_control_object *control;
    if (!PyArg_ParseTuple(args, "O!", &pb_control_type, &control)) return NULL;
    pb_drain_move(self->drain, control->shared);
    Py_SETREF(self->control, Py_NewRef(control));
    Py_RETURN_NONE;
}

static PyObject *drain_run(drain_object *self, PyObject *args) {
    double limit_s = 0;
    if (!PyArg_ParseTuple(args, "|d", &limit_s)) return NULL;
    bool has_limit = limit_s > 0 && limit_s < 1e6;
    self->drain->return_by_ns = has_limit ? pb_now_ns(CLOCK_MONOTONIC) + (int64_t)(limit_s * 1e9) : 0;
    Py_BEGIN_ALLOW_THREADS
    pb_drain_run(self->drain);
    Py_END_ALLOW_THREADS
    return PyLong_FromUnsignedLongLong(self->drain->served);
}

static PyObject *drain_inject(drain_object *self, PyObject *args) {
    const uint8_t *data;
    Py_ssize_t size;
    bool added;
    if (!PyArg_ParseTuple(args, "y#", &data, &size)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    added = pb_drain_inject(self->drain, (pb_span){data, (size_t)size});
    Py_END_ALLOW_THREADS
    return PyBool_FromLong(added);
}

static PyObject *drain_losses(drain_object *self, PyObject *with_drops) {
    PyObject *losses = PyList_New(0);
    for (uint32_t slot = 0; losses && slot < self->drain->source_count; slot++) {
        pb_source *source = self->drain->sources[slot];
        pb_slot *shared = &self->drain->control->slots[slot];
        uint64_t dropped = with_drops == Py_True ? atomic_load(&shared->dropped) - shared->dropped_reported : 0;
        if (!dropped && !source->damage && !source->open_error) continue;
        PyObject *loss = Py_BuildValue("IKKi", atomic_load(&shared->pid), (unsigned long long)dropped,
                                       (unsigned long long)source->damage, source->open_error);
        if (!loss || PyList_Append(losses, loss) < 0) Py_CLEAR(losses);
        Py_XDECREF(loss);
        shared->dropped_reported += dropped;
        source->damage = 0;
    }
    return losses;
}

static PyObject *drain_unmap(drain_object *self, PyObject *Py_UNUSED(ignored)) {
    for (uint32_t slot = 0; slot < self->drain->source_count; slot++) pb_source_close(self->drain->sources[slot]);
    self->drain->heap_size = self->drain->due_count = 0;
    pb_partner_forget(&self->drain->partner);
    Py_RETURN_NONE;
}

static PyObject *drain_request(drain_object *self, PyObject *closing) {
    return PyLong_FromUnsignedLongLong(pb_drain_request(self->drain, closing == Py_True));
}

static PyObject *drain_counts(drain_object *self, PyObject *Py_UNUSED(ignored)) {
    pb_control *control = self->drain->control;
    unsigned long long dropped = self->drain->dropped_earlier;
    for (uint32_t slot = 0; slot < pb_slot_count(control); slot++)
        dropped += atomic_load(&control->slots[slot].dropped);
    return Py_BuildValue("KKK", (unsigned long long)atomic_load(&self->drain->delivered), dropped,
                         (unsigned long long)atomic_load(&self->drain->cut));
}

static PyObject *drain_recent(drain_object *self, PyObject *args) {
    unsigned pid;
    if (!PyArg_ParseTuple(args, "I", &pid)) return NULL;
    pb_buffer lines = {0};
    pb_drain_recent(self->drain, pid, &lines);
    PyObject *text = PyUnicode_DecodeUTF8((const char *)pb_contents(&lines).data, (Py_ssize_t)lines.size, "replace");
    pb_buffer_free(&lines);
    return text;
}

PyTypeObject pb_drain_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "pbbackend._core.native.Drain",
    .tp_basicsize = sizeof(drain_object),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = drain_new,
    .tp_dealloc = drain_dealloc,
    .tp_methods =
        (PyMethodDef[]){
            PB_METHOD("add_output", drain_add_output, METH_VARARGS, NULL),
            PB_METHOD("set_file", drain_set_file, METH_VARARGS, NULL),
            PB_METHOD("set_period", drain_set_period, METH_VARARGS, NULL),
            PB_METHOD("set_folder", drain_set_folder, METH_VARARGS, NULL),
            PB_METHOD("status", drain_status, METH_O, NULL),
            PB_METHOD("take", drain_take, METH_O, NULL),
            PB_METHOD("add_journal", drain_add_journal, METH_VARARGS, NULL),
            PB_METHOD("set_path", drain_set_path, METH_VARARGS, NULL),
            PB_METHOD("begin_turn", drain_begin_turn, METH_NOARGS, NULL),
            PB_METHOD("end_turn", drain_end_turn, METH_NOARGS, NULL),
            PB_METHOD("undo_uncommitted", drain_undo_uncommitted, METH_NOARGS, NULL),
            PB_METHOD("start_upkeep", drain_start_upkeep, METH_VARARGS, NULL),
            PB_METHOD("name_is_gone", drain_name_is_gone, METH_NOARGS, NULL),
            PB_METHOD("leave", drain_leave, METH_NOARGS, NULL),
            PB_METHOD("has_left", drain_has_left, METH_NOARGS, NULL),
            PB_METHOD("move", drain_move, METH_VARARGS, NULL),
            PB_METHOD("run", drain_run, METH_VARARGS, NULL),
            PB_METHOD("inject", drain_inject, METH_VARARGS, NULL),
            PB_METHOD("losses", drain_losses, METH_O, NULL),
            PB_METHOD("unmap", drain_unmap, METH_NOARGS, NULL),
            PB_METHOD("request", drain_request, METH_O, NULL),
            PB_METHOD("counts", drain_counts, METH_NOARGS, NULL),
            PB_METHOD("recent", drain_recent, METH_VARARGS, NULL),
            {0},
        },
};
