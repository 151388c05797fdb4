/* Dates and times of day, in UTC. */
#pragma once

#include "ipc/buffer.h"

/* As strftime, for %Y %m %d %H %M %S and %%. False if the pattern has any other directive. */
bool pb_put_time(pb_buffer *out, pb_span pattern, uint64_t unix_s);
