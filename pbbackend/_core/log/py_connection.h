/* The type HubConnection: the ring that this process alone writes to one hub. */
#pragma once

#include "ipc/py_common.h"
#include "log/hub_layout.h"

extern PyTypeObject pb_connection_type;

typedef struct {
    PyObject_HEAD
    pb_ring_writer writer;
    uint64_t id; /* No other connection of this process has it. */
    pb_control *control;
    pb_slot *slot;
    int64_t probed_ns; /* When the hub was last known to live. */
    uint32_t generation, sites_used;
    int drops_when_full;
    unsigned wants;     /* What the hub's formats need of a record's origin. */
    PyObject *redactor; /* See log/_redaction.py. NULL if the hub redacts nothing. */
    PyObject *clues;    /* See py_clues.h. None if some entry has none. */
    PyObject *control_object, *claim, *mapping;
    PyObject *worker;     /* The name on its records. */
    PyObject *point_site; /* The description of its points' site, or NULL before the first point. */
} pb_connection;
