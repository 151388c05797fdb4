/* The cache of call sites, and publishing them in a ring's table. */
#pragma once

#include "log/py_route.h"
#include "log/record.h"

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
    uint64_t connection_id; /* The connection that `id` and `description` are valid for. */
    uint16_t id;
    PyObject *description;
    pb_level_cache levels; /* Only for a LogRecord's site, */
    PyObject *level_name;  /* as is this: what `logging` calls its level. NULL before the first record. */
    pb_site *loaded;       /* For the lines that this process writes itself. NULL before the first. */
} pb_call_site;

/* Both return a reference for pb_site_release. The first gives NULL if there is none, the second with an exception. */
pb_call_site *pb_site_find(const pb_site_key *key);
pb_call_site *pb_site_add(const pb_site_key *key, PyObject *file, int line, PyObject *function, PyObject *message);
void pb_site_destroy(pb_call_site *site);

static inline void pb_site_release(pb_call_site *site) {
    if (--site->references == 0) pb_site_destroy(site);
}

/* Empties the cache. May run Python. */
void pb_sites_forget(void);

/* Tells the route's connection about the site, unless the connection changes meanwhile. False with an exception. */
bool pb_site_publish(pb_call_site *site);
