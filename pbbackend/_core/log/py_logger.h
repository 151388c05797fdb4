/* The type Logger. */
#pragma once

#include "ipc/py_common.h"

extern PyTypeObject pb_logger_type;
