/* The type Claim. */
#pragma once

#include "ipc/py_common.h"

extern PyTypeObject pb_claim_type;

/* Whether another Claim holds the byte. False too if this one is closed. */
bool pb_claim_is_held(PyObject *claim, int64_t byte);
void pb_claims_close_in_child(void);
