#include "ipc/segment.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

int pb_segment_open(pb_segment *segment, const char *name, const char *kind) {
    int fd = shm_open(name, O_RDWR, 0);
    if (fd < 0) return errno;
    struct stat status;
    /* Root's hub also reads the rings of its children that have changed their user. */
    bool ours = fstat(fd, &status) == 0 && (status.st_uid == geteuid() || geteuid() == 0) &&
                (size_t)status.st_size >= sizeof(pb_segment_header);
    pb_segment_header *header = MAP_FAILED;
    if (ours) header = mmap(NULL, (size_t)status.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    int error = ours ? errno : EPROTO;
    close(fd);
    if (header == MAP_FAILED) return error;

    *segment = (pb_segment){(uint8_t *)(header + 1), (size_t)status.st_size - sizeof *header};
    if (memcmp(header->magic, PB_MAGIC, sizeof PB_MAGIC) == 0 && header->layout_version == PB_LAYOUT_VERSION &&
        strncmp(header->kind, kind, sizeof header->kind) == 0)
        return 0;
    pb_segment_close(segment);
    return EPROTO;
}

void pb_segment_close(pb_segment *segment) {
    if (segment->body)
        munmap(segment->body - sizeof(pb_segment_header), segment->body_size + sizeof(pb_segment_header));
    *segment = (pb_segment){0};
}
