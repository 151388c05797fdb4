/* The file that a tracking point may carry.
 *
 * A point is a record of PB_KIND_POINT. Its fields are the keys of its line. Its message is empty, or a file: one
 * byte for the suffix, a digest of the content, and the content. The name is made from the first two alone. */
#pragma once

#include "log/record.h"

#define PB_DIGEST_BYTES 16
#define PB_POINT_FILE_HEAD_BYTES (1 + PB_DIGEST_BYTES)

typedef struct {
    char name[2 * PB_DIGEST_BYTES + 16];
    pb_span content;
} pb_point_file;

/* Writes what stands before the content. False for a suffix or a size of digest that a point's file cannot have. */
bool pb_point_file_head(uint8_t head[PB_POINT_FILE_HEAD_BYTES], const char *suffix, pb_span digest);

/* False if the point has none. */
bool pb_point_file_of(const pb_record *record, pb_point_file *file);

/* Saves the point's file, if it has one, whole or not at all. Returns an errno, or 0. Doing it twice is harmless. */
int pb_point_save(const pb_record *record, pb_span folder);
