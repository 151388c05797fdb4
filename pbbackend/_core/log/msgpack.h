/* The part of msgpack that the hub reads and writes. */
#pragma once

#include "ipc/buffer.h"

typedef enum {
    PB_ITEM_CONSTANT, /* Null, false or true. */
    PB_ITEM_UINT,
    PB_ITEM_INT,
    PB_ITEM_FLOAT,
    PB_ITEM_TEXT,
    PB_ITEM_ARRAY,
    PB_ITEM_MAP,
} pb_item_kind;

enum { PB_MSGPACK_NULL = 0xC0, PB_MSGPACK_FALSE = 0xC2, PB_MSGPACK_TRUE = 0xC3 };

#define PB_MAX_DEPTH 32 /* Of arrays and maps, for the functions that call themselves. */

/* An array's or a map's members follow it. */
typedef struct {
    pb_item_kind kind;
    uint64_t number; /* The value's bits, or the number of members. */
    pb_span text;
} pb_item;

bool pb_take_any_item(pb_span *from, pb_item *it);

/* False if the bytes end early, or hold a type that is not listed above. Short text and wide numbers are inlined. */
static inline bool pb_take_item(pb_span *from, pb_item *it) {
    uint8_t tag = from->size ? from->data[0] : 0;
    size_t size = tag >> 5 == 0xA0 >> 5 ? tag & 31u : tag == 0xCB || tag == 0xD3 ? sizeof it->number : SIZE_MAX;
    if (size >= from->size) return pb_take_any_item(from, it);
    if (tag < 0xC0) {
        *it = (pb_item){PB_ITEM_TEXT, size, {from->data + 1, size}};
    } else {
        uint64_t swapped;
        memcpy(&swapped, from->data + 1, sizeof swapped);
        *it = (pb_item){.kind = tag == 0xCB ? PB_ITEM_FLOAT : PB_ITEM_INT, .number = __builtin_bswap64(swapped)};
    }
    *from = (pb_span){from->data + 1 + size, from->size - 1 - size};
    return true;
}

/* The same, but it splits off a whole value with all its members. */
bool pb_take_packed(pb_span *from, pb_span *packed);

/* False also if the item is not text. */
bool pb_take_text(pb_span *from, pb_span *text);

static inline double pb_item_double(const pb_item *it) {
    double value;
    memcpy(&value, &it->number, sizeof value);
    return value;
}

enum { PB_MSGPACK_BYTES = 0xC6, PB_MSGPACK_TEXT = 0xDB };

void pb_pack_int(pb_buffer *out, int64_t value);
void pb_pack_span(pb_buffer *out, uint8_t tag, pb_span bytes);
