/* The writer's side of the log.
 *
 * A Logger sends through a Route, which holds this process's Link to a hub and replaces it when it breaks. Between
 * threads the GIL is the lock: all that may run Python comes first, then reserve, copy and publish run none. After
 * anything that may have run Python or released the GIL, a call starts again from the Route. */
#pragma once

#include "ipc/py_ipc.h"
#include "log/record_layout.h"

extern PyTypeObject pb_link_type, pb_route_type, pb_logger_type, pb_drain_type;

#define PB_NAMES(X)                                                                                             \
    X(_by_keyword) X(_connect) X(_details) X(_fall_back) X(_fall_back_enabled) X(_level_for) X(_pack) X(_render) \
    X(args) X(asctime) X(created) X(exc_info) X(exc_text) X(funcName) X(levelno) X(lineno) X(message) X(msg)     \
    X(name) X(pathname) X(process) X(stack_info) X(unknown) \
    X(_describe) X(_from_pbbackend_hub) X(_send_large)

/* Interned strings. A name that is made anew for each lookup would fill the interpreter's method cache. */
extern struct pb_names {
#define PB_DECLARE(name) PyObject *name;
    PB_NAMES(PB_DECLARE)
} pb_names;

extern PyObject *pb_context_var;  /* The fields of the running task, or None. */
extern uint64_t pb_fork_count;    /* Goes up in a forked child. */
extern uint64_t pb_local_epoch;   /* Goes up when a level may have changed for a reason inside this process. */
extern pid_t pb_pid;

typedef struct {
    unsigned record_flags; /* Added to each record of this thread. */
    bool never_waits;      /* Set on the hub's own threads, and inside a wait. */
} pb_thread_state;
extern _Thread_local pb_thread_state pb_thread;

typedef struct {
    PyObject_HEAD
    pb_ring_writer writer;
    uint64_t id; /* No other Link of this process has it. */
    pb_control *control;
    pb_slot *slot;
    int64_t probed_ns; /* When the hub was last known to live. */
    uint32_t generation, sites_used;
    int drops;
    PyObject *control_object, *claim, *mapping;
} pb_link;

typedef struct {
    PyObject_HEAD
    pb_link *link;
    bool settled; /* With no link: there is no hub, and no need to look again. */
    uint64_t fork_count;
} pb_route;

pb_link *pb_route_connect(pb_route *route);

/* Borrowed. NULL if there is no hub, or with an exception. May run Python. */
static inline pb_link *pb_route_link(pb_route *route) {
    return route->link && route->fork_count == pb_fork_count ? route->link : pb_route_connect(route);
}

/* Forgets the link, if it is still the route's. May run Python. */
void pb_route_lose(pb_route *route, pb_link *link);

/* A logger name's level, cached. Starts zeroed. `shared_epoch` is mapped for as long as `local_epoch` is current. */
typedef struct {
    uint64_t local_epoch;
    _Atomic uint32_t *shared_epoch;
    uint32_t seen_epoch;
    bool has_hub;
    long threshold;
} pb_gate;

bool pb_gate_refresh(pb_gate *gate, pb_route *route, PyObject *name);

/* False with an exception. */
static inline bool pb_gate_update(pb_gate *gate, pb_route *route, PyObject *name) {
    return (gate->local_epoch == pb_local_epoch &&
            atomic_load_explicit(gate->shared_epoch, memory_order_relaxed) == gate->seen_epoch) ||
           pb_gate_refresh(gate, route, name);
}

/* All compared by identity. */
typedef struct {
    PyObject *where; /* A code object; or, for a LogRecord, its file name. */
    PyObject *name;
    pb_route *route;
    int position; /* The instruction; or the line. */
    int level;
} pb_site_key;

typedef struct {
    pb_site_key key;
    int references;
    PyObject *file, *function;
    int line;
    PyObject *message; /* The first one logged here, which the hub is told. NULL if it was not a short str. */
    int arg_count;     /* That the hub can format into it; -1 if it cannot. */
    char conversions[PB_MAX_ARGS];
    uint64_t link_id; /* For which `id` and `description` stand. */
    uint16_t id;
    PyObject *description;
    pb_gate gate; /* Only for a LogRecord's site. */
} pb_call_site;

/* Both return a reference for pb_site_release. The first gives NULL if there is none, the second with an exception. */
pb_call_site *pb_site_find(const pb_site_key *key);
pb_call_site *pb_site_add(const pb_site_key *key, PyObject *file, int line, PyObject *function, PyObject *message);
void pb_site_destroy(pb_call_site *site);

static inline void pb_site_release(pb_call_site *site) {
    if (--site->references == 0) pb_site_destroy(site);
}

/* Tells the route's link about the site, unless the link changes meanwhile. False with an exception. */
bool pb_site_publish(pb_call_site *site);

/* Borrowed from the caller for the whole call. */
typedef struct {
    int64_t time_ns;
    unsigned flags;
    PyObject *message;
    PyObject *const *args;
    Py_ssize_t arg_count;
    PyObject *fields, *exception; /* bytes, or NULL. */
} pb_call;

typedef enum { PB_FAILED = -1, PB_SENT, PB_DROPPED, PB_NO_HUB, PB_TOO_LARGE } pb_sent;

/* Never PB_TOO_LARGE: such a record is handed to the route's Python. */
pb_sent pb_send_call(pb_call_site *site, const pb_call *call);
PyObject *pb_route_put(pb_route *route, PyObject *args);
PyObject *pb_route_put_point(pb_route *route, PyObject *const *args, Py_ssize_t count);
PyObject *pb_route_forward(pb_route *route, PyObject *record);
PyObject *pb_set_record_class(PyObject *module, PyObject *args);
