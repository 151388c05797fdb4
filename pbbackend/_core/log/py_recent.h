/* Reading another writer's last records from its ring, for a process that does not run the hub. */
#pragma once

#include "ipc/py_common.h"
#include "log/hub_layout.h"

/* Takes the arguments of HubConnection.recent. */
PyObject *pb_recent_lines(pb_control *control, PyObject *args);
