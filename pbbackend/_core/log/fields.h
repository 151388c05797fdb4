/* A record's fields, a msgpack map with text keys. Each function returns false if the bytes are not such a map. */
#pragma once

#include "log/msgpack.h"

/* {"client":3,"peer":"a b"}. JSON has no NaN or Infinity, so those are written as strings. */
bool pb_put_fields_json(pb_buffer *out, pb_span packed);

/* client=3 peer="a b" */
bool pb_put_fields_pairs(pb_buffer *out, pb_span packed);

/* A key or a string of those pairs. It is quoted if it could be taken for more than one pair, or for their end. */
void pb_put_word(pb_buffer *out, pb_span text);

/* One value as JSON. Its members, if it has any, are taken from `rest`. */
bool pb_put_json(pb_buffer *out, const pb_item *it, pb_span *rest, int depth);

/* The packed value of that name. False also if there is none. */
bool pb_find_field(pb_span packed, pb_span name, pb_span *value);

/* Appends what Python's `first | second` gives, packed. */
bool pb_merge_fields(pb_buffer *out, pb_span first, pb_span second);
