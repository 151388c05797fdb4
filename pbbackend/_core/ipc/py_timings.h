/* The type Timings. */
#pragma once

#include "ipc/py_common.h"

extern PyTypeObject pb_timings_type;
