/* One batch of the hub's loop: from frames in rings to committed bytes in files. */
#pragma once

#include "log/drain.h"

/* Adds a self-contained record to the next batch. False if a file must be rotated first. */
bool pb_drain_inject(pb_drain *drain, pb_span payload);

/* Takes frames until the batch is full or the pass is over, then writes and commits them. */
void pb_drain_batch(pb_drain *drain);
/* Writes what is pending, commits the sources' positions, and hands their bytes back. */
void pb_drain_commit(pb_drain *drain);
/* Makes a heap of the sources that have a frame. */
void pb_drain_order(pb_drain *drain);
