#include "log/py_emit.h"

#include "ipc/py_claim.h"
#include "ipc/py_mapping.h"
#include "ipc/segment.h"
#include "log/py_clues.h"
#include "log/py_line.h"
#include "log/py_origin.h"

#define PROBE_NS (250 * PB_MILLISECOND)
#define HUB_BYTE 0 /* Of the control segment: the hub's claim. */

/* False for text with a lone surrogate. */
static inline bool add_text(pb_draft *record, PyObject *text) {
    Py_ssize_t size = PyUnicode_GET_LENGTH(text);
    const char *data = PyUnicode_IS_COMPACT_ASCII(text) ? PyUnicode_DATA(text) : PyUnicode_AsUTF8AndSize(text, &size);
    if (data)
        pb_draft_add_bytes(record, data, size);
    else
        PyErr_Clear();
    return data;
}

/* Returns the argument's tag, or PB_ARG_END if only Python knows how it prints. */
static inline unsigned add_argument(pb_draft *record, PyObject *value, char conversion) {
    bool wants_text = conversion == 's' || conversion == 'r', wants_integer = conversion == 'd' || conversion == 'x';
    if (PyLong_CheckExact(value) || (!wants_text && PyBool_Check(value))) {
        int overflow;
        int64_t integer = PyLong_AsLongLongAndOverflow(value, &overflow);
        if (overflow) return PB_ARG_END;
        if (wants_text || wants_integer)
            return pb_draft_add_number(record, (pb_draft_part){NULL, {.integer = integer}}, PB_ARG_INT);
        return pb_draft_add_number(record, (pb_draft_part){NULL, {.real = (double)integer}}, PB_ARG_FLOAT);
    }
    /* %f reads a subclass, such as numpy's float64, as the float that it is. %s asks the subclass. */
    if (!wants_integer && (PyFloat_CheckExact(value) || (!wants_text && PyFloat_Check(value))))
        return pb_draft_add_number(record, (pb_draft_part){NULL, {.real = PyFloat_AS_DOUBLE(value)}}, PB_ARG_FLOAT);
    if (conversion == 's' && PyUnicode_CheckExact(value)) return add_text(record, value) ? PB_ARG_TEXT : PB_ARG_END;
    if (wants_text && (value == Py_None || PyBool_Check(value))) {
        const char *word = value == Py_None ? "None" : value == Py_True ? "True" : "False";
        pb_draft_add_bytes(record, word, (Py_ssize_t)strlen(word));
        return PB_ARG_TEXT;
    }
    return PB_ARG_END;
}

/* False if the caller has to render the message. */
static inline bool add_message(pb_draft *record, const pb_call_site *site, const pb_call *call) {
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

static bool is_broken(pb_connection *connection) {
    return atomic_load(&connection->writer.ring.header->write_pos) != connection->writer.write_pos;
}

/* False once the hub has died, or has given up on a ring that it could not map, and so could not seal. */
static bool has_reader(pb_connection *connection) {
    return atomic_load(&connection->slot->in_use) && pb_claim_is_held(connection->claim, HUB_BYTE);
}

/* Waits for room, for PB_SLICE_NS at most. False with an exception from a signal handler. */
static bool wait_for_room(pb_route *route, pb_connection *connection, size_t size, uint64_t spare) {
    pb_cond *space = &connection->writer.ring.header->space;
    uint32_t ticket = pb_cond_ticket(space);
    if (is_broken(connection) || pb_ring_reserve(&connection->writer, size, spare)) return true;
    bool notified;
    Py_INCREF(connection);
    Py_BEGIN_ALLOW_THREADS
    pb_wake_hub(connection->control);
    notified = pb_cond_wait(space, ticket, PB_SLICE_NS);
    Py_END_ALLOW_THREADS
    if (!notified && !has_reader(connection)) pb_route_disconnect(route, connection);
    Py_DECREF(connection);
    pb_thread.never_waits = true;
    int status = PyErr_CheckSignals();
    pb_thread.never_waits = false; /* As it was, or this thread would not have waited. */
    return status == 0;
}

/* The connection that a record was drafted for, and its call site or else that site's description. */
typedef struct {
    pb_call_site *site;
    pb_connection *connection;
    PyObject *description;
} source;

/* Inlined, so that the log call pays nothing for the other ways in. */
__attribute__((always_inline))
static inline pb_sent emit(pb_route *route, pb_draft *record, source from, bool may_drop) {
    pb_call_site *site = from.site;
    const pb_thread_state thread = pb_thread;
    record->flags |= thread.record_flags;
    for (;;) {
        pb_connection *connection = pb_route_connection(route);
        if (!connection) return PyErr_Occurred() ? PB_FAILED : PB_NO_HUB;
        if (connection != from.connection) return PB_MOVED;
        if ((uint64_t)record->time_ns - (uint64_t)connection->probed_ns + PROBE_NS > 2 * PROBE_NS) {
            connection->probed_ns = record->time_ns;
            if (!has_reader(connection)) pb_route_disconnect(route, connection);
            continue;
        }
        if (site && site->connection_id != connection->id) {
            if (!pb_site_publish(site)) return PB_FAILED;
            continue;
        }
        PyObject *description = site ? site->description : from.description;
        if (site) record->site = site->id;
        size_t size = pb_draft_size(record, description);
        pb_ring_writer *writer = &connection->writer;
        if (size > pb_ring_max_payload(&writer->ring)) return PB_TOO_LARGE;

        /* The last sixteenth is kept for the calls that may not wait. */
        uint64_t spare = thread.never_waits ? 0 : writer->ring.capacity / 16, start_pos = writer->write_pos;
        uint8_t *at = pb_ring_reserve(writer, size, spare);
        if (at) pb_draft_write(at, record, description);
        if (at && pb_ring_publish(writer, size)) {
            if (!record->skips_wakeup) pb_cond_notify(&connection->control->work);
            if ((start_pos ^ writer->write_pos) >= writer->ring.capacity / 8) pb_wake_hub(connection->control);
            return PB_SENT;
        }
        if (at || is_broken(connection)) {
            pb_wake_hub(connection->control);
            pb_route_disconnect(route, connection);
        } else if (thread.never_waits || (may_drop && connection->drops_when_full)) {
            atomic_fetch_add(&connection->slot->dropped, 1);
            return PB_DROPPED;
        } else if (!wait_for_room(route, connection, size, spare)) {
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

static PyObject *or_empty(PyObject *bytes) { return bytes ? Py_NewRef(bytes) : PyBytes_FromString(""); }

/* Hands the values of a RawRecord to the route's Python, which spills the record or cuts it. */
static pb_sent send_large(pb_call_site *site, const pb_call *call, PyObject *rendered) {
    PyObject *sent = PyObject_GetAttr((PyObject *)site->key.route, pb_names._send_large);
    if (sent)
        Py_SETREF(sent, PyObject_CallFunction(sent, "iOOiOisLiIONNsN", site->key.level, site->key.name, site->file,
                                              site->line, site->function, 0, "", (long long)call->time_ns, PB_KIND_LOG,
                                              call->flags, rendered, or_empty(call->fields), or_empty(call->exception),
                                              "", or_empty(call->origin)));
    pb_sent result = !sent ? PB_FAILED : sent == Py_True ? PB_SENT : PB_NO_HUB;
    Py_XDECREF(sent);
    return result;
}

static inline void add_rest(pb_draft *record, PyObject *fields, PyObject *exception, PyObject *origin) {
    pb_draft_add_optional(record, fields, PB_RECORD_FIELDS);
    pb_draft_add_optional(record, exception, PB_RECORD_EXCEPTION);
    pb_draft_add_optional(record, origin, PB_RECORD_ORIGIN);
}

/* For a message that the hub cannot render, or that must be redacted. */
static pb_sent emit_rendered(pb_call_site *site, const pb_call *call, pb_connection *connection) {
    PyObject *rendered = render(site->key.route, call), *redacted = NULL;
    if (!rendered) return PB_FAILED;
    PyObject *message = rendered, *fields = call->fields, *exception = call->exception;
    if (connection->redactor) {
        redacted = PyObject_CallFunction(connection->redactor, "ONN", message, or_empty(fields), or_empty(exception));
        if (!redacted || !PyArg_ParseTuple(redacted, "SSS", &message, &fields, &exception)) message = NULL;
    }
    pb_sent sent = PB_FAILED;
    if (message) {
        pb_draft record;
        pb_draft_start(&record, PB_KIND_LOG, call->time_ns, call->flags | PB_RECORD_TEXT);
        pb_draft_add_bytes(&record, PyBytes_AS_STRING(message), PyBytes_GET_SIZE(message));
        add_rest(&record, fields, exception, call->origin);
        sent = emit(site->key.route, &record, (source){site, connection, NULL}, true);
    }
    if (sent == PB_TOO_LARGE) sent = send_large(site, call, rendered);
    Py_XDECREF(redacted);
    Py_DECREF(rendered);
    return sent;
}

bool pb_draft_call(pb_draft *record, const pb_call_site *site, const pb_call *call) {
    pb_draft_start(record, PB_KIND_LOG, call->time_ns, call->flags);
    return add_message(record, site, call);
}

/* Turns the draft into one whose message is `text`, if the redactor would leave the call as it is. */
static bool is_cleared(pb_call_site *site, const pb_call *call, pb_connection *connection, pb_draft *record,
                       uint8_t text[PB_CLEARED_BYTES]) {
    pb_span message;
    PyObject *clues = connection->clues;
    if (!clues || (call->exception && PyBytes_GET_SIZE(call->exception)) ||
        (call->fields && !pb_has_no_clue(clues, pb_bytes_span(call->fields))) ||
        !pb_message_of(site, record, text, PB_CLEARED_BYTES, &message) || !pb_has_no_clue(clues, message))
        return false;
    pb_draft_start(record, PB_KIND_LOG, call->time_ns, call->flags | PB_RECORD_TEXT);
    pb_draft_add_bytes(record, (const char *)message.data, (Py_ssize_t)message.size);
    return true;
}

/* For every case but the common one. The connection may change at any step, and with it what the record needs. */
__attribute__((noinline)) static pb_sent emit_with_care(pb_call_site *site, pb_call *call) {
    PyObject *origin = NULL, *given_origin = call->origin;
    pb_sent sent = PB_MOVED;
    for (pb_connection *connection; sent == PB_MOVED && (connection = pb_route_connection(site->key.route));) {
        Py_INCREF(connection);
        bool needs_origin = connection->wants && !call->origin;
        if (needs_origin) call->origin = origin = pb_current_origin(connection->wants);
        pb_draft record;
        uint8_t text[PB_CLEARED_BYTES];
        bool is_drafted = !PyErr_Occurred() && pb_draft_call(&record, site, call) &&
                          (!connection->redactor || is_cleared(site, call, connection, &record, text));
        sent = PyErr_Occurred() ? PB_FAILED : PB_TOO_LARGE;
        if (is_drafted) {
            add_rest(&record, call->fields, call->exception, call->origin);
            sent = emit(site->key.route, &record, (source){site, connection, NULL}, true);
        }
        if (sent == PB_TOO_LARGE) sent = emit_rendered(site, call, connection);
        Py_DECREF(connection);
    }
    call->origin = given_origin;
    Py_XDECREF(origin);
    return sent != PB_MOVED ? sent : PyErr_Occurred() ? PB_FAILED : PB_NO_HUB;
}

pb_sent pb_emit_drafted(pb_call_site *site, pb_call *call, pb_draft *record) {
    pb_connection *connection = site->key.route->connection;
    if (!connection || connection->redactor) return emit_with_care(site, call);
    Py_INCREF(connection); /* So that no other connection can take its address. */
    bool needs_origin = connection->wants && !call->origin;
    PyObject *origin = needs_origin ? pb_current_origin(connection->wants) : NULL;
    add_rest(record, call->fields, call->exception, needs_origin ? origin : call->origin);
    pb_sent sent =
        needs_origin && !origin ? PB_FAILED : emit(site->key.route, record, (source){site, connection, NULL}, true);
    Py_XDECREF(origin);
    Py_DECREF(connection);
    return sent == PB_TOO_LARGE || sent == PB_MOVED ? emit_with_care(site, call) : sent;
}

pb_sent pb_emit_call(pb_call_site *site, pb_call *call) {
    pb_draft record;
    return pb_draft_call(&record, site, call) ? pb_emit_drafted(site, call, &record) : emit_with_care(site, call);
}

static PyObject *outcome_of(pb_sent sent) {
    return sent == PB_FAILED ? NULL : PyLong_FromLong(sent == PB_MOVED ? PB_NO_HUB : sent);
}

PyObject *pb_route_emit(pb_route *route, PyObject *args) {
    pb_connection *connection;
    PyObject *raw;
    int may_drop;
    if (!PyArg_ParseTuple(args, "O!Op", &pb_connection_type, &connection, &raw, &may_drop)) return NULL;
    pb_draft record;
    PyObject *description = pb_draft_raw_record(&record, raw, connection->worker);
    if (!description) return NULL;
    pb_sent sent = emit(route, &record, (source){NULL, connection, description}, may_drop);
    Py_DECREF(description);
    return outcome_of(sent);
}

PyObject *pb_route_emit_point(pb_route *route, PyObject *const *args, Py_ssize_t count) {
    if (count != 2 || !PyObject_TypeCheck(args[0], &pb_connection_type) || !PyBytes_Check(args[1]))
        return PyErr_Format(PyExc_TypeError, "expected a HubConnection and fields");
    pb_connection *connection = (pb_connection *)args[0];
    pb_draft record;
    pb_draft_start(&record, PB_KIND_POINT, pb_now_ns(CLOCK_REALTIME), 0);
    record.site = PB_SITE_INLINE;
    record.skips_wakeup = connection->point_site; /* A writer's first point wakes the hub, which frees older rings. */
    pb_draft_add_optional(&record, args[1], PB_RECORD_FIELDS);
    if (!connection->point_site) {
        PyObject *made = pb_describe_site(&(pb_site_values){{.pid = (uint32_t)pb_pid}, .worker = connection->worker});
        if (!made) return NULL;
        if (connection->point_site) /* Another thread was quicker, and may be using its own. */
            Py_DECREF(made);
        else
            connection->point_site = made;
    }
    pb_sent sent = emit(route, &record, (source){NULL, connection, connection->point_site}, false);
    return sent == PB_FAILED ? NULL : PyBool_FromLong(sent == PB_SENT || sent == PB_DROPPED);
}

PyObject *pb_route_emit_spilled(pb_route *route, PyObject *args) {
    pb_connection *connection;
    PyObject *mapping;
    unsigned long long token;
    const uint8_t *encoded;
    Py_ssize_t size;
    int may_drop;
    if (!PyArg_ParseTuple(args, "O!y#OKp", &pb_connection_type, &connection, &encoded, &size, &mapping, &token,
                          &may_drop))
        return NULL;
    pb_record_head head;
    if (!pb_take_value(&(pb_span){encoded, (size_t)size}, &head, sizeof head))
        return PyErr_Format(PyExc_ValueError, "not a record");
    uint8_t *body = pb_mapping_at(mapping, sizeof(pb_segment_header), ((size_t)size + 7) / 8 * 8, NULL);
    if (!body) return NULL;
    pb_span copy = {memcpy(body, encoded, (size_t)size), (size_t)size};

    pb_draft record;
    pb_draft_start(&record, head.kind, head.time_ns, PB_RECORD_SPILLED);
    record.site = PB_SITE_INLINE;
    const uint64_t spill[] = {token, copy.size, pb_checksum(0, copy)}; /* A pb_spill. */
    for (int i = 0; i < 3; i++) pb_draft_add_number(&record, (pb_draft_part){NULL, {.integer = (int64_t)spill[i]}}, 0);
    /* The padding makes a ring full after a few of these, which bounds what they take from /dev/shm. */
    size_t padded_size = connection->writer.ring.capacity / 4, used = pb_draft_size(&record, NULL);
    record.size += record.padding = padded_size > used ? padded_size - used : 0;
    return outcome_of(emit(route, &record, (source){NULL, connection, NULL}, may_drop));
}
