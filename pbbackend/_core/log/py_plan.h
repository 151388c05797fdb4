/* A plan: what becomes of the calls of one `logging` logger after pb.install(). log/_plan.py works it out and explains
 * its parts, and it is kept here until anything that it rests on changes. */
#pragma once

#include "log/py_route.h"
#include "log/py_watch.h"

typedef struct {
    int references;
    PyObject *logger; /* Only compared: `weak` tells of its end. */
    pb_level_cache epochs;
    pb_watch *shared_watch, *own_watch;
    unsigned class_version;
    long long enabled_from, own_path_from, hub_from;
    int knows_level, has_handlers, stands_in;
    PyObject *name, *lines, *relay;
    PyObject *answer, *weak; /* The first owns all the objects above. */
} pb_plan;

#define PB_PLAN_SLOTS 16384u
extern pb_plan *pb_plans[PB_PLAN_SLOTS];

static inline unsigned pb_plan_home(PyObject *logger) {
    return (unsigned)((uintptr_t)logger * UINT64_C(0x9E3779B97F4A7C15) >> 50);
}

static inline bool pb_plan_holds(pb_plan *plan) {
    return pb_level_cache_is_current(&plan->epochs) &&
           Py_TYPE(plan->logger)->tp_version_tag == plan->class_version && pb_watch_holds(plan->shared_watch) &&
           pb_watch_holds(plan->own_watch);
}

pb_plan *pb_plan_of_slowly(PyObject *logger, pb_route *route, PyObject *planner);

/* A reference for pb_plan_release, or NULL with an exception. `planner(logger)` makes a new one. */
static inline pb_plan *pb_plan_of(PyObject *logger, pb_route *route, PyObject *planner) {
    pb_plan *plan = pb_plans[pb_plan_home(logger)];
    if (!plan || plan->logger != logger || route->retry_ns || !pb_plan_holds(plan))
        return pb_plan_of_slowly(logger, route, planner);
    plan->references++;
    return plan;
}

void pb_plan_destroy(pb_plan *plan);

static inline void pb_plan_release(pb_plan *plan) {
    if (--plan->references == 0) pb_plan_destroy(plan);
}

/* May run Python. */
void pb_plans_forget(void);
