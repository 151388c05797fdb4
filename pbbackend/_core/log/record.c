#include "log/record.h"

#include "log/escape.h"

void pb_site_free(pb_site *site) {
    pb_buffer_free(&site->description);
    for (int style = 0; style < PB_STYLE_COUNT; style++) pb_buffer_free(&site->rendered[style]);
}

bool pb_site_load(pb_site *site, pb_span description) {
    for (int style = 0; style < PB_STYLE_COUNT; style++) pb_buffer_clear(&site->rendered[style]);
    pb_buffer_clear(&site->description);
    pb_put_span(&site->description, description);
    pb_span rest = pb_contents(&site->description);
    bool whole = pb_take_value(&rest, &site->head, sizeof site->head) && pb_take_sized(&rest, &site->level_name) &&
                 pb_take_sized(&rest, &site->worker) && pb_take_sized(&rest, &site->logger) &&
                 pb_take_sized(&rest, &site->file) && pb_take_sized(&rest, &site->function) &&
                 pb_take_sized(&rest, &site->format_text);
    site->has_format = whole && pb_format_parse(&site->format, site->format_text);
    site->is_plain = whole && pb_is_plain(site->format_text);
    if (!whole) pb_buffer_clear(&site->description);
    return whole;
}
