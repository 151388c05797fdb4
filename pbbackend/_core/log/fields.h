/* A record's fields, a msgpack map with text keys, as text. Each returns false if the bytes are not such a map. */
#pragma once

#include "ipc/buffer.h"

/* {"client":3,"peer":"a b"}. JSON has no NaN or Infinity, so those are written as strings. */
bool pb_put_fields_json(pb_buffer *out, pb_span packed);

/* client=3 peer="a b" */
bool pb_put_fields_pairs(pb_buffer *out, pb_span packed);
