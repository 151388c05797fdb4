/* The hub's loop: merge the rings by time, render, write, commit, release. It never needs the GIL.
 *
 * A pass takes everything that was published when it began. It goes in batches, each ending in a commit. */
#pragma once

#include "log/drain.h"

/* Works and sleeps until Python has something to do: a request served, memory to take, a file to rotate, to reopen
 * or that refused a batch, losses to report, or a control to replace. */
void pb_drain_run(pb_drain *drain);

/* Any thread. `served` reaches the number returned once all that was published before this call is written. */
uint64_t pb_drain_request(pb_drain *drain, bool closing);
