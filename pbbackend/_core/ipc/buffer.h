/* Bytes to read with bounds checks (pb_span), and bytes to append to (pb_buffer). */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

typedef struct {
    const uint8_t *data;
    size_t size;
} pb_span;

/* Splits `size` bytes off the front of `from`. False if it has fewer. */
static inline bool pb_take(pb_span *from, size_t size, pb_span *taken) {
    if (size > from->size) return false;
    *taken = (pb_span){from->data, size};
    *from = (pb_span){from->data + size, from->size - size};
    return true;
}

/* Copies a value out, so that what is checked is what is used even if shared memory changes meanwhile. */
static inline bool pb_take_value(pb_span *from, void *value, size_t size) {
    pb_span taken;
    if (!pb_take(from, size, &taken)) return false;
    memcpy(value, taken.data, size);
    return true;
}

/* Splits off bytes that follow their 32-bit length. */
static inline bool pb_take_sized(pb_span *from, pb_span *taken) {
    uint32_t size;
    return pb_take_value(from, &size, sizeof size) && pb_take(from, size, taken);
}

static inline pb_span pb_span_of(const char *text) { return (pb_span){(const uint8_t *)text, strlen(text)}; }

static inline bool pb_starts_with(pb_span text, pb_span start) {
    return start.size <= text.size && memcmp(text.data, start.data, start.size) == 0;
}

static inline bool pb_span_equals(pb_span one, pb_span other) {
    return one.size == other.size && pb_starts_with(one, other);
}

/* What follows the last slash. */
pb_span pb_base_name(pb_span path);

/* Returns 0 or an errno value. */
int pb_write_all(int fd, pb_span rest);

/* A buffer has this many bytes beyond what it is asked for, so that short copies can be of one fixed size. */
#define PB_SLACK 32

/* Starts zeroed. An append that finds no memory sets `failed` and does nothing, so one check covers many. */
typedef struct {
    uint8_t *data;
    size_t size, capacity;
    bool failed;
} pb_buffer;

bool pb_buffer_grow(pb_buffer *buffer, size_t extra);
void pb_buffer_free(pb_buffer *buffer);
/* Empties the buffer, and gives back what one huge record made it grow to. */
void pb_buffer_clear(pb_buffer *buffer);

static inline pb_span pb_contents(const pb_buffer *buffer) {
    return (pb_span){buffer->data ? buffer->data : (const uint8_t *)"", buffer->size};
}

static inline bool pb_buffer_equals(const pb_buffer *buffer, pb_span bytes) {
    return buffer->size == bytes.size && memcmp(pb_contents(buffer).data, bytes.data, bytes.size) == 0;
}

/* Where `size` more bytes may be written, or NULL. The caller adds what it wrote to `buffer->size`. */
static inline uint8_t *pb_room(pb_buffer *buffer, size_t size) {
    if (buffer->capacity - buffer->size <= size + PB_SLACK && !pb_buffer_grow(buffer, size)) return NULL;
    return buffer->data + buffer->size;
}

static inline void pb_put(pb_buffer *buffer, const void *data, size_t size) {
    uint8_t *at = pb_room(buffer, size);
    if (!at) return;
    memcpy(at, data, size);
    buffer->size += size;
}

/* For bytes that lie inside another pb_buffer, whose slack may be read. Saves the call to memcpy. */
static inline void pb_put_buffered(pb_buffer *buffer, const uint8_t *data, size_t size) {
    uint8_t *at = pb_room(buffer, size);
    if (!at) return;
    buffer->size += size;
    for (size_t done = 0; done < size; done += PB_SLACK) {
        memcpy(at + done, data + done, PB_SLACK);
        __asm__(""); /* Or the compiler turns the loop back into that call. */
    }
}

static inline void pb_put_span(pb_buffer *buffer, pb_span bytes) { pb_put(buffer, bytes.data, bytes.size); }
static inline void pb_put_text(pb_buffer *buffer, const char *text) { pb_put(buffer, text, strlen(text)); }
static inline void pb_put_byte(pb_buffer *buffer, uint8_t byte) { pb_put(buffer, &byte, 1); }
