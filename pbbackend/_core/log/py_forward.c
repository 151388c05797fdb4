#include "log/py_forward.h"

#include "log/calendar.h"
#include "log/origin.h"
#include "log/py_emit.h"
#include "log/py_extra.h"
#include "log/py_origin.h"

static PyObject *record_class, *pack_fields, *reserved;
static Py_ssize_t plain_size; /* The attributes of a record with no `extra`. */
static PyObject *last_context, *last_fields;

PyObject *pb_set_record_class(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *type, *names, *pack;
    if (!PyArg_ParseTuple(args, "O!nO!O", &PyType_Type, &type, &plain_size, &PyFrozenSet_Type, &names, &pack))
        return NULL;
    Py_XSETREF(reserved, Py_NewRef(names));
    Py_XSETREF(record_class, Py_NewRef(type));
    Py_XSETREF(pack_fields, Py_NewRef(pack));
    Py_RETURN_NONE;
}

enum {
    NAME, MSG, ARGS, LEVEL, FILE_NAME, LINE, FUNCTION, CREATED, PROCESS, EXC_INFO, EXC_TEXT, STACK_INFO,
    LEVEL_NAME, THREAD, MSECS, ITEM_COUNT,
};

static bool is_int(PyObject *object, int *value) {
    int overflow = 1;
    long wide = PyLong_CheckExact(object) ? PyLong_AsLongAndOverflow(object, &overflow) : 0;
    *value = (int)wide;
    return !overflow && wide == *value;
}

PyObject *pb_logging_fields(PyObject *attributes) {
    PyObject *context;
    if (PyContextVar_Get(pb_context_var, Py_None, &context) < 0) return NULL;
    PyObject *fields = context == last_context && !attributes
                           ? Py_NewRef(last_fields)
                           : PyObject_CallFunctionObjArgs(pack_fields, context, attributes, NULL);
    if (fields && !PyBytes_Check(fields)) Py_SETREF(fields, PyErr_Format(PyExc_TypeError, "expected bytes"));
    if (fields && !attributes) {
        Py_XSETREF(last_fields, Py_NewRef(fields));
        Py_XSETREF(last_context, Py_NewRef(context));
    }
    Py_DECREF(context);
    return fields;
}

static PyObject *fields_of(PyObject *with_extra) {
    PyObject *fields = pb_logging_fields(NULL);
    if (!fields || !with_extra) return fields;
    Py_SETREF(fields, pb_pack_attributes(fields, with_extra, reserved));
    return fields || PyErr_Occurred() ? fields : pb_logging_fields(with_extra);
}

static bool is_spelled(PyObject *text, pb_span bytes) {
    return text && PyUnicode_CheckExact(text) && PyUnicode_IS_ASCII(text) &&
           pb_span_equals((pb_span){PyUnicode_DATA(text), (size_t)PyUnicode_GET_LENGTH(text)}, bytes);
}

/* The running thread's origin, if the record has the same. Otherwise NULL, perhaps with an exception. */
static PyObject *origin_of(PyObject *attributes, PyObject *thread, unsigned wants) {
    PyObject *packed = PyLong_CheckExact(thread) ? pb_current_origin(wants) : NULL;
    if (!packed) return NULL;
    pb_origin origin = pb_origin_read(pb_bytes_span(packed));
    PyObject *task = PyDict_GetItem(attributes, pb_names.taskName);
    bool is_same = PyLong_AsUnsignedLongLongMask(thread) == origin.head.thread_id &&
                   is_spelled(PyDict_GetItem(attributes, pb_names.threadName), origin.thread_name) &&
                   is_spelled(PyDict_GetItem(attributes, pb_names.processName), origin.process_name) &&
                   (!task || (task == Py_None ? !origin.task_name.size : is_spelled(task, origin.task_name)));
    if (!is_same) Py_CLEAR(packed);
    return packed;
}

/* Whether the record calls its level what `logging` does: 1 or 0, or -1 with an exception. */
static int has_usual_level_name(pb_call_site *site, PyObject *name) {
    if (!site->level_name) {
        PyObject *usual = pb_level_name(site->key.level);
        if (!usual) return -1;
        Py_XSETREF(site->level_name, usual);
    }
    return name == site->level_name || (PyUnicode_CheckExact(name) && PyUnicode_Compare(name, site->level_name) == 0);
}

/* A LoggingSink gives its records the thread 0. */
static bool may_be_from_hub(PyObject *thread) {
    return thread != Py_None && (!PyLong_CheckExact(thread) || PyObject_Not(thread));
}

/* PB_NO_HUB leaves the record to Python. */
static pb_sent forward(pb_route *route, PyObject *attributes, PyObject *const *items, bool has_extra,
                       const pb_stand_in *stand_in) {
    int level, line, pid;
    if (!is_int(items[LEVEL], &level) || !is_int(items[LINE], &line) || !is_int(items[PROCESS], &pid) ||
        pid != pb_pid || !PyUnicode_CheckExact(items[NAME]) || !PyUnicode_CheckExact(items[FILE_NAME]) ||
        !PyUnicode_CheckExact(items[FUNCTION]) || !PyTuple_CheckExact(items[ARGS]) ||
        !PyFloat_CheckExact(items[CREATED]) || items[EXC_INFO] != Py_None || items[EXC_TEXT] != Py_None ||
        items[STACK_INFO] != Py_None || may_be_from_hub(items[THREAD]) || !PyFloat_CheckExact(items[MSECS]))
        return PB_NO_HUB;
    double created_s = PyFloat_AS_DOUBLE(items[CREATED]);
    if (!(created_s >= 0 && created_s < 9e9)) return PB_NO_HUB;

    pb_site_key key = {items[FILE_NAME], items[NAME], route, line, level};
    pb_call_site *site = pb_site_find(&key);
    if (!site && !(site = pb_site_add(&key, items[FILE_NAME], line, items[FUNCTION], items[MSG]))) return PB_FAILED;
    int is_usual = has_usual_level_name(site, items[LEVEL_NAME]);
    pb_sent sent = is_usual >= 0 && pb_level_cache_update(&site->levels, route, items[NAME]) ? PB_NO_HUB : PB_FAILED;
    bool is_plain = sent != PB_FAILED && is_usual && site->levels.has_hub && site->function == items[FUNCTION];
    unsigned wants = is_plain && route->connection ? route->connection->wants : 0;
    PyObject *origin = wants ? origin_of(attributes, items[THREAD], wants) : NULL;
    if (wants && !origin) {
        sent = PyErr_Occurred() ? PB_FAILED : PB_NO_HUB;
    } else if (is_plain) {
        sent = PB_SENT;
        if (level >= (stand_in ? stand_in->from_level : site->levels.threshold)) {
            unsigned flags = PB_RECORD_VIA_LOGGING | (stand_in ? stand_in->flags : 0);
            pb_call call = {pb_time_of_record(created_s, PyFloat_AS_DOUBLE(items[MSECS])), flags, items[MSG],
                            PySequence_Fast_ITEMS(items[ARGS]), PyTuple_GET_SIZE(items[ARGS]),
                            fields_of(has_extra ? attributes : NULL), NULL, origin};
            sent = call.fields ? pb_emit_call(site, &call) : PB_FAILED;
            Py_XDECREF(call.fields);
        }
    }
    Py_XDECREF(origin);
    pb_site_release(site);
    return sent;
}

int pb_forward(pb_route *route, PyObject *record, const pb_stand_in *stand_in) {
    if ((PyObject *)Py_TYPE(record) != record_class) return 0;
    PyObject *attributes = PyObject_GenericGetDict(record, NULL);
    if (!attributes) return -1;
    Py_ssize_t extra = PyDict_GET_SIZE(attributes) - plain_size;
    if (extra) /* Another handler's formatter leaves these two behind. */
        extra -= !!PyDict_GetItem(attributes, pb_names.message) + !!PyDict_GetItem(attributes, pb_names.asctime);

    PyObject *const names[ITEM_COUNT] = {
        pb_names.name,     pb_names.msg,        pb_names.args,      pb_names.levelno, pb_names.pathname,
        pb_names.lineno,   pb_names.funcName,   pb_names.created,   pb_names.process, pb_names.exc_info,
        pb_names.exc_text, pb_names.stack_info, pb_names.levelname, pb_names.thread,  pb_names.msecs,
    };
    PyObject *items[ITEM_COUNT];
    int found = 0;
    /* A filter may replace the method, structlog's message is a dictionary, and a record that has been through a
     * queue may be in the hub already. */
    bool is_plain = !extra || !(PyDict_GetItem(attributes, pb_names.getMessage) ||
                                PyDict_GetItem(attributes, pb_names._logger) ||
                                PyDict_GetItem(attributes, pb_names._pbbackend_hub));
    while (is_plain && found < ITEM_COUNT && (items[found] = PyDict_GetItemWithError(attributes, names[found])))
        Py_INCREF(items[found++]);
    pb_sent sent = PyErr_Occurred() ? PB_FAILED : PB_NO_HUB;
    if (found == ITEM_COUNT) sent = forward(route, attributes, items, extra, stand_in);
    while (found) Py_DECREF(items[--found]);
    Py_DECREF(attributes);
    return sent == PB_FAILED ? -1 : sent != PB_NO_HUB;
}

PyObject *pb_route_forward(pb_route *route, PyObject *const *args, Py_ssize_t count) {
    pb_stand_in stand_in = {0};
    if (count != 1 && count != 3) return PyErr_Format(PyExc_TypeError, "expected a record, or also a level and flags");
    if (count == 3 && !(PyArg_Parse(args[1], "L", &stand_in.from_level) && PyArg_Parse(args[2], "I", &stand_in.flags)))
        return NULL;
    stand_in.flags &= PB_ALL_SHOWN;
    int is_done = pb_forward(route, args[0], count == 3 ? &stand_in : NULL);
    return is_done < 0 ? NULL : PyBool_FromLong(is_done);
}
