#include "log/py_origin.h"

#include "log/py_process.h"
#include "log/py_watch.h"

static PyObject *source;

static struct {
    PyObject *answer; /* The source's pair, which owns the next two. */
    pb_watch *watch;
    PyObject *origin;
    uint64_t thread, fork_count;
    unsigned wants;
} kept;

PyObject *pb_set_origin_source(PyObject *Py_UNUSED(module), PyObject *function) {
    Py_XSETREF(source, Py_NewRef(function));
    Py_RETURN_NONE;
}

static PyObject *ask_source(uint64_t thread, unsigned wants) {
    PyObject *answer = PyObject_CallFunction(source, "I", wants), *watch, *origin;
    if (!answer || !PyArg_ParseTuple(answer, "O!O", &pb_watch_type, &watch, &origin)) {
        Py_XDECREF(answer);
        return NULL;
    }
    kept.watch = (pb_watch *)watch, kept.origin = Py_NewRef(origin);
    kept.thread = thread, kept.fork_count = pb_fork_count, kept.wants = wants;
    Py_XSETREF(kept.answer, answer); /* Last, because it can run Python. */
    return origin;
}

PyObject *pb_current_origin(unsigned wants) {
    uint64_t thread = PyThreadState_GetID(PyThreadState_Get());
    bool is_kept = kept.answer && kept.thread == thread && kept.fork_count == pb_fork_count &&
                   !(wants & ~kept.wants) && pb_watch_holds(kept.watch);
    PyObject *origin = is_kept ? Py_NewRef(kept.origin) : ask_source(thread, wants | kept.wants);
    if (origin && !PyBytes_Check(origin)) Py_SETREF(origin, PyObject_CallNoArgs(origin));
    if (origin && !PyBytes_Check(origin)) Py_SETREF(origin, PyErr_Format(PyExc_TypeError, "expected bytes"));
    return origin;
}

PyObject *pb_origin_function(PyObject *Py_UNUSED(module), PyObject *wants) {
    unsigned bits;
    return PyArg_Parse(wants, "I", &bits) ? pb_current_origin(bits) : NULL;
}
