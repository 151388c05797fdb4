#include "log/msgpack.h"

static bool take_big_endian(pb_span *from, size_t size, uint64_t *value) {
    pb_span bytes;
    if (!pb_take(from, size, &bytes)) return false;
    for (size_t i = *value = 0; i < size; i++) *value = *value << 8 | bytes.data[i];
    return true;
}

bool pb_take_any_item(pb_span *from, pb_item *it) {
    uint8_t tag;
    size_t size = 0; /* Of the number that follows the tag. */
    if (!pb_take_value(from, &tag, 1)) return false;
    if (tag < 0x80) *it = (pb_item){.kind = PB_ITEM_UINT, .number = tag};
    else if (tag < 0x90) *it = (pb_item){.kind = PB_ITEM_MAP, .number = tag & 15u};
    else if (tag < 0xA0) *it = (pb_item){.kind = PB_ITEM_ARRAY, .number = tag & 15u};
    else if (tag < 0xC0) *it = (pb_item){.kind = PB_ITEM_TEXT, .number = tag & 31u};
    else if (tag >= 0xE0) *it = (pb_item){.kind = PB_ITEM_INT, .number = (uint64_t)(int64_t)(int8_t)tag};
    else if (tag == 0xC0 || tag == 0xC2 || tag == 0xC3) *it = (pb_item){.kind = PB_ITEM_CONSTANT, .number = tag};
    else if (tag == 0xCB) it->kind = PB_ITEM_FLOAT, size = 8;
    else if (tag >= 0xCC && tag <= 0xCF) it->kind = PB_ITEM_UINT, size = 1u << (tag - 0xCC);
    else if (tag >= 0xD0 && tag <= 0xD3) it->kind = PB_ITEM_INT, size = 1u << (tag - 0xD0);
    else if (tag >= 0xD9 && tag <= 0xDB) it->kind = PB_ITEM_TEXT, size = 1u << (tag - 0xD9);
    else if (tag >= 0xDC) it->kind = tag < 0xDE ? PB_ITEM_ARRAY : PB_ITEM_MAP, size = 2u << (tag & 1);
    else return false;

    if (size && !take_big_endian(from, size, &it->number)) return false;
    if (it->kind == PB_ITEM_INT && size && size < 8 && it->number >> (8 * size - 1))
        it->number |= UINT64_MAX << 8 * size;
    return it->kind != PB_ITEM_TEXT || pb_take(from, it->number, &it->text);
}

bool pb_take_packed(pb_span *from, pb_span *packed) {
    pb_span rest = *from;
    for (uint64_t left = 1; left; left--) {
        pb_item it;
        if (left > rest.size || !pb_take_item(&rest, &it)) return false;
        if (it.kind == PB_ITEM_ARRAY || it.kind == PB_ITEM_MAP) left += it.number << (it.kind == PB_ITEM_MAP);
    }
    return pb_take(from, from->size - rest.size, packed);
}

bool pb_take_text(pb_span *from, pb_span *text) {
    pb_item it;
    if (!pb_take_item(from, &it) || it.kind != PB_ITEM_TEXT) return false;
    *text = it.text;
    return true;
}

void pb_pack_int(pb_buffer *out, int64_t value) {
    uint64_t swapped = __builtin_bswap64((uint64_t)value);
    pb_put_byte(out, 0xD3);
    pb_put(out, &swapped, sizeof swapped);
}

void pb_pack_span(pb_buffer *out, uint8_t tag, pb_span bytes) {
    uint32_t swapped = __builtin_bswap32((uint32_t)bytes.size);
    pb_put_byte(out, tag);
    pb_put(out, &swapped, sizeof swapped);
    pb_put_span(out, bytes);
}
