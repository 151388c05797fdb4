/* The type Route. Its subclass in log/_route.py finds hubs. */
#pragma once

#include "ipc/py_common.h"

extern PyTypeObject pb_route_type;
