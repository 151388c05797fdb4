#include "log/journal.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#define BLOCK_BYTES (64u << 10)

static void free_blocks(pb_journal *journal, int fd, uint64_t start_pos, uint64_t end_pos) {
    for (; journal->freed_pos + BLOCK_BYTES <= start_pos; journal->freed_pos += BLOCK_BYTES) {
        if (journal->freed_pos + PB_JOURNAL_BYTES < end_pos) continue; /* Newer text is in its place. */
        off_t at = (off_t)(journal->offset + journal->freed_pos % PB_JOURNAL_BYTES);
        if (fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, at, BLOCK_BYTES) < 0) return;
    }
}

static bool write_at(const pb_journal *journal, int fd, uint64_t pos, pb_span text) {
    while (text.size) {
        uint64_t at = pos % PB_JOURNAL_BYTES, room = PB_JOURNAL_BYTES - at;
        ssize_t size = pwrite(fd, text.data, text.size < room ? text.size : room, (off_t)(journal->offset + at));
        if (size <= 0) return false;
        text.data += size, text.size -= (size_t)size, pos += (uint64_t)size;
    }
    return true;
}

void pb_journal_write(pb_journal *journal, pb_control *control, uint64_t commit, const char *path, ino_t inode) {
    pb_span text = pb_contents(&journal->output->pending);
    uint64_t end_pos = control->journal_end[~commit & 1], start_pos = atomic_load(&control->journal_start);
    int fd = text.size <= PB_JOURNAL_BYTES ? open(path, O_WRONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK) : -1;
    struct stat status;
    if (fd >= 0 && fstat(fd, &status) == 0 && status.st_ino == inode) {
        free_blocks(journal, fd, start_pos < end_pos ? start_pos : end_pos, end_pos);
        journal->takes_memory = true;
        if (write_at(journal, fd, end_pos, text)) control->journal_end[commit & 1] = end_pos + text.size;
    }
    if (fd >= 0) close(fd);
    pb_buffer_clear(&journal->output->pending);
}

void pb_journal_shrink(pb_journal *journal, pb_control *control, int fd) {
    if (journal->takes_memory && atomic_load(&control->journal_start) >= pb_journal_end(control))
        journal->takes_memory = ftruncate(fd, (off_t)journal->offset) < 0;
}
