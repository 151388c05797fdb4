/* The header of every named segment, and how to open one without the GIL. ipc/shm.py makes them. */
#pragma once

#include "ipc/buffer.h"

#define PB_LAYOUT_VERSION 2
#define PB_MAGIC "pbbackend"

/* The first two members stay where they are in every layout version. */
typedef struct {
    char magic[12];
    uint32_t layout_version;
    char kind[16];
    uint8_t reserved[96];
} pb_segment_header;
_Static_assert(sizeof(pb_segment_header) == 128, "the layout changed: raise PB_LAYOUT_VERSION");

typedef struct {
    uint8_t *body; /* What follows the header. NULL when not mapped. */
    size_t body_size;
} pb_segment;

/* Returns 0 or an errno value: EPROTO for another owner, kind or layout version. */
int pb_segment_open(pb_segment *segment, const char *name, const char *kind);
void pb_segment_close(pb_segment *segment);
