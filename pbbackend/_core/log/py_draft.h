/* A draft: a record's values, gathered and measured before they are written in the layout of record_layout.h.
 * It borrows all its bytes. */
#pragma once

#include "ipc/buffer.h"
#include "ipc/py_common.h"
#include "log/record_layout.h"

/* A number's eight bytes, or bytes that go after their length. */
typedef struct {
    const char *data; /* NULL for a number. */
    union {
        size_t size;
        int64_t integer;
        double real;
    };
} pb_draft_part;

typedef struct {
    int64_t time_ns;
    uint64_t site, flags, kind, tags; /* Those of pb_record_head. */
    pb_draft_part parts[PB_MAX_ARGS + 3];
    int part_count;
    size_t size;       /* Of the parts and the padding. */
    size_t padding;    /* Zeros after the parts. */
    bool skips_wakeup; /* The record can wait until the hub wakes by itself. */
} pb_draft;

static inline pb_span pb_bytes_span(PyObject *bytes) {
    return (pb_span){(const uint8_t *)PyBytes_AS_STRING(bytes), (size_t)PyBytes_GET_SIZE(bytes)};
}

static inline void pb_draft_start(pb_draft *record, pb_kind kind, int64_t time_ns, unsigned flags) {
    record->time_ns = time_ns;
    record->kind = kind;
    record->flags = flags;
    record->site = record->tags = 0;
    record->part_count = 0;
    record->skips_wakeup = false;
    record->size = record->padding = 0;
}

static inline void pb_draft_add_bytes(pb_draft *record, const char *data, Py_ssize_t size) {
    record->parts[record->part_count++] = (pb_draft_part){data, {.size = (size_t)size}};
    record->size += sizeof(uint32_t) + (size_t)size;
}

static inline unsigned pb_draft_add_number(pb_draft *record, pb_draft_part number, unsigned tag) {
    record->parts[record->part_count++] = number;
    record->size += sizeof number.integer;
    return tag;
}

static inline void pb_draft_add_optional(pb_draft *record, PyObject *bytes, unsigned flag) {
    if (!bytes || !PyBytes_GET_SIZE(bytes)) return;
    pb_draft_add_bytes(record, PyBytes_AS_STRING(bytes), PyBytes_GET_SIZE(bytes));
    record->flags |= flag;
}

static inline uint8_t *pb_write_sized(uint8_t *at, const char *data, size_t size) {
    memcpy(at, &(uint32_t){(uint32_t)size}, sizeof(uint32_t));
    memcpy(at + sizeof(uint32_t), data, size);
    return at + sizeof(uint32_t) + size;
}

/* Both take the description of the site if the record is to carry it, or else NULL. */

static inline size_t pb_draft_size(const pb_draft *record, PyObject *description) {
    size_t size = sizeof(pb_record_head) + record->size;
    return description ? size + sizeof(uint32_t) + (size_t)PyBytes_GET_SIZE(description) : size;
}

static inline void pb_draft_write(uint8_t *at, const pb_draft *record, PyObject *description) {
    /* Two whole words, so that the checksum's loads are served from these stores and do not wait for the cache. */
    memcpy(at, &record->time_ns, sizeof record->time_ns);
    uint64_t rest = record->site | record->flags << 16 | record->kind << 30 | record->tags << 32;
    memcpy(at + sizeof rest, &rest, sizeof rest);
    at += sizeof(pb_record_head);
    if (description)
        at = pb_write_sized(at, PyBytes_AS_STRING(description), (size_t)PyBytes_GET_SIZE(description));
    for (const pb_draft_part *each = record->parts; each < record->parts + record->part_count; each++) {
        if (each->data)
            at = pb_write_sized(at, each->data, each->size);
        else
            at = (uint8_t *)memcpy(at, &each->integer, sizeof each->integer) + sizeof each->integer;
    }
    if (record->padding) memset(at, 0, record->padding);
}

typedef struct {
    pb_site_head head;
    PyObject *worker, *logger, *file, *function, *format; /* str, or NULL for none. */
    PyObject *level_name;                                 /* str. If NULL or empty, `logging` names the level. */
} pb_site_values;

/* What `logging` calls the level, or NULL with an exception. Runs Python. */
PyObject *pb_level_name(int level);

/* The site's description as bytes, or NULL with an exception. Runs Python, for the name of the level. */
PyObject *pb_describe_site(const pb_site_values *site);

/* Drafts a RawRecord of log/_raw_record.py, which must outlive the draft. It is given this process's pid and `worker`
 * where it has none. Returns the description of its site, which the draft borrows too, or NULL with an exception. */
PyObject *pb_draft_raw_record(pb_draft *record, PyObject *raw, PyObject *worker);

/* Functions of the module. */
PyObject *pb_encode_record(PyObject *module, PyObject *args);
PyObject *pb_encode_point_file(PyObject *module, PyObject *args);
