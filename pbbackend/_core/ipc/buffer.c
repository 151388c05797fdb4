#include "ipc/buffer.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#define KEPT_BYTES (2u << 20)

pb_span pb_base_name(pb_span path) {
    const uint8_t *slash = memrchr(path.data, '/', path.size);
    return slash ? (pb_span){slash + 1, (size_t)(path.data + path.size - slash - 1)} : path;
}

int pb_write_all(int fd, pb_span rest) {
    while (rest.size) {
        ssize_t written = write(fd, rest.data, rest.size);
        if (written < 0 && errno == EINTR) continue;
        if (written <= 0) return written < 0 ? errno : EIO;
        rest = (pb_span){rest.data + written, rest.size - (size_t)written};
    }
    return 0;
}

bool pb_buffer_grow(pb_buffer *buffer, size_t extra) {
    size_t needed = buffer->size + extra + PB_SLACK + 1;
    size_t capacity = needed + needed / 2 + 64;
    uint8_t *data = realloc(buffer->data, capacity);
    if (!data) {
        buffer->failed = true;
        return false;
    }
    buffer->data = data;
    buffer->capacity = capacity;
    return true;
}

void pb_buffer_free(pb_buffer *buffer) {
    free(buffer->data);
    *buffer = (pb_buffer){0};
}

void pb_buffer_clear(pb_buffer *buffer) {
    if (buffer->capacity > KEPT_BYTES) pb_buffer_free(buffer);
    buffer->size = 0;
    buffer->failed = false;
}
