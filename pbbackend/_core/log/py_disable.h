/* The level that `logging.disable` has set. Asking `logging` takes longer than a whole log call, so the answer is kept
 * until any attribute of its manager changes. */
#pragma once

#include "log/py_watch.h"

extern struct pb_disable {
    long level;           /* Records up to this level are disabled. LONG_MIN if none are. */
    uint64_t seen_change; /* What PB_MANAGER_CHANGE was before `level` was read. */
    PyObject *manager, *attributes;
} pb_disable;

#define PB_MANAGER_CHANGE PB_DICT_VERSION(pb_disable.attributes)

/* False with an exception. */
bool pb_disable_init(PyObject *logging);

int pb_disable_allows_slowly(int level, PyObject *logger_name);

/* 1 or 0, or -1 with an exception. */
static inline int pb_disable_allows(int level, PyObject *logger_name) {
    if (PB_MANAGER_CHANGE == pb_disable.seen_change && level > pb_disable.level) return 1;
    return pb_disable_allows_slowly(level, logger_name);
}
