#include "log/repr.h"

#include "log/escape.h"
#include "log/message_format.h"
#include "log/number.h"

static bool (*python_prints)(uint32_t character);

void pb_repr_init(bool (*is_printable)(uint32_t character)) { python_prints = is_printable; }

static void put_text(pb_buffer *out, pb_span text, bool only_ascii) {
    uint8_t quote = memchr(text.data, '\'', text.size) && !memchr(text.data, '"', text.size) ? '"' : '\'';
    pb_put_byte(out, quote);
    while (text.size) {
        uint32_t c = pb_take_character(&text);
        if (c < 0x80 ? c >= ' ' && c != 0x7F : !only_ascii && python_prints && python_prints(c)) {
            if (c == quote || c == '\\') pb_put_byte(out, '\\');
            pb_put_character(out, c);
        } else if (c == '\n' || c == '\r' || c == '\t') {
            pb_put_text(out, c == '\n' ? "\\n" : c == '\r' ? "\\r" : "\\t");
        } else {
            pb_put_text(out, c <= 0xFF ? "\\x" : c <= 0xFFFF ? "\\u" : "\\U");
            pb_put_hex(out, c, c <= 0xFF ? 2 : c <= 0xFFFF ? 4 : 8);
        }
    }
    pb_put_byte(out, quote);
}

static bool put_members(pb_buffer *out, const pb_item *container, pb_span *rest, bool only_ascii, int depth) {
    bool is_map = container->kind == PB_ITEM_MAP;
    pb_put_byte(out, is_map ? '{' : '[');
    for (uint64_t i = 0; i < container->number << is_map; i++) {
        pb_item member;
        if (i) pb_put_text(out, is_map && i % 2 ? ": " : ", ");
        if (!pb_take_item(rest, &member) || !pb_put_repr(out, &member, rest, only_ascii, depth + 1)) return false;
    }
    pb_put_byte(out, is_map ? '}' : ']');
    return true;
}

bool pb_put_repr(pb_buffer *out, const pb_item *it, pb_span *rest, bool only_ascii, int depth) {
    switch (it->kind) {
    case PB_ITEM_CONSTANT:
        pb_put_text(out, it->number == PB_MSGPACK_NULL ? "None" : it->number == PB_MSGPACK_FALSE ? "False" : "True");
        break;
    case PB_ITEM_UINT: pb_put_uint(out, it->number); break;
    case PB_ITEM_INT: pb_put_int(out, (int64_t)it->number); break;
    case PB_ITEM_FLOAT: pb_put_double(out, pb_item_double(it)); break;
    case PB_ITEM_TEXT: put_text(out, it->text, only_ascii); break;
    default: return depth < PB_MAX_DEPTH && put_members(out, it, rest, only_ascii, depth);
    }
    return true;
}
