/* The type Frames. */
#pragma once

#include "ipc/py_common.h"

extern PyTypeObject pb_frames_type;
