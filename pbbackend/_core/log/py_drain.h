/* The type Drain. */
#pragma once

#include "ipc/py_common.h"

extern PyTypeObject pb_drain_type;
