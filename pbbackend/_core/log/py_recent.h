/* Reading another writer's last records from its ring, for a process that does not run the hub. */
#pragma once

#include "log/py_connection.h"

/* A method of HubConnection. */
PyObject *pb_connection_recent(pb_connection *self, PyObject *args);
