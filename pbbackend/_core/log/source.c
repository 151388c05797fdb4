#include "log/source.h"

#include <errno.h>
#include <stdlib.h>

static void forget_sites(pb_source *source) {
    for (uint32_t id = 0; source->sites && id < PB_MAX_SITES; id++) {
        if (!source->sites[id]) continue;
        pb_site_free(source->sites[id]);
        free(source->sites[id]);
        source->sites[id] = NULL;
    }
}

int pb_source_open(pb_source *source, const char *name, uint64_t pos) {
    int error = pb_segment_open(&source->segment, name, "writer");
    if (!error && !pb_writer_ring(source->segment.body, source->segment.body_size, &source->ring)) error = EPROTO;
    if (!error && !pb_ring_spans(&source->ring, pos, pos)) error = EPROTO;
    if (!error && !(source->sites = calloc(PB_MAX_SITES, sizeof *source->sites))) error = ENOMEM;
    if (error) {
        pb_source_close(source);
        return error;
    }
    source->pos = source->released_pos = source->due_pos = source->limit_pos = pos;
    pb_ring_release(&source->ring, pos); /* A hub that was killed may have committed more than it released. */
    return 0;
}

void pb_source_close(pb_source *source) {
    forget_sites(source);
    free(source->sites);
    source->sites = NULL;
    pb_segment_close(&source->segment);
    source->pos = source->released_pos = source->due_pos = source->limit_pos = source->taken_count = 0;
    source->sealed = false;
    source->checks_without_writer = source->checks_without_name = 0;
}

void pb_source_free(pb_source *source) {
    pb_source_close(source);
    for (int i = 0; i < PB_RECENT; i++) pb_buffer_free(&source->recent[i].line);
}

void pb_source_damaged(pb_source *source) {
    source->damage++;
    pb_ring_seal(&source->ring);
}

void pb_source_scan(pb_source *source, const pb_slot *slot, bool seal) {
    if (source->sealed) return;
    const pb_ring *ring = &source->ring;
    if (atomic_load(&ring->header->read_pos) != source->released_pos) pb_source_damaged(source);
    if (seal) pb_ring_seal(ring);
    uint64_t word = atomic_load(&ring->header->write_pos), end_pos = word & ~PB_RING_SEALED;
    source->sealed = word & PB_RING_SEALED;
    if (end_pos < source->limit_pos || !pb_ring_spans(ring, source->released_pos, end_pos)) {
        pb_source_damaged(source);
        source->sealed = true;
        end_pos = pb_ring_find_end(ring, source->pos);
    }
    source->limit_pos = end_pos;
    if (source->due_pos > end_pos) source->due_pos = end_pos; /* Damage took frames that an earlier scan saw. */

    /* A new writer takes only an empty ring, and raises the generation before it publishes. So the generation that
     * is read after write_pos is that of every unread frame. */
    uint32_t generation = atomic_load(&slot->generation);
    if (generation != source->generation) forget_sites(source), source->checks_without_writer = 0;
    source->generation = generation;
}

pb_site *pb_source_load_site(pb_source *source, uint32_t id) {
    pb_span rest = {pb_site_entry(&source->ring, id), PB_SITE_TABLE_BYTES - id * PB_SITE_ALIGN}, description;
    pb_frame_head head;
    if (!pb_take_value(&rest, &head, sizeof head) || !pb_take(&rest, head.size, &description)) return NULL;
    if (head.checksum != pb_site_checksum(source->generation, id, description)) return NULL;
    pb_site *site = calloc(1, sizeof *site);
    if (site && pb_site_load(site, description)) return source->sites[id] = site;
    if (site) pb_site_free(site);
    free(site);
    return NULL;
}
