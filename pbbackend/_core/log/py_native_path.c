#include "log/py_native_path.h"

#include "log/py_caller.h"
#include "log/py_emit.h"
#include "log/py_extra.h"
#include "log/py_forward.h"
#include "log/py_line.h"
#include "log/py_origin.h"

enum { FAILED = -1, DECLINED, DONE };

/* `logging`'s own path meets an ordinary error again, and reports it in its own way. */
static int after_error(void) {
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return FAILED;
    PyErr_Clear();
    return DECLINED;
}

static bool is_named(PyObject *keyword, PyObject *name) {
    return keyword == name || PyUnicode_Compare(keyword, name) == 0;
}

/* False for a traceback, a stack, or anything unusual. */
static bool read_keywords(const pb_arguments *given, PyObject **extra, int *stack_level) {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(given->keywords); i++) {
        PyObject *keyword = PyTuple_GET_ITEM(given->keywords, i), *value = given->values[given->count + i];
        if (is_named(keyword, pb_names.extra)) {
            *extra = value == Py_None ? NULL : value;
        } else if (is_named(keyword, pb_names.stacklevel)) {
            int overflow;
            long number = PyLong_CheckExact(value) ? PyLong_AsLongAndOverflow(value, &overflow) : 0;
            if (number < 1 || number > INT_MAX) return false;
            *stack_level = (int)number;
        } else if ((value != Py_None && value != Py_False) ||
                   !(is_named(keyword, pb_names.exc_info) || is_named(keyword, pb_names.stack_info))) {
            return false;
        }
    }
    return true;
}

static bool is_acceptable(PyObject *extra, PyObject *reserved) {
    if (!PyDict_CheckExact(extra)) return false;
    PyObject *key;
    for (Py_ssize_t at = 0; PyDict_Next(extra, &at, &key, NULL);)
        if (!PyUnicode_CheckExact(key) || PySet_Contains(reserved, key)) return false;
    return true;
}

/* NULL, perhaps with an exception, if the call must take `logging`'s own path. */
static PyObject *fields_with(PyObject *extra, PyObject *reserved) {
    PyObject *fields = pb_logging_fields(NULL);
    if (!fields || !extra) return fields;
    Py_SETREF(fields, pb_pack_extra(fields, extra, reserved));
    return fields || PyErr_Occurred() || !is_acceptable(extra, reserved) ? fields : pb_logging_fields(extra);
}

/* LogRecord.getMessage. NULL, perhaps with an exception, if the call had better take `logging`'s own path. */
static PyObject *message_of(const pb_call *call) {
    static _Thread_local bool is_rendering; /* A `__repr__` may log its own object. */
    if (is_rendering) return NULL;
    PyObject *args = NULL, *first = call->arg_count == 1 ? call->args[0] : NULL;
    if (first && PyDict_CheckExact(first) && PyDict_GET_SIZE(first)) {
        args = Py_NewRef(first);
    } else if (first && !PyTuple_CheckExact(first) && !PyList_CheckExact(first) && !PyUnicode_Check(first) &&
               PyMapping_Check(first) && PyObject_IsInstance(first, pb_mapping_class)) {
        return NULL;
    } else if ((args = PyTuple_New(call->arg_count))) {
        for (Py_ssize_t i = 0; i < call->arg_count; i++) PyTuple_SET_ITEM(args, i, Py_NewRef(call->args[i]));
    }
    is_rendering = true;
    PyObject *text = args ? PyObject_Str(call->message) : NULL;
    if (text && !PyUnicode_CheckExact(text)) Py_CLEAR(text);
    if (text && call->arg_count) Py_SETREF(text, PyUnicode_Format(text, args));
    is_rendering = false;
    Py_XDECREF(args);
    return text;
}

/* One of a plan's `lines`: see Line in log/_plan.py. */
typedef struct {
    long long from, below;
    unsigned flags, wants;
    PyObject *format, *write;
} line;

static bool read_line(PyObject *item, line *found) {
    if (!PyTuple_Check(item) || PyTuple_GET_SIZE(item) != 6 ||
        !Py_IS_TYPE(PyTuple_GET_ITEM(item, 4), &pb_line_format_type))
        return PyErr_Format(PyExc_TypeError, "expected a Line");
    long long numbers[4];
    for (int i = 0; i < 4; i++) numbers[i] = PyLong_AsLongLong(PyTuple_GET_ITEM(item, i));
    *found = (line){numbers[0], numbers[1], (unsigned)numbers[2] & PB_ALL_SHOWN, (unsigned)numbers[3],
                    PyTuple_GET_ITEM(item, 4), PyTuple_GET_ITEM(item, 5)};
    return !PyErr_Occurred();
}

#define MAX_LINES 8

/* All lines are made first and the hub's record is sent next, so that up to then the call can still be declined. */
__attribute__((noinline)) static int send_with_lines(pb_plan *plan, pb_call_site *site, pb_call *call,
                                                     pb_draft *record) {
    int level = site->key.level, count = 0;
    line lines[MAX_LINES];
    unsigned wants = 0;
    if (PyTuple_GET_SIZE(plan->lines) > MAX_LINES) return DECLINED;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(plan->lines); i++) {
        if (!read_line(PyTuple_GET_ITEM(plan->lines, i), &lines[count])) return FAILED;
        if (level < lines[count].from || level >= lines[count].below) continue;
        call->flags |= lines[count].flags;
        wants |= lines[count++].wants;
    }
    PyObject *origin = wants ? pb_current_origin(wants) : NULL, *texts[MAX_LINES];
    if (wants && !origin) return after_error();
    pb_draft_add_optional(record, origin, PB_RECORD_ORIGIN);
    int made = 0;
    while (made < count && (texts[made] = pb_line_of(lines[made].format, site, record))) made++;
    int outcome = made < count ? after_error() : DONE;
    if (outcome == DONE && level >= plan->hub_from) {
        pb_sent sent = pb_emit_call(site, call);
        outcome = sent == PB_FAILED ? FAILED : sent == PB_NO_HUB ? DECLINED : DONE;
    }
    for (int i = 0; i < made; i++) {
        PyObject *result = outcome == DONE ? PyObject_CallOneArg(lines[i].write, texts[i]) : NULL;
        if (outcome == DONE && !result) outcome = FAILED;
        Py_XDECREF(result);
        Py_DECREF(texts[i]);
    }
    Py_XDECREF(origin);
    return outcome;
}

static inline int send(pb_plan *plan, pb_call_site *site, pb_call *call) {
    pb_draft record;
    PyObject *text = NULL;
    bool is_drafted = pb_draft_call(&record, site, call);
    if (!is_drafted) {
        if (!(text = message_of(call))) return after_error();
        call->message = text, call->arg_count = 0;
        is_drafted = pb_draft_call(&record, site, call);
    }
    int outcome = DECLINED;
    if (is_drafted && PyTuple_GET_SIZE(plan->lines)) {
        outcome = send_with_lines(plan, site, call, &record);
    } else if (is_drafted) {
        pb_sent sent = pb_emit_drafted(site, call, &record);
        outcome = sent == PB_FAILED ? FAILED : sent == PB_NO_HUB ? DECLINED : DONE;
    }
    Py_XDECREF(text);
    return outcome;
}

int pb_native_path(pb_plan *plan, pb_route *route, PyObject *reserved, int level, const pb_arguments *given) {
    pb_caller caller = {route, plan->name, given->values[0], level, 1, true};
    PyObject *extra = NULL;
    if (PyDict_Check(caller.message) || !pb_clock_is_real()) return DECLINED; /* The first may be structlog's. */
    if (given->keywords && !read_keywords(given, &extra, &caller.stack_level)) return DECLINED;
    if (level < plan->hub_from && !PyTuple_GET_SIZE(plan->lines))
        return !extra || is_acceptable(extra, reserved) ? DONE : DECLINED;

    pb_call call = {pb_now_ns(CLOCK_REALTIME), PB_RECORD_VIA_LOGGING, given->values[0], given->values + 1,
                    given->count - 1, fields_with(extra, reserved), NULL, NULL};
    pb_call_site *site = call.fields ? pb_caller_site(&caller) : NULL;
    int outcome = !site ? after_error() : site->key.where == Py_None ? DECLINED : send(plan, site, &call);
    if (site) pb_site_release(site);
    Py_XDECREF(call.fields);
    return outcome;
}
