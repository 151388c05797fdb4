#include "log/point.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

static const char *const suffixes[] = {".png", ".npy", ".safetensors"};
#define SUFFIX_COUNT (sizeof suffixes / sizeof *suffixes)

bool pb_point_file_head(uint8_t head[PB_POINT_FILE_HEAD_BYTES], const char *suffix, pb_span digest) {
    uint8_t index = 0;
    while (index < SUFFIX_COUNT && strcmp(suffixes[index], suffix) != 0) index++;
    if (index == SUFFIX_COUNT || digest.size != PB_DIGEST_BYTES) return false;
    head[0] = index;
    memcpy(head + 1, digest.data, digest.size);
    return true;
}

bool pb_point_file_of(const pb_record *record, pb_point_file *file) {
    uint8_t index, digest[PB_DIGEST_BYTES];
    file->content = record->message;
    if (!pb_take_value(&file->content, &index, 1) || index >= SUFFIX_COUNT ||
        !pb_take_value(&file->content, digest, sizeof digest))
        return false;
    for (size_t i = 0; i < sizeof digest; i++) snprintf(file->name + 2 * i, 3, "%02x", digest[i]);
    strcpy(file->name + 2 * sizeof digest, suffixes[index]);
    return true;
}

static int write_file(const char *path, pb_span content) {
    int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC | O_NOFOLLOW, 0666);
    if (fd < 0) return errno;
    int error = pb_write_all(fd, content);
    return close(fd) < 0 && !error ? errno : error;
}

int pb_point_save(const pb_record *record, pb_span folder) {
    pb_point_file file;
    if (record->head.flags & PB_RECORD_CUT) return ENOSPC; /* Its writer found no room in shared memory. */
    if (!pb_point_file_of(record, &file)) return 0;

    char directory[PATH_MAX - 2 * sizeof file.name], path[PATH_MAX], partial[PATH_MAX];
    if (folder.size >= sizeof directory) return ENAMETOOLONG;
    memcpy(directory, folder.data, folder.size);
    directory[folder.size] = 0;
    snprintf(path, sizeof path, "%s/%s", directory, file.name);
    snprintf(partial, sizeof partial, "%s/.%s", directory, file.name);
    if (access(path, F_OK) == 0) return 0;
    if (mkdir(directory, 0777) < 0 && errno != EEXIST) return errno;
    int error = write_file(partial, file.content);
    if (!error && rename(partial, path) < 0) error = errno;
    if (error) unlink(partial);
    return error;
}
