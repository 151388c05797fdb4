/* Every way into a ring. Each makes a draft, and one function, `emit`, publishes it. */
#pragma once

#include "log/py_draft.h"
#include "log/py_site.h"

/* Borrowed from the caller for the whole call. */
typedef struct {
    int64_t time_ns;
    unsigned flags;
    PyObject *message;
    PyObject *const *args;
    Py_ssize_t arg_count;
    PyObject *fields, *exception; /* bytes, or NULL. */
    PyObject *origin;             /* bytes. NULL for the running thread's, if the hub wants one. */
} pb_call;

typedef enum { PB_FAILED = -1, PB_SENT, PB_DROPPED, PB_NO_HUB, PB_TOO_LARGE, PB_MOVED } pb_sent;

/* Never PB_TOO_LARGE, since such a record is handed to the route's Python, nor PB_MOVED. */
pb_sent pb_emit_call(pb_call_site *site, pb_call *call);

/* Starts a draft with the call's message. False if only Python can render that. Runs no Python. */
bool pb_draft_call(pb_draft *record, const pb_call_site *site, const pb_call *call);

/* pb_emit_call, for a caller that has that draft already. */
pb_sent pb_emit_drafted(pb_call_site *site, pb_call *call, pb_draft *record);

/* Methods of Route. */
PyObject *pb_route_emit(pb_route *route, PyObject *args);
PyObject *pb_route_emit_point(pb_route *route, PyObject *const *args, Py_ssize_t count);
PyObject *pb_route_emit_spilled(pb_route *route, PyObject *args);
