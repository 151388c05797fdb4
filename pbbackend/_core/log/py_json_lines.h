/* Filtering and showing the lines of a JSON log, for log/selection.py and log/_line_text.py. */
#pragma once

#include "ipc/py_common.h"

extern PyMethodDef pb_json_lines_functions[];
