/* Fields among the keys of somebody else's schema. Each function returns false if the bytes are not a map of fields.
 *
 * `rules` keep them off that schema's own keys. Each is a byte of PB_RULE_ bits, a name and its replacement, each after
 * its 32-bit length. The first that matches a key applies. log/_key_rules.py writes them. */
#pragma once

#include "ipc/buffer.h"

enum {
    PB_RULE_PREFIX = 1, /* It matches every key that starts with the name, and replaces that part. */
    PB_RULE_SKIP = 2,   /* The field is left out. */
};

/* ,"client":3,"peer":"a b" */
bool pb_put_json_members(pb_buffer *out, pb_span packed, pb_span rules);

/* ,{"key":"client","value":{"intValue":"3"}} */
bool pb_put_otlp_attributes(pb_buffer *out, pb_span packed, pb_span rules);
