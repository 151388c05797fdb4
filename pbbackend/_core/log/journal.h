/* The journal: a copy, as text, of the records that are queued for sinks other than files, which recovery prints.
 *
 * It is a circular buffer in the file of the control segment, past the part that is mapped, and takes memory only while
 * a sink is behind. Without room or a descriptor, records go to their sinks with no copy. */
#pragma once

#include <sys/types.h>

#include "log/output.h"

typedef struct {
    pb_output *output;  /* NULL if the files get every record. */
    uint64_t offset;    /* Of the buffer in the file. A multiple of the page size. */
    uint64_t freed_pos; /* The memory before it has been given back. */
    bool takes_memory;
} pb_journal;

/* Appends what is pending, and notes the new end under the commit to come. `path` must still name `inode`. */
void pb_journal_write(pb_journal *journal, pb_control *control, uint64_t commit, const char *path, ino_t inode);

/* Gives all its memory back, if the sinks have everything. `fd` is the control segment. */
void pb_journal_shrink(pb_journal *journal, pb_control *control, int fd);
