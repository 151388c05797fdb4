/* A route holds this process's connection to a hub, and replaces it when it breaks. Every record goes through one.
 *
 * Between threads the GIL is the lock: all that may run Python comes first, then reserve, copy and publish run none.
 * After anything that may have run Python or released the GIL, a call starts again from the route. */
#pragma once

#include "log/py_connection.h"
#include "log/py_process.h"

typedef struct {
    PyObject_HEAD
    pb_connection *connection;
    bool resolved; /* With no connection: the last search found no hub. */
    uint64_t fork_count;
    int64_t retry_ns; /* When to search again, on the monotonic clock. 0 for never. */
} pb_route;

/* Takes over the reference to `connection`. May run Python. */
void pb_route_set(pb_route *route, pb_connection *connection, bool resolved);

/* Makes the next use of the route search for a hub, if it is time to. */
void pb_route_retry_if_due(pb_route *route);

pb_connection *pb_route_connect(pb_route *route);

/* Borrowed. NULL if there is no hub, or with an exception. May run Python. */
static inline pb_connection *pb_route_connection(pb_route *route) {
    return route->connection && route->fork_count == pb_fork_count ? route->connection : pb_route_connect(route);
}

/* Forgets the connection, if it is still the route's. May run Python. */
void pb_route_disconnect(pb_route *route, pb_connection *connection);

/* A logger name's level, cached. Starts zeroed. `shared_epoch` is mapped for as long as `local_epoch` is current. */
typedef struct {
    uint64_t local_epoch;
    _Atomic uint32_t *shared_epoch;
    uint32_t seen_epoch;
    bool has_hub;
    long threshold;
} pb_level_cache;

bool pb_level_cache_refresh(pb_level_cache *cache, pb_route *route, PyObject *name);

static inline bool pb_level_cache_is_current(const pb_level_cache *cache) {
    return cache->local_epoch == pb_local_epoch &&
           atomic_load_explicit(cache->shared_epoch, memory_order_relaxed) == cache->seen_epoch;
}

/* False with an exception. */
static inline bool pb_level_cache_update(pb_level_cache *cache, pb_route *route, PyObject *name) {
    return pb_level_cache_is_current(cache) || pb_level_cache_refresh(cache, route, name);
}
