/* What a live hub does about /dev/shm twice a second: it frees what dead writers left, and notices removed names. */
#pragma once

#include "log/drain.h"

/* Call it after each pass. Does nothing until the drain has a `control_inode`. */
void pb_upkeep(pb_drain *drain);
