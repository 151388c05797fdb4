/* Where and when the Python code that is logging makes its call. */
#pragma once

#include "log/py_site.h"

/* False with an exception. */
bool pb_caller_init(void);

extern struct pb_clock {
    const PyMethodDef *definition;
    PyCFunction function;
} pb_clock;

/* False while a test tool has put its own C function behind the clock that `logging` reads. */
static inline bool pb_clock_is_real(void) { return pb_clock.definition->ml_meth == pb_clock.function; }

typedef struct {
    pb_route *route;
    PyObject *name, *message;
    int level;
    int stack_level;
    bool skips_logging; /* The frames of `logging` and of importing do not count, as in Logger.findCaller. */
} pb_caller;

pb_call_site *pb_caller_site_slowly(const pb_caller *caller);

/* A reference for pb_site_release, or NULL with an exception. */
static inline pb_call_site *pb_caller_site(const pb_caller *caller) {
    PyFrameObject *frame = caller->stack_level == 1 ? PyEval_GetFrame() : NULL;
    if (!frame) return pb_caller_site_slowly(caller);
    PyCodeObject *code = PyFrame_GetCode(frame);
    Py_DECREF(code); /* The frame keeps it. */
    pb_call_site *site = pb_site_find(
        &(pb_site_key){(PyObject *)code, caller->name, caller->route, PyFrame_GetLasti(frame), caller->level});
    return site ? site : pb_caller_site_slowly(caller);
}
