/* The common part of Python's % operator. The caller renders whatever pb_message_format_parse refuses. */
#pragma once

#include "ipc/buffer.h"
#include "log/record_layout.h"

#define PB_MAX_FORMAT_BYTES 2048
#define PB_MAX_MESSAGE_PIECES (PB_MAX_ARGS + 8)

/* Literal text, then at most one conversion. */
typedef struct {
    uint16_t literal_at, literal_size;
    char conversion; /* One of d x f e g s r, or 0. */
    char sign;       /* What stands before a positive number: '+', ' ' or 0. */
    bool left, zeros;
    uint8_t width;
    int8_t precision; /* -1 if not given. */
} pb_message_piece;

typedef struct {
    int piece_count, arg_count;
    pb_message_piece pieces[PB_MAX_MESSAGE_PIECES];
} pb_message_format;

bool pb_message_format_parse(pb_message_format *format, pb_span text);

/* Returns how many bytes of `args` the arguments that `tags` announces took, or 0 if they do not fit the format.
 * `text` is what was parsed, and lies in a pb_buffer. */
size_t pb_message_format_render(const pb_message_format *format, const uint8_t *text, uint32_t tags, pb_span args,
                                pb_buffer *out);

/* repr() of any double. */
void pb_put_double(pb_buffer *out, double value);
