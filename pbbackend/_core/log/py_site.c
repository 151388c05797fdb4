#include "log/py_site.h"

#include "log/message_format.h"
#include "log/py_draft.h"

#define SLOTS 16384u
#define MAX_SITES (SLOTS / 2) /* Then it starts afresh, so code that is made at run time cannot pile up. */

static pb_call_site **table;
static unsigned site_count;

static inline pb_call_site **slot_for(const pb_site_key *key) {
    uint64_t hash = (uintptr_t)key->where + 31 * ((uintptr_t)key->name + (uint64_t)key->level) +
                    ((uint64_t)key->position << 24);
    for (uint64_t at = hash * UINT64_C(0x9E3779B97F4A7C15) >> 40;; at++) {
        pb_call_site **slot = &table[at % SLOTS];
        if (!*slot) return slot;
        const pb_site_key *found = &(*slot)->key;
        if (found->where == key->where && found->position == key->position && found->name == key->name &&
            found->level == key->level && found->route == key->route)
            return slot;
    }
}

pb_call_site *pb_site_find(const pb_site_key *key) {
    pb_call_site *site = table ? *slot_for(key) : NULL;
    if (site) site->references++;
    return site;
}

void pb_site_destroy(pb_call_site *site) {
    Py_DECREF(site->key.where);
    Py_DECREF(site->key.name);
    Py_DECREF(site->key.route);
    Py_DECREF(site->file);
    Py_DECREF(site->function);
    Py_XDECREF(site->message);
    Py_XDECREF(site->description);
    Py_XDECREF(site->level_name);
    if (site->loaded) pb_site_free(site->loaded);
    free(site->loaded);
    PyMem_Free(site);
}

/* Releasing a code object can run Python, and that can log. So the table must be out of use. */
static void free_table(pb_call_site **old) {
    for (unsigned at = 0; old && at < SLOTS; at++)
        if (old[at]) pb_site_release(old[at]);
    PyMem_Free(old);
}

void pb_sites_forget(void) {
    pb_call_site **old = table;
    table = NULL;
    free_table(old);
}

static void set_message(pb_call_site *site, PyObject *message) {
    if (!PyUnicode_CheckExact(message) || PyUnicode_GET_LENGTH(message) > PB_MAX_FORMAT_BYTES) return;
    Py_ssize_t size;
    const char *text = PyUnicode_AsUTF8AndSize(message, &size);
    if (!text) {
        PyErr_Clear();
        return;
    }
    site->message = Py_NewRef(message);
    pb_message_format format;
    if (!pb_message_format_parse(&format, (pb_span){(const uint8_t *)text, (size_t)size})) return;
    site->arg_count = 0;
    for (int i = 0; i < format.piece_count; i++)
        if (format.pieces[i].conversion) site->conversions[site->arg_count++] = format.pieces[i].conversion;
}

pb_call_site *pb_site_add(const pb_site_key *key, PyObject *file, int line, PyObject *function, PyObject *message) {
    pb_call_site *site = PyMem_Malloc(sizeof *site);
    if (!site) return (pb_call_site *)PyErr_NoMemory();
    *site = (pb_call_site){.key = *key, .references = 1, .file = Py_NewRef(file), .function = Py_NewRef(function),
                           .line = line, .arg_count = -1};
    Py_INCREF(key->where);
    Py_INCREF(key->name);
    Py_INCREF(key->route);
    set_message(site, message);

    pb_call_site **full = site_count == MAX_SITES ? table : NULL;
    if (full || !table) table = PyMem_Calloc(SLOTS, sizeof *table), site_count = 0;
    pb_call_site **slot = table ? slot_for(key) : NULL;
    if (slot && !*slot) *slot = site, site->references++, site_count++;
    free_table(full);
    return site;
}

/* The frame that first uses the site publishes it too, so it needs no ordering of its own. */
static uint16_t add_to_table(pb_connection *connection, pb_span description) {
    uint32_t id = connection->sites_used;
    uint64_t entries = (pb_frame_bytes(description.size) + PB_SITE_ALIGN - 1) / PB_SITE_ALIGN;
    if (entries > PB_MAX_SITES - id) return PB_SITE_INLINE;
    uint8_t *entry = pb_site_entry(&connection->writer.ring, id);
    pb_span copy = {memcpy(entry + sizeof(pb_frame_head), description.data, description.size), description.size};
    pb_frame_head head = {(uint32_t)copy.size, pb_site_checksum(connection->generation, id, copy)};
    memcpy(entry, &head, sizeof head);
    connection->sites_used += (uint32_t)entries;
    return (uint16_t)id;
}

bool pb_site_publish(pb_call_site *site) {
    pb_route *route = site->key.route;
    pb_connection *connection = (pb_connection *)Py_NewRef(route->connection);
    PyObject *description = pb_describe_site(&(pb_site_values){
        {(uint32_t)pb_pid, site->line, site->key.level},
        connection->worker, site->key.name, site->file, site->function,
        connection->redactor ? NULL : site->message, NULL,
    });
    bool described = description != NULL;
    if (described && route->connection == connection && route->fork_count == pb_fork_count &&
        site->connection_id != connection->id) {
        site->id = add_to_table(connection, pb_bytes_span(description));
        site->connection_id = connection->id;
        Py_XSETREF(site->description, site->id == PB_SITE_INLINE ? Py_NewRef(description) : NULL);
    }
    Py_XDECREF(description);
    Py_DECREF(connection);
    return described;
}
