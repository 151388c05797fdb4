/* From a call's Python objects to a published frame. */
#include "log/py_log.h"

#define PROBE_NS (250 * PB_MILLISECOND)
#define HUB_BYTE 0 /* Of the control segment: the hub's claim. */

/* A number's eight bytes, or bytes that go after their length. */
typedef struct {
    const char *data; /* NULL for a number. */
    union {
        size_t size;
        int64_t integer;
        double real;
    };
} part;

typedef struct {
    int64_t time_ns;
    uint64_t site, flags, tags; /* Those of pb_record_head. */
    part parts[PB_MAX_ARGS + 2];
    int part_count;
    size_t size;   /* Of the parts. */
    pb_span tail;  /* Copied after them as it is. */
    bool can_wait; /* For the hub's next look, so the hub is not woken. */
} draft;

static inline void add_bytes(draft *record, const char *data, Py_ssize_t size) {
    record->parts[record->part_count++] = (part){data, {.size = (size_t)size}};
    record->size += sizeof(uint32_t) + (size_t)size;
}

static inline unsigned add_number(draft *record, part number, unsigned tag) {
    record->parts[record->part_count++] = number;
    record->size += sizeof number.integer;
    return tag;
}

/* False for text with a lone surrogate. */
static inline bool add_text(draft *record, PyObject *text) {
    Py_ssize_t size = PyUnicode_GET_LENGTH(text);
    const char *data = PyUnicode_IS_COMPACT_ASCII(text) ? PyUnicode_DATA(text) : PyUnicode_AsUTF8AndSize(text, &size);
    if (data)
        add_bytes(record, data, size);
    else
        PyErr_Clear();
    return data;
}

/* Returns the argument's tag, or PB_ARG_END if only Python knows how it prints. */
static inline unsigned add_argument(draft *record, PyObject *value, char conversion) {
    bool wants_text = conversion == 's' || conversion == 'r', wants_integer = conversion == 'd' || conversion == 'x';
    if (PyLong_CheckExact(value) || (!wants_text && PyBool_Check(value))) {
        int overflow;
        int64_t integer = PyLong_AsLongLongAndOverflow(value, &overflow);
        if (overflow) return PB_ARG_END;
        if (wants_text || wants_integer) return add_number(record, (part){NULL, {.integer = integer}}, PB_ARG_INT);
        return add_number(record, (part){NULL, {.real = (double)integer}}, PB_ARG_FLOAT);
    }
    /* %f reads a subclass, such as numpy's float64, as the float that it is. %s asks the subclass. */
    if (!wants_integer && (PyFloat_CheckExact(value) || (!wants_text && PyFloat_Check(value))))
        return add_number(record, (part){NULL, {.real = PyFloat_AS_DOUBLE(value)}}, PB_ARG_FLOAT);
    if (conversion == 's' && PyUnicode_CheckExact(value)) return add_text(record, value) ? PB_ARG_TEXT : PB_ARG_END;
    if (wants_text && (value == Py_None || PyBool_Check(value))) {
        const char *word = value == Py_None ? "None" : value == Py_True ? "True" : "False";
        add_bytes(record, word, (Py_ssize_t)strlen(word));
        return PB_ARG_TEXT;
    }
    return PB_ARG_END;
}

/* False if the caller has to render the message. */
static inline bool add_message(draft *record, const pb_call_site *site, const pb_call *call) {
    bool known = call->message == site->message;
    if (!call->arg_count) {
        if (known) return true;
        record->flags |= PB_RECORD_TEXT;
        return PyUnicode_CheckExact(call->message) && add_text(record, call->message);
    }
    if (call->arg_count != site->arg_count) return false;
    if (!known && !(PyUnicode_CheckExact(call->message) && PyUnicode_Compare(call->message, site->message) == 0))
        return false;
    for (int i = 0; i < site->arg_count; i++) {
        unsigned tag = add_argument(record, call->args[i], site->conversions[i]);
        if (tag == PB_ARG_END) return false;
        record->tags |= tag << 2 * i;
    }
    return true;
}

static inline uint8_t *write_sized(uint8_t *at, const char *data, size_t size) {
    memcpy(at, &(uint32_t){(uint32_t)size}, sizeof(uint32_t));
    memcpy(at + sizeof(uint32_t), data, size);
    return at + sizeof(uint32_t) + size;
}

static inline void write_record(uint8_t *at, const draft *record, PyObject *description) {
    /* Two whole words, so that the checksum's loads are served from these stores and do not wait for the cache. */
    memcpy(at, &record->time_ns, sizeof record->time_ns);
    uint64_t rest = record->site | record->flags << 16 | record->tags << 32;
    memcpy(at + sizeof rest, &rest, sizeof rest);
    at += sizeof(pb_record_head);
    if (description) at = write_sized(at, PyBytes_AS_STRING(description), (size_t)PyBytes_GET_SIZE(description));
    for (const part *each = record->parts; each < record->parts + record->part_count; each++) {
        if (each->data)
            at = write_sized(at, each->data, each->size);
        else
            at = (uint8_t *)memcpy(at, &each->integer, sizeof each->integer) + sizeof each->integer;
    }
    if (record->tail.size) memcpy(at, record->tail.data, record->tail.size);
}

static bool is_broken(pb_link *link) {
    return atomic_load(&link->writer.ring.header->write_pos) != link->writer.write_pos;
}

/* False once the hub has died, or has given up on a ring that it could not map, and so could not seal. */
static bool has_reader(pb_link *link) {
    return atomic_load(&link->slot->in_use) && pb_claim_is_held(link->claim, HUB_BYTE);
}

/* One slice of waiting for room. False with an exception from a signal handler. */
static bool wait_for_room(pb_route *route, pb_link *link, size_t size, uint64_t spare) {
    pb_cond *space = &link->writer.ring.header->space;
    uint32_t ticket = pb_cond_ticket(space);
    if (is_broken(link) || pb_ring_reserve(&link->writer, size, spare)) return true;
    bool notified;
    Py_INCREF(link);
    Py_BEGIN_ALLOW_THREADS
    pb_wake_hub(link->control);
    notified = pb_cond_wait(space, ticket, PB_SLICE_NS);
    Py_END_ALLOW_THREADS
    if (!notified && !has_reader(link)) pb_route_lose(route, link);
    Py_DECREF(link);
    pb_thread.never_waits = true;
    int status = PyErr_CheckSignals();
    pb_thread.never_waits = false; /* As it was, or this thread would not have waited. */
    return status == 0;
}

/* Takes either a site, or the link for which a record that carries its own site was made. */
static inline pb_sent publish(pb_route *route, pb_call_site *site, pb_link *made_for, draft *record, bool may_drop) {
    const pb_thread_state thread = pb_thread;
    record->flags |= (uint16_t)thread.record_flags;
    for (;;) {
        pb_link *link = pb_route_link(route);
        if (!link || (made_for && link != made_for)) return PyErr_Occurred() ? PB_FAILED : PB_NO_HUB;
        if ((uint64_t)record->time_ns - (uint64_t)link->probed_ns + PROBE_NS > 2 * PROBE_NS) {
            link->probed_ns = record->time_ns;
            if (!has_reader(link)) pb_route_lose(route, link);
            continue;
        }
        if (site && site->link_id != link->id) {
            if (!pb_site_publish(site)) return PB_FAILED;
            continue;
        }
        PyObject *description = site ? site->description : NULL;
        if (site) record->site = site->id;
        size_t size = sizeof(pb_record_head) + record->size + record->tail.size;
        if (description) size += sizeof(uint32_t) + (size_t)PyBytes_GET_SIZE(description);
        pb_ring_writer *writer = &link->writer;
        if (size > pb_ring_max_payload(&writer->ring)) return PB_TOO_LARGE;

        /* The last sixteenth is kept for the calls that may not wait. */
        uint64_t spare = thread.never_waits ? 0 : writer->ring.capacity / 16, start_pos = writer->write_pos;
        uint8_t *at = pb_ring_reserve(writer, size, spare);
        if (at) write_record(at, record, description);
        if (at && pb_ring_publish(writer, size)) {
            if (!record->can_wait) pb_cond_notify(&link->control->work);
            if ((start_pos ^ writer->write_pos) >= writer->ring.capacity / 8) pb_wake_hub(link->control);
            return PB_SENT;
        }
        if (at || is_broken(link)) {
            pb_wake_hub(link->control);
            pb_route_lose(route, link);
        } else if (thread.never_waits || (may_drop && link->drops)) {
            atomic_fetch_add(&link->slot->dropped, 1);
            return PB_DROPPED;
        } else if (!wait_for_room(route, link, size, spare)) {
            return PB_FAILED;
        }
    }
}

/* The message as UTF-8 bytes, from the route's Python. */
static PyObject *render(pb_route *route, const pb_call *call) {
    PyObject *args = PyTuple_New(call->arg_count);
    if (!args) return NULL;
    for (Py_ssize_t i = 0; i < call->arg_count; i++) PyTuple_SET_ITEM(args, i, Py_NewRef(call->args[i]));
    PyObject *rendered = PyObject_CallMethodObjArgs((PyObject *)route, pb_names._render, call->message, args, NULL);
    Py_DECREF(args);
    if (rendered && !PyBytes_Check(rendered)) Py_SETREF(rendered, PyErr_Format(PyExc_TypeError, "expected bytes"));
    return rendered;
}

static pb_sent send_large(pb_call_site *site, const pb_call *call, PyObject *rendered) {
    PyObject *sent = PyObject_GetAttr((PyObject *)site->key.route, pb_names._send_large);
    if (sent)
        Py_SETREF(sent, PyObject_CallFunction(sent, "LIiOOiOOOO", (long long)call->time_ns, call->flags,
                                              site->key.level, site->key.name, site->file, site->line, site->function,
                                              rendered, call->fields ? call->fields : Py_None,
                                              call->exception ? call->exception : Py_None));
    pb_sent result = !sent ? PB_FAILED : sent == Py_True ? PB_SENT : PB_NO_HUB;
    Py_XDECREF(sent);
    return result;
}

static inline void start_draft(draft *record, int64_t time_ns, unsigned flags) {
    record->time_ns = time_ns;
    record->flags = (uint16_t)flags;
    record->site = record->tags = 0;
    record->part_count = 0;
    record->can_wait = false;
    record->size = record->tail.size = 0;
}

static inline void add_optional(draft *record, PyObject *bytes, uint16_t flag) {
    if (!bytes || !PyBytes_GET_SIZE(bytes)) return;
    add_bytes(record, PyBytes_AS_STRING(bytes), PyBytes_GET_SIZE(bytes));
    record->flags |= flag;
}

pb_sent pb_send_call(pb_call_site *site, const pb_call *call) {
    pb_route *route = site->key.route;
    PyObject *rendered = NULL;
    draft record;
    start_draft(&record, call->time_ns, call->flags);
    if (!add_message(&record, site, call)) {
        if (!(rendered = render(route, call))) return PB_FAILED;
        start_draft(&record, call->time_ns, call->flags | PB_RECORD_TEXT);
        add_bytes(&record, PyBytes_AS_STRING(rendered), PyBytes_GET_SIZE(rendered));
    }
    add_optional(&record, call->fields, PB_RECORD_FIELDS);
    add_optional(&record, call->exception, PB_RECORD_EXCEPTION);
    pb_sent sent = publish(route, site, NULL, &record, true);
    if (sent == PB_TOO_LARGE) {
        if (!rendered) rendered = render(route, call);
        sent = rendered ? send_large(site, call, rendered) : PB_FAILED;
    }
    Py_XDECREF(rendered);
    return sent;
}

PyObject *pb_route_put_point(pb_route *route, PyObject *const *args, Py_ssize_t count) {
    if (count != 3 || !PyObject_TypeCheck(args[0], &pb_link_type) || !PyBytes_Check(args[1]) || !PyBytes_Check(args[2]))
        return PyErr_Format(PyExc_TypeError, "expected a Link, a site and fields");
    draft record;
    start_draft(&record, pb_now_ns(CLOCK_REALTIME), PB_RECORD_POINT);
    record.site = PB_SITE_INLINE;
    record.can_wait = true;
    add_bytes(&record, PyBytes_AS_STRING(args[1]), PyBytes_GET_SIZE(args[1]));
    add_optional(&record, args[2], PB_RECORD_FIELDS);
    pb_sent sent = publish(route, NULL, (pb_link *)args[0], &record, false);
    return sent == PB_FAILED ? NULL : PyBool_FromLong(sent == PB_SENT || sent == PB_DROPPED);
}

PyObject *pb_route_put(pb_route *route, PyObject *args) {
    const uint8_t *data;
    Py_ssize_t size;
    int may_drop;
    pb_link *link;
    if (!PyArg_ParseTuple(args, "O!y#p", &pb_link_type, &link, &data, &size, &may_drop)) return NULL;
    pb_span rest = {data, (size_t)size};
    pb_record_head head;
    if (!pb_take_value(&rest, &head, sizeof head)) return PyErr_Format(PyExc_ValueError, "not a record");
    draft record;
    start_draft(&record, head.time_ns, head.flags);
    record.site = head.site, record.tags = head.tags, record.tail = rest;
    pb_sent sent = publish(route, NULL, link, &record, may_drop);
    return sent == PB_FAILED ? NULL : PyLong_FromLong(sent);
}
