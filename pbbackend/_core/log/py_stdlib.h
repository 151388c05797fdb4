/* What pb.install() puts in place of the methods of logging.Logger, and of the functions of `logging`. */
#pragma once

#include "ipc/py_common.h"

extern PyMethodDef pb_stdlib_functions[];
