#include "log/py_extra.h"

#include "log/msgpack.h"
#include "log/py_draft.h"

#define MAX_BYTES 2048
#define MAX_HEAD_BYTES 9 /* A tag and a 64-bit number. */

typedef struct {
    uint8_t *at, *end;
} cursor;

static inline void put_tagged(cursor *to, uint8_t tag, uint64_t number, unsigned size) {
    uint64_t swapped = __builtin_bswap64(number << (64 - 8 * size));
    *to->at = tag;
    memcpy(to->at + 1, &swapped, sizeof swapped);
    to->at += 1 + size;
}

static inline bool put_text(cursor *to, PyObject *text) {
    Py_ssize_t size = PyUnicode_GET_LENGTH(text);
    const char *data = PyUnicode_IS_COMPACT_ASCII(text) ? PyUnicode_DATA(text) : PyUnicode_AsUTF8AndSize(text, &size);
    if (!data) PyErr_Clear(); /* A lone surrogate. */
    if (!data || size > to->end - to->at) return false;
    if (size < 32)
        *to->at++ = (uint8_t)(0xA0 | size);
    else
        put_tagged(to, 0xDA, (uint64_t)size, 2);
    to->at = (uint8_t *)memcpy(to->at, data, (size_t)size) + size;
    return true;
}

static inline bool put_value(cursor *to, PyObject *value) {
    if (to->at > to->end) return false;
    if (PyUnicode_CheckExact(value)) return put_text(to, value);
    if (PyLong_CheckExact(value)) {
        int overflow;
        long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
        put_tagged(to, 0xD3, (uint64_t)number, 8);
        return !overflow;
    }
    if (PyFloat_CheckExact(value)) {
        uint64_t bits;
        memcpy(&bits, &(double){PyFloat_AS_DOUBLE(value)}, sizeof bits);
        put_tagged(to, 0xCB, bits, 8);
        return true;
    }
    *to->at++ = value == Py_None ? 0xC0 : value == Py_True ? 0xC3 : 0xC2;
    return value == Py_None || PyBool_Check(value);
}

static inline bool is_free(PyObject *key, PyObject *reserved) {
    static PyObject *known[256]; /* Keys are mostly constants, so a few objects come again and again. */
    PyObject **slot = &known[(uintptr_t)key >> 4 & 255];
    if (*slot == key) return true;
    if (PyUnicode_GET_LENGTH(key) > MAX_BYTES || PySet_Contains(reserved, key)) return false;
    Py_XSETREF(*slot, Py_NewRef(key));
    return true;
}

PyObject *pb_pack_extra(PyObject *fields, PyObject *extra, PyObject *reserved) {
    if (!PyDict_CheckExact(extra)) return NULL;
    if (!PyDict_GET_SIZE(extra)) return Py_NewRef(fields);
    pb_span earlier = pb_bytes_span(fields);
    pb_item map = {.kind = PB_ITEM_MAP};
    if ((earlier.size && !pb_take_item(&earlier, &map)) || map.kind != PB_ITEM_MAP || earlier.size > MAX_BYTES / 2)
        return NULL;

    uint8_t packed[MAX_BYTES + 2 * MAX_HEAD_BYTES];
    cursor to = {packed, packed + MAX_BYTES};
    put_tagged(&to, 0xDE, map.number + (uint64_t)PyDict_GET_SIZE(extra), 2); /* More than fit in it run out of room. */
    to.at = (uint8_t *)memcpy(to.at, earlier.data, earlier.size) + earlier.size;
    PyObject *key, *value;
    for (Py_ssize_t at = 0, left = PyDict_GET_SIZE(extra); left-- && PyDict_Next(extra, &at, &key, &value);) {
        uint8_t *key_at = to.at;
        if (!PyUnicode_CheckExact(key) || (reserved && !is_free(key, reserved)) || !put_text(&to, key)) return NULL;
        /* The key may be among the earlier ones, whose value it must replace. A long key has several encodings. */
        size_t key_size = (size_t)(to.at - key_at);
        if (earlier.size && (key_size > 32 || memmem(earlier.data, earlier.size, key_at, key_size))) return NULL;
        if (!put_value(&to, value)) return NULL;
    }
    return PyBytes_FromStringAndSize((const char *)packed, to.at - packed);
}

PyObject *pb_pack_attributes(PyObject *fields, PyObject *attributes, PyObject *reserved) {
    PyObject *extra = PyDict_New(), *key, *value;
    for (Py_ssize_t at = 0; extra && PyDict_Next(attributes, &at, &key, &value);)
        if (!PyUnicode_CheckExact(key) || (!PySet_Contains(reserved, key) && PyDict_SetItem(extra, key, value) < 0))
            Py_CLEAR(extra);
    if (extra) Py_SETREF(extra, pb_pack_extra(fields, extra, NULL));
    return extra;
}
