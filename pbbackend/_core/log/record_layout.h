/* A log record as a frame's payload. log/_wire.py writes the same layout.
 *
 *   pb_record_head
 *   the site's description   if site is PB_SITE_INLINE
 *   the message              if PB_RECORD_TEXT; otherwise one value for each tag, for the site's format
 *   msgpack fields           if PB_RECORD_FIELDS
 *   the exception's text     if PB_RECORD_EXCEPTION
 *
 * Numbers take 8 bytes; everything else follows its 32-bit length. Text is UTF-8 that may hold lone surrogates. */
#pragma once

#include <stdint.h>

#define PB_SITE_INLINE UINT16_MAX
#define PB_MAX_ARGS 16

enum {
    PB_RECORD_TEXT = 1 << 0,
    PB_RECORD_FIELDS = 1 << 1,
    PB_RECORD_EXCEPTION = 1 << 2,
    PB_RECORD_SPILLED = 1 << 3,     /* Only a pb_spill follows the head. */
    PB_RECORD_CUT = 1 << 4,         /* Shortened to fit. */
    PB_RECORD_NOTICE = 1 << 5,      /* The hub's own word, which is not counted as delivered. */
    PB_RECORD_VIA_LOGGING = 1 << 6, /* Has already been through its process's `logging`. */
    PB_RECORD_FROM_SINK = 1 << 7,   /* Logged by a sink. */
    PB_RECORD_ECHO = 1 << 8,        /* Logged by a sink about such a record. Only files get it: no loop. */
    PB_RECORD_POINT = 1 << 9,       /* For tracking, not for the log: see point.h. */
};

/* Those of `logging`. */
enum { PB_LEVEL_DEBUG = 10, PB_LEVEL_INFO = 20, PB_LEVEL_WARNING = 30, PB_LEVEL_ERROR = 40, PB_LEVEL_CRITICAL = 50 };

enum { PB_ARG_END, PB_ARG_INT, PB_ARG_FLOAT, PB_ARG_TEXT };

typedef struct {
    int64_t time_ns;
    uint16_t site, flags;
    uint32_t tags; /* Two bits an argument, the first lowest. */
} pb_record_head;
_Static_assert(sizeof(pb_record_head) == 16, "the layout changed: raise PB_LAYOUT_VERSION");

typedef struct {
    uint64_t token, size, checksum;
} pb_spill;

/* A site's description: this, then level name, worker, logger, file, function and format, each after its length. */
typedef struct {
    uint32_t pid;
    int32_t line, level;
} pb_site_head;
