/* Values as Python's repr() and ascii() write them. */
#pragma once

#include "log/msgpack.h"

/* Takes Python's own table of printable characters. Until then, only ASCII counts as printable. */
void pb_repr_init(bool (*is_printable)(uint32_t character));

/* The item's members, if it has any, are taken from `rest`. False if they cannot be read. */
bool pb_put_repr(pb_buffer *out, const pb_item *it, pb_span *rest, bool only_ascii, int depth);
