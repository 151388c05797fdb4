#include "log/py_plan.h"

#define PROBES 8 /* A logger's plan is in one of this many slots, from its home on. */
#define SPARE_FRAMES 60
#define RECENT_PLANS 32

pb_plan *pb_plans[PB_PLAN_SLOTS];

void pb_plan_destroy(pb_plan *plan) {
    Py_XDECREF(plan->weak);
    Py_XDECREF(plan->answer);
    PyMem_Free(plan);
}

static void replace(pb_plan **slot, pb_plan *plan) {
    pb_plan *old = *slot;
    *slot = plan;
    if (old) pb_plan_release(old); /* Last, because it can run Python. */
}

/* The slot with the logger's plan; or else a free one; or else its home. */
static pb_plan **slot_of(PyObject *logger) {
    pb_plan **free_slot = NULL;
    for (unsigned home = pb_plan_home(logger), i = 0; i < PROBES; i++) {
        pb_plan **slot = &pb_plans[(home + i) % PB_PLAN_SLOTS];
        if (*slot && (*slot)->logger == logger) return slot;
        if (!*slot && !free_slot) free_slot = slot;
    }
    return free_slot ? free_slot : &pb_plans[pb_plan_home(logger)];
}

void pb_plans_forget(void) {
    for (unsigned i = 0; i < PB_PLAN_SLOTS; i++)
        if (pb_plans[i]) replace(&pb_plans[i], NULL);
}

static PyObject *logger_has_ended(PyObject *address, PyObject *Py_UNUSED(weak)) {
    PyObject *logger = PyLong_AsVoidPtr(address);
    pb_plan **slot = slot_of(logger);
    if (*slot && (*slot)->logger == logger) replace(slot, NULL);
    Py_RETURN_NONE;
}

static PyObject *weak_reference(PyObject *logger) {
    static PyMethodDef definition = PB_METHOD("logger_has_ended", logger_has_ended, METH_O, NULL);
    PyObject *made = PyLong_FromVoidPtr(logger);
    if (made) Py_SETREF(made, PyCFunction_New(&definition, made));
    if (made) Py_SETREF(made, PyWeakref_NewRef(logger, made));
    return made;
}

/* A stale plan keeps its logger's former handlers, and so their files. A program that makes a logger for each job
 * would pile them up until the next full collection. */
static void drop_recent_if_stale(pb_plan **newest) {
    static pb_plan **recent[RECENT_PLANS];
    static unsigned count;
    recent[count++ % RECENT_PLANS] = newest;
    for (unsigned i = 0; i < RECENT_PLANS; i++)
        if (recent[i] && *recent[i] && !pb_watch_holds((*recent[i])->own_watch)) replace(recent[i], NULL);
}

static bool fill(pb_plan *plan, pb_route *route, PyObject *planner) {
    /* The epochs come first: if one moves on while Python works, the plan serves only this call. */
    if (!pb_level_cache_refresh(&plan->epochs, route, pb_names.name)) return false;
    plan->class_version = pb_type_version(Py_TYPE(plan->logger));
    if (!(plan->weak = weak_reference(plan->logger)) || !(plan->answer = PyObject_CallOneArg(planner, plan->logger)))
        return false;
    if (!PyTuple_Check(plan->answer)) return PyErr_Format(PyExc_TypeError, "expected a Plan");
    return PyArg_ParseTuple(plan->answer, "O!O!UpLLLppO!O", &pb_watch_type, &plan->shared_watch, &pb_watch_type,
                            &plan->own_watch, &plan->name, &plan->knows_level, &plan->enabled_from,
                            &plan->own_path_from, &plan->hub_from, &plan->has_handlers, &plan->stands_in,
                            &PyTuple_Type, &plan->lines, &plan->relay);
}

/* A call may come just under the recursion limit, as from `except RecursionError`, and planning takes more frames. */
static bool fill_at_any_depth(pb_plan *plan, pb_route *route, PyObject *planner) {
    static _Thread_local bool is_retrying;
    if (fill(plan, route, planner)) return true;
    if (is_retrying || !PyErr_ExceptionMatches(PyExc_RecursionError)) return false;
    PyErr_Clear();
    Py_CLEAR(plan->weak);
    Py_CLEAR(plan->answer);
    is_retrying = true;
    Py_SetRecursionLimit(Py_GetRecursionLimit() + SPARE_FRAMES);
    bool is_filled = fill(plan, route, planner);
    if (Py_GetRecursionLimit() > SPARE_FRAMES) Py_SetRecursionLimit(Py_GetRecursionLimit() - SPARE_FRAMES);
    is_retrying = false;
    return is_filled;
}

pb_plan *pb_plan_of_slowly(PyObject *logger, pb_route *route, PyObject *planner) {
    pb_route_retry_if_due(route);
    pb_plan *plan = *slot_of(logger);
    if (plan && plan->logger == logger && pb_plan_holds(plan)) {
        plan->references++;
        return plan;
    }
    if (!(plan = PyMem_Malloc(sizeof *plan))) return (pb_plan *)PyErr_NoMemory();
    *plan = (pb_plan){.references = 2, .logger = logger};
    if (!fill_at_any_depth(plan, route, planner)) {
        pb_plan_destroy(plan);
        return NULL;
    }
    pb_plan **slot = slot_of(logger);
    replace(slot, plan);
    drop_recent_if_stale(slot);
    return plan;
}
