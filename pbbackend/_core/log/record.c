#include "log/record.h"

#include <stdlib.h>

#include "log/escape.h"

void pb_site_free(pb_site *site) {
    pb_buffer_free(&site->description);
    for (uint32_t slot = 0; slot < site->rendered_count; slot++) pb_buffer_free(&site->rendered[slot]);
    free(site->rendered);
}

pb_buffer *pb_site_slot(pb_site *site, uint32_t slot) {
    if (slot >= site->rendered_count) {
        pb_buffer *grown = realloc(site->rendered, (slot + 1) * sizeof *grown);
        if (!grown) return NULL;
        while (site->rendered_count <= slot) grown[site->rendered_count++] = (pb_buffer){0};
        site->rendered = grown;
    }
    return &site->rendered[slot];
}

bool pb_site_load(pb_site *site, pb_span description) {
    for (uint32_t slot = 0; slot < site->rendered_count; slot++) pb_buffer_clear(&site->rendered[slot]);
    pb_buffer_clear(&site->description);
    pb_put_span(&site->description, description);
    pb_span rest = pb_contents(&site->description);
    bool whole = pb_take_value(&rest, &site->head, sizeof site->head) && pb_take_sized(&rest, &site->level_name) &&
                 pb_take_sized(&rest, &site->worker) && pb_take_sized(&rest, &site->logger) &&
                 pb_take_sized(&rest, &site->file) && pb_take_sized(&rest, &site->function) &&
                 pb_take_sized(&rest, &site->format_text);
    site->has_format = whole && pb_message_format_parse(&site->format, site->format_text);
    site->is_plain = whole && pb_is_plain(site->format_text);
    if (!whole) pb_buffer_clear(&site->description);
    return whole;
}
