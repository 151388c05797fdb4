/* The file that a tracking point may carry. log/_points.py writes the same layout.
 *
 * A point is a record with PB_RECORD_POINT. Its fields are the keys of its line. Its message is empty, or a file: one
 * byte for the kind, a digest of the content, and the content. The name is made from the first two alone. */
#pragma once

#include "log/record.h"

#define PB_METRICS_FORMAT "1"
#define PB_DIGEST_BYTES 16

typedef struct {
    char name[2 * PB_DIGEST_BYTES + 16];
    pb_span content;
} pb_point_file;

/* False if the point has none. */
bool pb_point_file_of(const pb_record *record, pb_point_file *file);

/* Saves the point's file, if it has one, whole or not at all. Returns an errno, or 0. Doing it twice is harmless. */
int pb_point_save(const pb_record *record, pb_span folder);
