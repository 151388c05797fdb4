/* What the log's bindings keep for the process and for each thread. */
#pragma once

#include "ipc/py_common.h"

#define PB_NAMES(X)                                                                                             \
    X(_by_keyword) X(_connect) X(_details) X(_fall_back) X(_fall_back_enabled) X(_pack) X(_render)              \
    X(_send_large) X(args) X(asctime) X(created) X(exc_info) X(exc_text) X(funcName) X(getLevelName)            \
    X(getMessage) X(levelname) X(levelno) X(lineno) X(message) X(msg) X(name) X(pathname) X(process)            \
    X(stack_info) X(thread) X(threshold) X(unknown) X(extra) X(stacklevel) X(root) X(_pbbackend_hub)       \
    X(_logger) X(generation) X(processName) X(taskName) X(threadName) X(msecs)

/* Interned strings. A name that is made anew for each lookup would fill the interpreter's method cache. */
extern struct pb_names {
#define PB_DECLARE(name) PyObject *name;
    PB_NAMES(PB_DECLARE)
} pb_names;

extern PyObject *pb_context_var;  /* The fields of the running task, or None. */
extern uint64_t pb_fork_count;    /* Goes up in a forked child. */
extern uint64_t pb_local_epoch;   /* Goes up when a level may have changed for a reason inside this process. */
extern pid_t pb_pid;
extern PyObject *pb_logging;      /* The module. */
extern PyObject *pb_mapping_class; /* collections.abc.Mapping */

typedef struct {
    unsigned record_flags; /* Added to each record of this thread. */
    bool never_waits;      /* Set on the hub's own threads, and inside a wait. */
} pb_thread_state;
extern _Thread_local pb_thread_state pb_thread;

/* False with an exception. */
bool pb_process_init(void);
void pb_process_reset_in_child(void);

PyObject *pb_mark_hub_thread(PyObject *module, PyObject *args);
PyObject *pb_levels_changed(PyObject *module, PyObject *ignored);
