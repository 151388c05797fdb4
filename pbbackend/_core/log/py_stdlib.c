/* None of these has a Python frame. So on `logging`'s own path, the stack is just as it would be without them. */
#include "log/py_stdlib.h"

#include "log/py_forward.h"
#include "log/py_native_path.h"
#include "log/py_route_type.h"
#include "log/py_site.h"

enum { DEBUG, INFO, WARNING, ERROR, CRITICAL, LOG, IS_ENABLED_FOR, CALL_HANDLERS, METHOD_COUNT };
#define FUNCTION_COUNT (LOG + 1) /* The first methods are functions of the module too. */

static struct {
    bool is_installed;
    pb_route *route;
    PyObject *planner, *deliver, *reserved;
    PyObject *methods[METHOD_COUNT], *functions[FUNCTION_COUNT]; /* Those that were there before. */
    PyObject *names[FUNCTION_COUNT];
} state;

/* NULL with no exception if the call must do without one: Python is shutting down, or the logger is too odd to read.
 * Any other exception may be a signal handler's, and is the caller's to see. */
static inline pb_plan *plan_of(PyObject *logger) {
    pb_plan *plan = state.is_installed ? pb_plan_of(logger, state.route, state.planner) : NULL;
    if (!plan && (PyErr_ExceptionMatches(PyExc_AttributeError) || PyErr_ExceptionMatches(PyExc_TypeError)))
        PyErr_WriteUnraisable(state.planner);
    return plan;
}

__attribute__((noinline)) static PyObject *own_path(int method, PyObject *logger, const pb_arguments *given) {
    if (PyErr_Occurred()) return NULL;
    PyObject *small[12];
    size_t total = (size_t)(given->count + (given->keywords ? PyTuple_GET_SIZE(given->keywords) : 0));
    PyObject **stack = total < sizeof small / sizeof *small ? small : PyMem_New(PyObject *, total + 1);
    if (!stack) return PyErr_NoMemory();
    stack[0] = logger;
    for (size_t i = 0; i < total; i++) stack[i + 1] = given->values[i];
    PyObject *previous = Py_NewRef(state.methods[method]);
    PyObject *result = PyObject_Vectorcall(previous, stack, (size_t)given->count + 1, given->keywords);
    Py_DECREF(previous);
    if (stack != small) PyMem_Free(stack);
    return result;
}

/* `skipped` arguments stand before the message. */
static inline PyObject *log_at(int method, int level, PyObject *logger, const pb_arguments *given, int skipped) {
    pb_plan *plan = given->count > skipped ? plan_of(logger) : NULL;
    if (!plan) return own_path(method, logger, given);
    int done = level < plan->enabled_from;
    if (!done && level < plan->own_path_from)
        done = pb_native_path(plan, state.route, state.reserved, level,
                              &(pb_arguments){given->values + skipped, given->count - skipped, given->keywords});
    pb_plan_release(plan);
    return done > 0 ? Py_NewRef(Py_None) : own_path(method, logger, given);
}

static bool read_level(PyObject *const *values, Py_ssize_t count, int *level) {
    int overflow = 1;
    long wide = count && PyLong_CheckExact(values[0]) ? PyLong_AsLongAndOverflow(values[0], &overflow) : 0;
    *level = (int)wide;
    return !overflow && wide == *level;
}

#define ARGUMENTS PyObject *const *values, Py_ssize_t count, PyObject *keywords
#define GIVEN (&(pb_arguments){values, count, keywords})

static PyObject *method_log(PyObject *logger, ARGUMENTS) {
    int level;
    return read_level(values, count, &level) ? log_at(LOG, level, logger, GIVEN, 1) : own_path(LOG, logger, GIVEN);
}

static PyObject *method_isEnabledFor(PyObject *logger, ARGUMENTS) {
    pb_plan *plan = plan_of(logger); /* In any case, because that brings the hub's levels up to date. */
    if (!plan) return own_path(IS_ENABLED_FOR, logger, GIVEN);
    int level;
    bool is_known = plan->knows_level && count == 1 && !keywords && read_level(values, count, &level);
    bool is_enabled = is_known && level >= plan->enabled_from;
    pb_plan_release(plan);
    return is_known ? PyBool_FromLong(is_enabled) : own_path(IS_ENABLED_FOR, logger, GIVEN);
}

/* The relay is a generator. It yields the call that runs the handlers, and is sent that call's result. */
static PyObject *run_relay(PyObject *relay, PyObject *logger, PyObject *record) {
    PyObject *generator = PyObject_CallFunctionObjArgs(relay, logger, record, NULL), *call = NULL, *result = NULL;
    if (generator && PyIter_Send(generator, Py_None, &call) == PYGEN_NEXT) {
        PyObject *handled = PyObject_CallNoArgs(call);
        if (handled) PyIter_Send(generator, handled, &result);
        Py_XDECREF(handled);
    }
    Py_XDECREF(call);
    Py_XDECREF(generator);
    return result || PyErr_Occurred() ? result : PyErr_Format(PyExc_TypeError, "expected a relay to yield");
}

static PyObject *handle_and_send(pb_plan *plan, PyObject *logger, const pb_arguments *given) {
    PyObject *record = given->values[0];
    PyObject *result = plan->has_handlers ? own_path(CALL_HANDLERS, logger, given) : Py_NewRef(Py_None);
    int is_sent = result ? pb_forward(state.route, record, &(pb_stand_in){plan->hub_from, 0}) : -1;
    if (is_sent == 0) {
        PyObject *delivered = PyObject_CallFunction(state.deliver, "OL", record, plan->hub_from);
        is_sent = delivered ? 1 : -1;
        Py_XDECREF(delivered);
    }
    if (is_sent < 0) Py_CLEAR(result);
    return result;
}

static PyObject *method_callHandlers(PyObject *logger, ARGUMENTS) {
    pb_plan *plan = count == 1 && !keywords ? plan_of(logger) : NULL;
    if (!plan) return own_path(CALL_HANDLERS, logger, GIVEN);
    PyObject *result = plan->relay != Py_None ? run_relay(plan->relay, logger, values[0])
                       : plan->stands_in      ? handle_and_send(plan, logger, GIVEN)
                                              : own_path(CALL_HANDLERS, logger, GIVEN);
    pb_plan_release(plan);
    return result;
}

/* The functions call basicConfig if the root logger has no handler. Here the hub counts as one. */
static PyObject *call_root(int function, PyObject *logging, const pb_arguments *given) {
    PyObject *root = state.is_installed ? PyObject_GetAttr(logging, pb_names.root) : NULL;
    pb_plan *plan = root ? plan_of(root) : NULL;
    PyObject *callee = NULL;
    if (!PyErr_Occurred())
        callee = plan && plan->stands_in ? PyObject_GetAttr(root, state.names[function])
                                         : Py_NewRef(state.functions[function]);
    if (plan) pb_plan_release(plan);
    Py_XDECREF(root);
    if (callee) Py_SETREF(callee, PyObject_Vectorcall(callee, given->values, (size_t)given->count, given->keywords));
    return callee;
}

#define LEVELS(X) X(debug, DEBUG) X(info, INFO) X(warning, WARNING) X(error, ERROR) X(critical, CRITICAL)
#define DEFINE_METHOD(name, NAME)                                 \
    static PyObject *method_##name(PyObject *logger, ARGUMENTS) { \
        return log_at(NAME, PB_LEVEL_##NAME, logger, GIVEN, 0);   \
    }
#define DEFINE_FUNCTION(name, NAME) \
    static PyObject *function_##name(PyObject *logging, ARGUMENTS) { return call_root(NAME, logging, GIVEN); }
LEVELS(DEFINE_METHOD)
LEVELS(DEFINE_FUNCTION)
DEFINE_FUNCTION(log, LOG)

#define ENTRY(kind, name, parameters, doc) \
    PB_METHOD(#name, kind##_##name, METH_FASTCALL | METH_KEYWORDS, #name "($self, /, " parameters ")\n--\n\n" doc),
#define LEVEL_ENTRY(kind, name, NAME) ENTRY(kind, name, "msg, *args, **kwargs", "Logs `msg % args` at " #NAME ".")
#define METHOD_ENTRY(name, NAME) LEVEL_ENTRY(method, name, NAME)
#define FUNCTION_ENTRY(name, NAME) LEVEL_ENTRY(function, name, NAME)
#define LOG_ENTRY(kind) ENTRY(kind, log, "level, msg, *args, **kwargs", "Logs `msg % args` at the given level.")

static PyMethodDef methods[METHOD_COUNT] = {
    LEVELS(METHOD_ENTRY) LOG_ENTRY(method)
    ENTRY(method, isEnabledFor, "level", "Whether a record at this level would be logged.")
    ENTRY(method, callHandlers, "record", "Passes the record to the handlers, and then to the hub.")
};
static PyMethodDef functions[FUNCTION_COUNT] = {LEVELS(FUNCTION_ENTRY) LOG_ENTRY(function)};

static PyObject *replacement(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *owner, *name, *previous;
    if (!PyArg_ParseTuple(args, "OUO", &owner, &name, &previous)) return NULL;
    bool is_method = PyType_Check(owner);
    for (int i = 0; i < (is_method ? METHOD_COUNT : FUNCTION_COUNT); i++) {
        if (PyUnicode_CompareWithASCIIString(name, methods[i].ml_name) != 0) continue;
        if (is_method) {
            Py_XSETREF(state.methods[i], Py_NewRef(previous));
            return PyDescr_NewMethod((PyTypeObject *)owner, &methods[i]);
        }
        Py_XSETREF(state.functions[i], Py_NewRef(previous));
        Py_XSETREF(state.names[i], Py_NewRef(name));
        PyObject *made = PyModule_GetNameObject(owner); /* With it, pickle finds the function by its name. */
        if (made) Py_SETREF(made, PyCFunction_NewEx(&functions[i], owner, made));
        return made;
    }
    return PyErr_Format(PyExc_ValueError, "there is no replacement for %R", name);
}

static PyObject *install(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *route, *planner, *deliver, *reserved;
    if (!PyArg_ParseTuple(args, "O!OOO!", &pb_route_type, &route, &planner, &deliver, &PyFrozenSet_Type, &reserved))
        return NULL;
    Py_XSETREF(state.route, (pb_route *)Py_NewRef(route));
    Py_XSETREF(state.planner, Py_NewRef(planner));
    Py_XSETREF(state.deliver, Py_NewRef(deliver));
    Py_XSETREF(state.reserved, Py_NewRef(reserved));
    state.is_installed = true;
    pb_local_epoch++;
    Py_RETURN_NONE;
}

static PyObject *uninstall(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored)) {
    state.is_installed = false;
    pb_plans_forget();
    Py_RETURN_NONE;
}

/* The collector cannot see into plans, so before a full collection they let go of what they hold. */
static PyObject *on_collection(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    PyObject *generation = count == 2 && PyDict_Check(args[1]) ? PyDict_GetItem(args[1], pb_names.generation) : NULL;
    if (generation && PyLong_CheckExact(generation) && PyLong_AsLong(generation) >= 2) pb_plans_forget();
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *forget_sites(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored)) {
    pb_sites_forget();
    Py_RETURN_NONE;
}

PyMethodDef pb_stdlib_functions[] = {
    PB_METHOD("replacement", replacement, METH_VARARGS, NULL),
    PB_METHOD("install", install, METH_VARARGS, NULL),
    PB_METHOD("uninstall", uninstall, METH_NOARGS, NULL),
    PB_METHOD("on_collection", on_collection, METH_FASTCALL, NULL),
    PB_METHOD("forget_sites", forget_sites, METH_NOARGS, NULL),
    {0},
};
