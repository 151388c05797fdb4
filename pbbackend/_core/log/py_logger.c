/* Logger: the log call. Its subclass in log/_logger.py handles keywords, fields and the case of no hub. */
#include "log/py_logger.h"

#include <structmember.h>

#include "log/py_caller.h"
#include "log/py_disable.h"
#include "log/py_emit.h"
#include "log/py_extra.h"
#include "log/py_route_type.h"

typedef struct {
    PyObject_HEAD
    pb_level_cache levels;
    pb_route *route;
    PyObject *name;
    PyObject *context, *fields; /* The last task context seen, and the fields packed with it. */
} logger;

/* A method's arguments, from the message on. */
typedef struct {
    PyObject *const *values;
    Py_ssize_t count;
    PyObject *keywords;
} arguments;

static PyObject *logger_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *route, *name;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "O!U", (char *[]){"route", "name", NULL}, &pb_route_type,
                                     &route, &name))
        return NULL;
    logger *self = (logger *)type->tp_alloc(type, 0);
    if (self) self->route = (pb_route *)Py_NewRef(route), self->name = Py_NewRef(name);
    return (PyObject *)self;
}

static void logger_dealloc(PyObject *object) {
    logger *self = (logger *)object;
    Py_DECREF(self->route);
    Py_DECREF(self->name);
    Py_XDECREF(self->context);
    Py_XDECREF(self->fields);
    Py_TYPE(self)->tp_free(self);
}

/* self.<method>(level, with_exception, *given[skipped:], **keywords) */
static PyObject *call_python(logger *self, PyObject *method, int level, bool with_exception, const arguments *given,
                             Py_ssize_t skipped) {
    Py_ssize_t count = given->count - skipped;
    Py_ssize_t total = count + (given->keywords ? PyTuple_GET_SIZE(given->keywords) : 0);
    PyObject **stack = PyMem_New(PyObject *, (size_t)total + 3);
    if (!stack) return PyErr_NoMemory();
    stack[0] = (PyObject *)self, stack[1] = PyLong_FromLong(level), stack[2] = with_exception ? Py_True : Py_False;
    for (Py_ssize_t i = 0; i < total; i++) stack[3 + i] = given->values[skipped + i];
    PyObject *result = stack[1] ? PyObject_VectorcallMethod(method, stack, (size_t)count + 3, given->keywords) : NULL;
    Py_XDECREF(stack[1]);
    PyMem_Free(stack);
    return result;
}

static inline PyObject *packed_fields(logger *self) {
    PyObject *context;
    if (PyContextVar_Get(pb_context_var, Py_None, &context) < 0) return NULL;
    if (context == self->context) {
        Py_DECREF(context);
        return Py_NewRef(self->fields);
    }
    PyObject *fields = PyObject_CallMethodOneArg((PyObject *)self, pb_names._pack, context);
    if (fields && !PyBytes_Check(fields)) Py_SETREF(fields, PyErr_Format(PyExc_TypeError, "expected bytes"));
    if (fields) {
        Py_XSETREF(self->fields, Py_NewRef(fields));
        Py_XSETREF(self->context, Py_NewRef(context));
    }
    Py_DECREF(context);
    return fields;
}

/* The fields of a call whose only keyword is a common `extra`. Otherwise NULL, perhaps with an exception. */
static PyObject *fields_with_extra(logger *self, const arguments *given) {
    if (PyTuple_GET_SIZE(given->keywords) != 1 || PyTuple_GET_ITEM(given->keywords, 0) != pb_names.extra) return NULL;
    PyObject *fields = packed_fields(self), *extra = given->values[given->count];
    if (fields && extra != Py_None) Py_SETREF(fields, pb_pack_extra(fields, extra, NULL));
    return fields;
}

static PyObject *log_enabled(logger *self, int level, bool with_exception, const arguments *given) {
    if (!given->count) return call_python(self, pb_names._by_keyword, level, with_exception, given, 0);
    if (!self->levels.has_hub) return call_python(self, pb_names._fall_back, level, with_exception, given, 0);

    pb_call call = {pb_now_ns(CLOCK_REALTIME), 0, given->values[0], given->values + 1, given->count - 1,
                    NULL, NULL, NULL};
    pb_caller caller = {self->route, self->name, call.message, level, 1, false};
    PyObject *details = NULL;
    if (!with_exception) {
        details = call.fields = given->keywords ? fields_with_extra(self, given) : packed_fields(self);
        caller.skips_logging = details && given->keywords; /* It may come through a LoggerAdapter. */
    }
    if (!details && !PyErr_Occurred()) {
        details = call_python(self, pb_names._details, level, with_exception, given, given->count);
        if (details && !PyArg_ParseTuple(details, "SSi", &call.fields, &call.exception, &caller.stack_level))
            Py_CLEAR(details);
    }
    if (!details) return NULL;
    pb_call_site *site = pb_caller_site(&caller);
    pb_sent sent = site ? pb_emit_call(site, &call) : PB_FAILED;
    if (site) pb_site_release(site);
    Py_DECREF(details);
    if (sent == PB_NO_HUB) return call_python(self, pb_names._fall_back, level, with_exception, given, 0);
    return sent == PB_FAILED ? NULL : Py_NewRef(Py_None);
}

static inline int hub_takes(logger *self, int level) {
    return level < self->levels.threshold ? 0 : pb_disable_allows(level, self->name);
}

static int is_enabled_with_no_hub(logger *self, int level) {
    pb_route_retry_if_due(self->route);
    if (!pb_level_cache_update(&self->levels, self->route, self->name)) return -1;
    if (self->levels.has_hub) return hub_takes(self, level);
    PyObject *number = PyLong_FromLong(level);
    PyObject *answer = number ? PyObject_CallMethodOneArg((PyObject *)self, pb_names._fall_back_enabled, number) : NULL;
    int enabled = answer ? PyObject_IsTrue(answer) : -1;
    Py_XDECREF(answer);
    Py_XDECREF(number);
    return enabled;
}

/* 1 or 0, or -1 with an exception. */
static inline int is_enabled(logger *self, int level) {
    if (!pb_level_cache_update(&self->levels, self->route, self->name)) return -1;
    return self->levels.has_hub ? hub_takes(self, level) : is_enabled_with_no_hub(self, level);
}

static inline PyObject *log_at(logger *self, int level, bool with_exception, const arguments *given) {
    int enabled = is_enabled(self, level);
    if (enabled <= 0) return enabled ? NULL : Py_NewRef(Py_None);
    return log_enabled(self, level, with_exception, given);
}

#define LEVEL_METHOD(name, level, with_exception)                                                        \
    static PyObject *name(logger *self, PyObject *const *values, Py_ssize_t count, PyObject *keywords) { \
        return log_at(self, level, with_exception, &(arguments){values, count, keywords});               \
    }
LEVEL_METHOD(logger_debug, PB_LEVEL_DEBUG, false)
LEVEL_METHOD(logger_info, PB_LEVEL_INFO, false)
LEVEL_METHOD(logger_warning, PB_LEVEL_WARNING, false)
LEVEL_METHOD(logger_error, PB_LEVEL_ERROR, false)
LEVEL_METHOD(logger_exception, PB_LEVEL_ERROR, true)
LEVEL_METHOD(logger_critical, PB_LEVEL_CRITICAL, false)

static bool read_level(PyObject *object, int *level) {
    if (PyLong_Check(object)) return PyArg_Parse(object, "i", level);
    PyErr_Format(PyExc_TypeError, "level must be an integer, not %R", object);
    return false;
}

static PyObject *logger_log(logger *self, PyObject *const *values, Py_ssize_t count, PyObject *keywords) {
    int level;
    if (!count) return call_python(self, pb_names._by_keyword, 0, false, &(arguments){values, 0, keywords}, 0);
    if (!read_level(values[0], &level)) return NULL;
    return log_at(self, level, false, &(arguments){values + 1, count - 1, keywords});
}

static PyObject *logger_is_enabled_for(logger *self, PyObject *const *values, Py_ssize_t count, PyObject *keywords) {
    int level;
    bool named = keywords && PyTuple_GET_SIZE(keywords) == 1 &&
                 PyUnicode_CompareWithASCIIString(PyTuple_GET_ITEM(keywords, 0), "level") == 0;
    if (count + named != 1 || (keywords && !named))
        return PyErr_Format(PyExc_TypeError, "isEnabledFor() takes one level");
    int enabled = read_level(values[0], &level) ? is_enabled(self, level) : -1;
    return enabled < 0 ? NULL : PyBool_FromLong(enabled);
}

/* The interpreter calls a C method directly only on an object of exactly the type that defines it. So the subclass
 * gets the methods as its own. */
static PyObject *logger_init_subclass(PyObject *subclass, PyObject *Py_UNUSED(ignored)) {
    PyTypeObject *type = (PyTypeObject *)subclass;
    for (PyMethodDef *each = pb_logger_type.tp_methods; type->tp_base == &pb_logger_type && each->ml_name; each++) {
        if (!(each->ml_flags & METH_FASTCALL) || PyDict_GetItemString(type->tp_dict, each->ml_name)) continue;
        PyObject *method = PyDescr_NewMethod(type, each);
        int status = method ? PyObject_SetAttrString(subclass, each->ml_name, method) : -1;
        Py_XDECREF(method);
        if (status < 0) return NULL;
    }
    Py_RETURN_NONE;
}

#define LOG_METHOD(name, function, doc) PB_METHOD(name, function, METH_FASTCALL | METH_KEYWORDS, doc)

PyTypeObject pb_logger_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "pbbackend._core.native.Logger",
    .tp_basicsize = sizeof(logger),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = logger_new,
    .tp_dealloc = logger_dealloc,
    .tp_members =
        (PyMemberDef[]){
            {"name", T_OBJECT, offsetof(logger, name), READONLY, NULL},
            {"_route", T_OBJECT, offsetof(logger, route), READONLY, NULL},
            {0},
        },
    .tp_methods =
        (PyMethodDef[]){
            LOG_METHOD("debug", logger_debug, "Logs `msg % args` at DEBUG."),
            LOG_METHOD("info", logger_info, "Logs `msg % args` at INFO."),
            LOG_METHOD("warning", logger_warning, "Logs `msg % args` at WARNING."),
            LOG_METHOD("warn", logger_warning, "The same as warning."),
            LOG_METHOD("error", logger_error, "Logs `msg % args` at ERROR."),
            LOG_METHOD("exception", logger_exception, "Logs `msg % args` at ERROR, with the exception being handled."),
            LOG_METHOD("critical", logger_critical, "Logs `msg % args` at CRITICAL."),
            LOG_METHOD("fatal", logger_critical, "The same as critical."),
            LOG_METHOD("log", logger_log, "Logs `msg % args` at the given level."),
            LOG_METHOD("isEnabledFor", logger_is_enabled_for, "Whether a record at this level would be logged."),
            PB_METHOD("__init_subclass__", logger_init_subclass, METH_CLASS | METH_NOARGS, NULL),
            {0},
        },
};
