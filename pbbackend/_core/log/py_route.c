#include "log/py_route.h"

#include "ipc/clock.h"

void pb_route_set(pb_route *route, pb_connection *connection, bool resolved) {
    pb_connection *old = route->connection;
    route->connection = connection;
    route->resolved = resolved;
    route->fork_count = pb_fork_count;
    route->retry_ns = 0;
    pb_local_epoch++;
    Py_XDECREF(old);
}

void pb_route_disconnect(pb_route *route, pb_connection *connection) {
    if (route->connection == connection) pb_route_set(route, NULL, false);
}

void pb_route_retry_if_due(pb_route *route) {
    if (route->retry_ns && pb_now_ns(CLOCK_MONOTONIC) >= route->retry_ns) pb_route_set(route, NULL, false);
}

pb_connection *pb_route_connect(pb_route *route) {
    pb_route_retry_if_due(route);
    for (;;) {
        if (route->fork_count != pb_fork_count) pb_route_set(route, NULL, false);
        if (route->connection || route->resolved) return route->connection;
        PyObject *result = PyObject_CallMethodNoArgs((PyObject *)route, pb_names._connect);
        if (!result) return NULL;
        if (PyFloat_Check(result) && route->resolved && !route->connection)
            route->retry_ns = pb_now_ns(CLOCK_MONOTONIC) + (int64_t)(PyFloat_AS_DOUBLE(result) * PB_SECOND);
        Py_DECREF(result);
    }
}

bool pb_level_cache_refresh(pb_level_cache *cache, pb_route *route, PyObject *name) {
    static _Atomic uint32_t no_hub_epoch;
    for (;;) {
        pb_connection *connection = pb_route_connection(route);
        if (PyErr_Occurred()) return false;
        pb_level_cache fresh = {.local_epoch = pb_local_epoch, .has_hub = connection != NULL};
        fresh.shared_epoch = connection ? &connection->control->level_epoch : &no_hub_epoch;
        fresh.seen_epoch = atomic_load(fresh.shared_epoch);
        if (connection && (atomic_load(&connection->control->closed) || !atomic_load(&connection->slot->in_use))) {
            pb_route_disconnect(route, connection);
            continue;
        }
        if (connection) {
            Py_INCREF(connection);
            PyObject *level = PyObject_CallMethodOneArg((PyObject *)connection, pb_names.threshold, name);
            Py_DECREF(connection);
            fresh.threshold = level ? PyLong_AsLong(level) : -1;
            Py_XDECREF(level);
            if (PyErr_Occurred()) return false;
        }
        *cache = fresh; /* If an epoch has moved on meanwhile, the next call comes here again. */
        return true;
    }
}
