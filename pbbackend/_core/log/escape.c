#include "log/escape.h"

#include "log/number.h"

typedef int8_t block __attribute__((vector_size(16)));

/* Bytes are signed here, so everything outside ASCII is below the space too. Serves single bytes and blocks. */
#define MAY_NEED_ESCAPE(bytes, quote, backslash) \
    (((bytes) < ' ') | ((bytes) == 0x7F) | ((bytes) == (quote)) | ((bytes) == (backslash)))

static bool block_is_plain(const uint8_t *at, int8_t quote, int8_t backslash) {
    block bytes;
    memcpy(&bytes, at, sizeof bytes);
    block hits = MAY_NEED_ESCAPE(bytes, quote, backslash);
    uint64_t halves[2];
    memcpy(halves, &hits, sizeof halves);
    return !(halves[0] | halves[1]);
}

static bool is_json(pb_escape mode) { return mode == PB_ESCAPE_JSON || mode == PB_ESCAPE_STRICT_JSON; }

/* How many bytes at the front of `text` are printable ASCII that may stay as it is. */
static size_t plain_run(pb_span text, pb_escape mode) {
    int8_t quote = is_json(mode) ? '"' : 0, backslash = is_json(mode) ? '\\' : 0;
    size_t at = 0;
    while (at + sizeof(block) <= text.size && block_is_plain(text.data + at, quote, backslash)) at += sizeof(block);
    if (at > 0 && at + sizeof(block) > text.size &&
        block_is_plain(text.data + text.size - sizeof(block), quote, backslash))
        return text.size;
    while (at < text.size && !MAY_NEED_ESCAPE((int8_t)text.data[at], quote, backslash)) at++;
    return at;
}

bool pb_is_plain(pb_span text) { return plain_run(text, PB_ESCAPE_JSON) == text.size; }

/* Copies the first character's bytes out and returns their count, or 0 if they are not UTF-8. Allows surrogates. */
static size_t decode(pb_span text, uint8_t bytes[4], uint32_t *character) {
    static const uint32_t smallest[] = {0, 0, 0x80, 0x800, 0x10000};
    uint8_t lead = bytes[0] = text.data[0];
    size_t size = lead < 0x80 ? 1 : lead < 0xC0 ? 0 : lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : lead < 0xF8 ? 4 : 0;
    if (size == 0 || size > text.size) return 0;
    *character = size == 1 ? lead : lead & (0xFFu >> (size + 1));
    for (size_t i = 1; i < size; i++) {
        bytes[i] = text.data[i];
        if ((bytes[i] & 0xC0) != 0x80) return 0;
        *character = *character << 6 | (bytes[i] & 0x3Fu);
    }
    return *character >= smallest[size] && *character <= 0x10FFFF ? size : 0;
}

uint32_t pb_take_character(pb_span *text) {
    uint8_t bytes[4];
    uint32_t character = 0;
    size_t size = decode(*text, bytes, &character);
    pb_take(text, size ? size : 1, &(pb_span){0});
    return size ? character : 0xFFFD;
}

void pb_put_character(pb_buffer *out, uint32_t character) {
    int following = (character >= 0x80) + (character >= 0x800) + (character >= 0x10000);
    pb_put_byte(out, (uint8_t)((following ? 0xFF80u >> following : 0) | character >> 6 * following));
    while (following--) pb_put_byte(out, (uint8_t)(0x80 | (character >> 6 * following & 0x3F)));
}

static bool is_surrogate(uint32_t c) { return c >= 0xD800 && c < 0xE000; }

/* Controls, the separators that str.splitlines also splits at, and lone surrogates. */
static bool is_unsafe(uint32_t c) {
    return c < ' ' || (c >= 0x7F && c < 0xA0) || c == 0x2028 || c == 0x2029 || is_surrogate(c);
}

static void put_character(pb_buffer *out, uint32_t c, pb_span encoded, pb_escape mode) {
    bool json = is_json(mode);
    if (mode == PB_ESCAPE_SURROGATES ? !is_surrogate(c) : mode == PB_ESCAPE_CONTROLS && (c == '\n' || c == '\t')) {
        pb_put_span(out, encoded);
    } else if (c == '\n') {
        pb_put_text(out, mode == PB_ESCAPE_LINES ? "\n    " : "\\n");
    } else if (c == '\r') {
        pb_put_text(out, "\\r");
    } else if (c == '\t') {
        pb_put_text(out, mode == PB_ESCAPE_LINES ? "\t" : "\\t");
    } else if (is_unsafe(c)) {
        bool wide = json || c > 0xFF;
        if (mode == PB_ESCAPE_STRICT_JSON && is_surrogate(c)) pb_put_byte(out, '\\');
        pb_put_text(out, wide ? "\\u" : "\\x");
        pb_put_hex(out, c, wide ? 4 : 2);
    } else {
        if (json && (c == '"' || c == '\\')) pb_put_byte(out, '\\');
        pb_put_span(out, encoded);
    }
}

void pb_put_escaped(pb_buffer *out, pb_span text, pb_escape mode) {
    for (;;) {
        pb_span run = {text.data, 0};
        pb_take(&text, plain_run(text, mode), &run);
        pb_put_span(out, run);
        if (!text.size) return;
        uint8_t bytes[4];
        uint32_t character = 0;
        size_t size = decode(text, bytes, &character);
        if (size)
            put_character(out, character, (pb_span){bytes, size}, mode);
        else
            pb_put_text(out, "\xEF\xBF\xBD");
        pb_take(&text, size ? size : 1, &run);
    }
}

void pb_escape_from(pb_buffer *out, size_t start, pb_escape mode) {
    if (out->size == start) return;
    pb_span text = {out->data + start, out->size - start};
    if (plain_run(text, mode) == text.size) return;
    pb_buffer copy = {0};
    pb_put_span(&copy, text);
    out->size = start;
    out->failed |= copy.failed;
    pb_put_escaped(out, pb_contents(&copy), mode);
    pb_buffer_free(&copy);
}
