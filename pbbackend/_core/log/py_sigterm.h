/* Functions that put off a default SIGTERM until the hubs have been closed. */
#pragma once

#include "ipc/py_common.h"

extern PyMethodDef pb_sigterm_functions[];
