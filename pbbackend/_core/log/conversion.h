/* One value under a conversion of Python's % operator or str.format, as log/_conversions.py has parsed it. */
#pragma once

#include "log/msgpack.h"

#define PB_MAX_WIDTH 10000

typedef struct {
    char kind;         /* One of s r a d o x X e E f F g G, or 0 for no conversion. */
    char align;        /* < > ^, = to pad after the sign, or 0 for what str.format does with the value's type. */
    char sign;         /* What stands before a positive number: '+', ' ' or 0. */
    bool has_prefix;   /* 0o, 0x or 0X. */
    uint32_t fill;     /* A character. */
    uint32_t width;    /* In characters. */
    int32_t precision; /* -1 if not given. */
} pb_conversion;

/* Reads an array of those seven numbers, or an empty one. False if it is neither. */
bool pb_conversion_parse(pb_conversion *conversion, pb_span *from);

/* Appends the value, unescaped. `members` are those of an array or a map. A value that Python would refuse, such as
 * text under %d, is written as its str(). */
void pb_convert(const pb_conversion *conversion, const pb_item *value, pb_span members, pb_buffer *out);
