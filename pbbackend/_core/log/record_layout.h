/* A record as a frame's payload. py_draft.h writes it, and record.h reads it.
 *
 *   pb_record_head
 *   the site's description   if site is PB_SITE_INLINE
 *   the message              if PB_RECORD_TEXT; otherwise one value for each tag, for the site's format
 *   msgpack fields           if PB_RECORD_FIELDS
 *   the exception's text     if PB_RECORD_EXCEPTION
 *   the origin               if PB_RECORD_ORIGIN: see origin.h
 *
 * Numbers take 8 bytes; everything else follows its 32-bit length. Text is UTF-8 that may hold lone surrogates. */
#pragma once

#include <stdint.h>
#include <string.h>

#define PB_SITE_INLINE UINT16_MAX
#define PB_MAX_ARGS 16
#define PB_MAX_NAME_CHARACTERS 64 /* Of a worker or a level. */

enum {
    PB_RECORD_TEXT = 1 << 0,
    PB_RECORD_FIELDS = 1 << 1,
    PB_RECORD_EXCEPTION = 1 << 2,
    PB_RECORD_SPILLED = 1 << 3,     /* Only a pb_spill follows the head. */
    PB_RECORD_CUT = 1 << 4,         /* Shortened to fit. */
    PB_RECORD_VIA_LOGGING = 1 << 5, /* Has already been through its process's `logging`. */
    PB_RECORD_FROM_SINK = 1 << 6,   /* Logged by a sink. */
    PB_RECORD_ECHO = 1 << 7,        /* Logged by a sink about such a record. Only files get it, so it cannot loop. */
    PB_RECORD_ORIGIN = 1 << 8,
    PB_RECORD_SHOWN = 1 << 9, /* Its process has written it to the hub's first console. The next bits: the others. */
};
#define PB_MAX_SHOWN 4
#define PB_ALL_SHOWN (PB_RECORD_SHOWN * ((1 << PB_MAX_SHOWN) - 1))

/* The flags that say what a record has been through. The others say how it is laid out. */
#define PB_HISTORY_FLAGS (PB_RECORD_CUT | PB_RECORD_VIA_LOGGING | PB_RECORD_FROM_SINK | PB_RECORD_ECHO | PB_ALL_SHOWN)

typedef enum {
    PB_KIND_LOG,
    PB_KIND_NOTICE, /* A message from the hub itself, which is not counted as delivered. */
    PB_KIND_POINT,  /* For tracking: see point.h. */
    PB_KIND_COUNT,
} pb_kind;

/* Those of `logging`. */
enum { PB_LEVEL_DEBUG = 10, PB_LEVEL_INFO = 20, PB_LEVEL_WARNING = 30, PB_LEVEL_ERROR = 40, PB_LEVEL_CRITICAL = 50 };

enum { PB_ARG_END, PB_ARG_INT, PB_ARG_FLOAT, PB_ARG_TEXT };

typedef struct {
    int64_t time_ns;
    uint16_t site;
    uint16_t flags : 14, kind : 2;
    uint32_t tags; /* Two bits an argument, the first lowest. */
} pb_record_head;
_Static_assert(sizeof(pb_record_head) == 16, "the layout changed: raise PB_LAYOUT_VERSION");

/* `payload` has room for a head. */
static inline pb_record_head pb_head_of(const uint8_t *payload) {
    pb_record_head head;
    memcpy(&head, payload, sizeof head);
    return head;
}

typedef struct {
    uint64_t token, size, checksum;
} pb_spill;

/* A site's description: this, then level name, worker, logger, file, function and format, each after its length. */
typedef struct {
    uint32_t pid;
    int32_t line, level;
} pb_site_head;
