/* The types Mutex and Futex. */
#pragma once

#include "ipc/py_common.h"

extern PyTypeObject pb_mutex_type, pb_futex_type;
