#include "log/message_format.h"

#include <math.h>

#include "log/number.h"

static int peek(pb_span text, size_t at) { return at < text.size ? text.data[at] : 0; }

/* Reads digits. The number stops growing once it is above every limit that a caller checks. */
static int parse_count(pb_span text, size_t *at) {
    int count = 0;
    for (; peek(text, *at) >= '0' && peek(text, *at) <= '9'; ++*at)
        if (count < 1000) count = count * 10 + text.data[*at] - '0';
    return count;
}

static bool parse_conversion(pb_message_piece *piece, pb_span text, size_t *at) {
    for (int flag; (flag = peek(text, *at)) && strchr("-0+ ", flag); ++*at) {
        piece->left |= flag == '-';
        piece->zeros |= flag == '0';
        if (flag == '+' || (flag == ' ' && !piece->sign)) piece->sign = (char)flag;
    }
    int width = parse_count(text, at), precision = -1;
    if (peek(text, *at) == '.') {
        ++*at;
        precision = parse_count(text, at);
    }
    int conversion = peek(text, (*at)++);
    if (conversion == 'i') conversion = 'd';
    if (!conversion || !strchr(precision < 0 ? "dxfegsr" : "fegs", conversion)) return false;
    if (width > UINT8_MAX || precision > PB_MAX_PRECISION) return false;
    piece->conversion = (char)conversion;
    piece->width = (uint8_t)width;
    piece->precision = (int8_t)precision;
    if (conversion == 's' || conversion == 'r') piece->sign = 0, piece->zeros = false;
    return true;
}

bool pb_message_format_parse(pb_message_format *format, pb_span text) {
    format->piece_count = format->arg_count = 0;
    if (text.size > PB_MAX_FORMAT_BYTES) return false;
    for (size_t at = 0; at < text.size;) {
        if (format->piece_count == PB_MAX_MESSAGE_PIECES) return false;
        const uint8_t *percent = memchr(text.data + at, '%', text.size - at);
        size_t end = percent ? (size_t)(percent - text.data) : text.size;
        pb_message_piece *piece = &format->pieces[format->piece_count++];
        *piece = (pb_message_piece){.literal_at = (uint16_t)at, .literal_size = (uint16_t)(end - at)};
        at = end + 1;
        if (!percent) break;
        if (peek(text, at) == '%') {
            piece->literal_size++, at++;
        } else if (!parse_conversion(piece, text, &at) || ++format->arg_count > PB_MAX_ARGS) {
            return false;
        }
    }
    return true;
}

static bool starts_character(uint8_t byte) { return (byte & 0xC0) != 0x80; }

/* Python counts widths and precisions in characters. */
static void cut_and_pad(const pb_message_piece *piece, pb_buffer *out, size_t start, bool is_text) {
    size_t characters = 0, end = start, most = is_text && piece->precision >= 0 ? (size_t)piece->precision : SIZE_MAX;
    for (; end < out->size; end++) {
        if (!starts_character(out->data[end])) continue;
        if (characters == most) break;
        characters++;
    }
    out->size = end;
    if (characters >= piece->width) return;
    size_t missing = piece->width - characters;
    if (!pb_room(out, missing)) return;
    bool zeros = piece->zeros && !piece->left;
    size_t at = piece->left ? end : start;
    if (zeros && at < end && strchr("+- ", out->data[at])) at++;
    memmove(out->data + at + missing, out->data + at, end - at);
    memset(out->data + at, zeros ? '0' : ' ', missing);
    out->size += missing;
}

static void put_sign(pb_buffer *out, bool negative, char positive) {
    if (negative || positive) pb_put_byte(out, negative ? '-' : (uint8_t)positive);
}

static inline void put_float(pb_buffer *out, double value, const pb_message_piece *piece) {
    put_sign(out, signbit(value) && !isnan(value), piece->sign);
    if (!isfinite(value))
        pb_put_text(out, isnan(value) ? "nan" : "inf");
    else if (piece->conversion == 's' || piece->conversion == 'r')
        pb_put_shortest(out, fabs(value));
    else
        pb_put_rounded(out, fabs(value), piece->conversion, piece->precision < 0 ? 6 : piece->precision);
}

void pb_put_double(pb_buffer *out, double value) { put_float(out, value, &(pb_message_piece){.conversion = 'r'}); }

static bool put_argument(const pb_message_piece *piece, unsigned tag, pb_span *args, pb_buffer *out) {
    if (tag == PB_ARG_INT) {
        int64_t value;
        if (!pb_take_value(args, &value, sizeof value)) return false;
        uint64_t magnitude = value < 0 ? -(uint64_t)value : (uint64_t)value;
        put_sign(out, value < 0, piece->sign);
        if (piece->conversion == 'x')
            pb_put_hex(out, magnitude, 1);
        else
            pb_put_uint(out, magnitude);
    } else if (tag == PB_ARG_FLOAT) {
        double value;
        if (!pb_take_value(args, &value, sizeof value)) return false;
        put_float(out, value, piece);
    } else {
        pb_span text;
        if (tag != PB_ARG_TEXT || !pb_take_sized(args, &text)) return false;
        pb_put_span(out, text);
    }
    return true;
}

size_t pb_message_format_render(const pb_message_format *format, const uint8_t *text, uint32_t tags, pb_span args,
                                pb_buffer *out) {
    size_t available = args.size;
    for (const pb_message_piece *piece = format->pieces; piece < format->pieces + format->piece_count; piece++) {
        pb_put_buffered(out, text + piece->literal_at, piece->literal_size);
        if (!piece->conversion) continue;
        size_t start = out->size;
        if (!put_argument(piece, tags & 3, &args, out)) return 0;
        tags >>= 2;
        bool is_text = piece->conversion == 's';
        if (piece->width || (is_text && piece->precision >= 0)) cut_and_pad(piece, out, start, is_text);
    }
    return tags ? 0 : available - args.size;
}
