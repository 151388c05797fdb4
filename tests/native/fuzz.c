/* Feeds the drain sound, damaged and forged rings. Usage: fuzz SEED ROUNDS
 *
 * Damage is caught by checksums. Forgeries are mutated before their checksums are made, and so reach the parsers.
 * What each line format wrote goes to the file <name>.out, for the caller to check. */
#include <fcntl.h>
#include <unistd.h>

#include "log/origin.h"
#include "rig.h"

#define SITES 4
#define SITE_STRIDE 128u /* In ids. */
#define COUNT(array) (sizeof(array) / sizeof *(array))

typedef enum { SOUND, FRAMES, SITE_TABLE, POSITIONS, BETWEEN_SCANS, FORGED, MODE_COUNT } mode;

static uint64_t state, delivered[MODE_COUNT], damaged[MODE_COUNT], forged_formats_used;
static mode current;

static const struct {
    const char *name;
    unsigned kinds;
} formats[] = {
    {"metrics", POINTS},     {"packed-points", POINTS}, {"packed", LOG_RECORDS}, {"text", LOG_RECORDS},
    {"color", LOG_RECORDS},  {"json", LOG_RECORDS},     {"triton", LOG_RECORDS}, {"triton-iso8601", LOG_RECORDS},
    {"ecs", LOG_RECORDS},    {"otel", LOG_RECORDS},     {"percent", LOG_RECORDS},
};
static FILE *dumps[COUNT(formats)];

static uint64_t any(void) {
    state ^= state << 13, state ^= state >> 7, state ^= state << 17;
    return state * UINT64_C(0x2545F4914F6CDD1D);
}

static size_t below(size_t limit) { return (size_t)(any() >> 16) % limit; }

static void mutate_bytes(uint8_t *data, size_t size) {
    static const uint8_t significant[] = {0,    1,    '%',  '.',  '9',  '\n', '"',  0x7F, 0x81, 0x91, 0xC1,
                                      0xCB, 0xD3, 0xDB, 0xDD, 0xDF, 0xED, 0xF0, 0xF4, 0xFF, 's',  'f'};
    for (size_t left = 1 + below(3); size && left; left--) {
        size_t at = below(size), run = below(8) ? 1 : 1 + below(size - at);
        uint8_t byte = below(2) ? significant[below(sizeof significant)] : (uint8_t)(data[at] ^ 1u << below(8));
        memset(data + at, byte, run);
    }
}

static void maybe_forge(pb_buffer *bytes, size_t one_in) {
    if (current != FORGED || below(one_in)) return;
    if (below(4)) mutate_bytes(bytes->data, bytes->size);
    else if (below(2)) bytes->size = below(bytes->size + 1);
    else for (size_t left = below(20); left; left--) pb_put_byte(bytes, (uint8_t)any());
}

static void put_any_text(pb_buffer *out) {
    static const char *parts[] = {"plain words of some length ", "\n", "\"\\", "\x1b[2J", "\xC3\xA9", "\xE2\x80\xA8",
                                  "\xED\xA0\x80", "\xF0\x9F\x98\x80", "=", "x", "\nE: ", "  | ",
                                  "\nStack (most recent call last):\n"};
    for (size_t left = below(5); left; left--) pb_put_text(out, parts[below(COUNT(parts))]);
}

static void put_any_item(pb_buffer *out, int depth, bool is_map) {
    static const uint8_t numbers[][2] = {{0xC0, 0}, {0xC2, 0}, {0xC3, 0}, {0x05, 0}, {0xF0, 0}, {0xCB, 8}, {0xCC, 1},
                                         {0xCD, 2}, {0xCF, 8}, {0xD0, 1}, {0xD2, 4}, {0xD3, 8}};
    if (is_map || (depth < 3 && !below(4))) {
        size_t count = below(4);
        pb_put_byte(out, (uint8_t)((is_map ? 0x80 : 0x90) | count));
        while (count--) {
            if (is_map) pb_put_text(out, below(2) ? "\xA1k" : "\xD9\x03k y");
            put_any_item(out, depth + 1, depth < 2 && !below(5));
        }
    } else if (below(4)) {
        const uint8_t *number = numbers[below(COUNT(numbers))];
        pb_put_byte(out, number[0]);
        pb_put(out, &(uint64_t){any()}, number[1]);
    } else if (below(10)) {
        pb_put_text(out, "\xA5" "a\n\"\xC3\xA9");
    } else {
        for (size_t left = below(100); left; left--) pb_put_byte(out, 0x91);
        pb_put_byte(out, 0);
    }
}

static void put_any_section(pb_buffer *out, bool is_fields) {
    pb_buffer section = {0};
    if (is_fields) put_any_item(&section, 0, true);
    else put_any_text(&section);
    maybe_forge(&section, 3);
    put_sized(out, pb_contents(&section));
    pb_buffer_free(&section);
}

static void put_any_origin(pb_buffer *out) {
    pb_buffer origin = {0};
    pb_put(&origin, &(pb_origin_head){any(), (int64_t)any(), {(uint8_t)below(2)}, {1}, any()}, sizeof(pb_origin_head));
    for (int name = 0; name < 3; name++) put_any_section(&origin, false);
    maybe_forge(&origin, 3);
    put_sized(out, pb_contents(&origin));
    pb_buffer_free(&origin);
}

/* Returns the tags of the arguments that it takes. */
static uint32_t put_any_site(pb_buffer *out) {
    static const struct {
        const char *text;
        uint32_t tag;
    } conversions[] = {
        {"%d", PB_ARG_INT},       {"%+08x", PB_ARG_INT},   {"%-255.3s", PB_ARG_INT},  {"%r", PB_ARG_FLOAT},
        {"%.4f", PB_ARG_FLOAT},   {"%.64f", PB_ARG_FLOAT}, {"% 030.9e", PB_ARG_FLOAT}, {"%g", PB_ARG_FLOAT},
        {"%.0f", PB_ARG_FLOAT},   {"%% %s", PB_ARG_TEXT},  {"%9.2s", PB_ARG_TEXT},
    };
    pb_buffer format = {0};
    uint32_t tags = 0;
    for (size_t i = 0, count = below(8) ? below(4) : PB_MAX_ARGS; i < count; i++) {
        size_t which = below(COUNT(conversions) - (count == PB_MAX_ARGS ? 2 : 0));
        if (count < PB_MAX_ARGS) put_any_text(&format);
        pb_put_text(&format, conversions[which].text);
        tags |= conversions[which].tag << 2 * i;
    }
    maybe_forge(&format, 3);
    describe(out, pb_contents(&format));
    maybe_forge(out, 6);
    pb_buffer_free(&format);
    return tags;
}

static void put_any_record(pb_buffer *out, const uint32_t *site_tags, bool carries_site) {
    size_t site = below(SITES);
    pb_buffer description = {0};
    pb_record_head head = {(int64_t)any(), (uint16_t)(site * SITE_STRIDE), (uint8_t)below(8), PB_KIND_LOG,
                           site_tags[site]};
    if (current == FORGED && !below(8)) head.kind = PB_KIND_POINT;
    if (!below(3)) head.flags |= PB_RECORD_ORIGIN;
    if (carries_site) head.site = PB_SITE_INLINE, head.tags = put_any_site(&description);
    pb_put(out, &head, sizeof head);
    if (carries_site) put_sized(out, pb_contents(&description));
    if (head.flags & PB_RECORD_TEXT) put_any_section(out, false);
    for (uint32_t tags = head.flags & PB_RECORD_TEXT ? 0 : head.tags; tags; tags >>= 2) {
        uint64_t bits = below(2) ? any() : (any() >> 12) | (UINT64_C(950) + below(130)) << 52;
        if ((tags & 3) == PB_ARG_TEXT) put_any_section(out, false);
        else pb_put(out, &bits, sizeof bits);
    }
    if (head.flags & PB_RECORD_FIELDS) put_any_section(out, true);
    if (head.flags & PB_RECORD_EXCEPTION) put_any_section(out, false);
    if (head.flags & PB_RECORD_ORIGIN) put_any_origin(out);
    maybe_forge(out, 3);
    pb_buffer_free(&description);
}

/* Moves the record into the spill segment, and leaves the frame that points to it. */
static void spill(pb_buffer *record) {
    size_t size = record->size;
    rig.spill = (pb_segment){memcpy(zeroed(size + 7), record->data, size), size + 7};
    record->size = 0;
    pb_put(record, &(pb_record_head){.site = PB_SITE_INLINE, .flags = PB_RECORD_SPILLED}, sizeof(pb_record_head));
    pb_put(record, &(pb_spill){1, size, pb_checksum(0, (pb_span){rig.spill.body, size})}, sizeof(pb_spill));
    maybe_forge(record, 2);
}

static void damage_position(pb_ring_header *header) {
    _Atomic uint64_t *position = below(4) ? &header->write_pos : &header->read_pos;
    *position = below(3) ? *position + below(4096) / 8 * 8 - 2048 : any() >> below(64);
}

/* The linker calls this in place of pb_source_scan, so damage can land between the two scans of one pass. */
void __real_pb_source_scan(pb_source *source, const pb_slot *slot, bool seal);
void __wrap_pb_source_scan(pb_source *source, const pb_slot *slot, bool seal) {
    if (current == BETWEEN_SCANS && !below(3)) {
        damage_position(source->ring.header);
        mutate_bytes(source->ring.data, source->ring.capacity);
    }
    __real_pb_source_scan(source, slot, seal);
}

static void take_outputs(void) {
    for (size_t i = 0; i < COUNT(formats); i++) {
        pb_buffer *pending = &rig.drain->outputs[i].pending;
        if (current == FORGED) fwrite(pb_contents(pending).data, 1, pending->size, dumps[i]);
    }
    for (int i = 0; i < rig.drain->output_count; i++) pb_buffer_clear(&rig.drain->outputs[i].pending);
}

/* From a block of exactly its size, so that reading one byte too many is caught. */
static void inject(pb_span record) {
    uint8_t *exact = memcpy(zeroed(record.size), record.data, record.size);
    CHECK(pb_drain_inject(rig.drain, (pb_span){exact, record.size}));
    free(exact);
}

static uint64_t fill(pb_ring_writer *writer, const uint32_t *site_tags) {
    uint64_t published = 0;
    for (size_t left = below(12); left; left--) {
        pb_buffer record = {0};
        bool carries_site = !below(3);
        put_any_record(&record, site_tags, carries_site);
        if (carries_site && current == FORGED) inject(pb_contents(&record));
        if (carries_site && !rig.spill.body) spill(&record);
        published += try_publish(writer, pb_contents(&record));
        pb_buffer_free(&record);
    }
    if (current == FRAMES) mutate_bytes(writer->ring.data, writer->ring.capacity);
    if (current == SITE_TABLE) mutate_bytes(pb_site_entry(&writer->ring, (uint32_t)below(SITES) * SITE_STRIDE), 100);
    if (current == POSITIONS) damage_position(writer->ring.header);
    return published;
}

/* Recovery compiles what it finds in the manifest, which is shared memory too. */
static void add_forged_format(void) {
    pb_buffer description = read_format(formats[below(COUNT(formats))].name);
    maybe_forge(&description, 1);
    int error = pb_drain_add_output(rig.drain, (pb_filter){LOG_RECORDS | POINTS, 0}, pb_contents(&description), -1);
    CHECK(error == 0 || error == EINVAL);
    forged_formats_used += !error;
    pb_buffer_free(&description);
}

static void play_round(void) {
    uint32_t ring_count = 1 + (uint32_t)below(RIG_RINGS), site_tags[RIG_RINGS][SITES];
    rig_open(ring_count, 1024u << below(3));
    for (size_t i = 0; i < COUNT(formats); i++) add_output(formats[i].name, formats[i].kinds, -1);
    pb_put_text(&rig.drain->outputs[0].folder, "points");
    if (current == FORGED) add_forged_format();
    for (uint32_t slot = 0; slot < ring_count; slot++) {
        for (uint32_t site = 0; site < SITES; site++) {
            pb_buffer description = {0};
            site_tags[slot][site] = put_any_site(&description);
            publish_site(&rig.writers[slot], site * SITE_STRIDE, pb_contents(&description));
            pb_buffer_free(&description);
        }
    }
    uint64_t published = 0, damage = 0;
    for (int lap = 0; lap < 3; lap++) {
        for (uint32_t slot = 0; slot < ring_count; slot++) published += fill(&rig.writers[slot], site_tags[slot]);
        for (uint64_t request = pb_drain_request(rig.drain, lap == 2); rig.drain->served < request; take_outputs())
            pb_drain_run(rig.drain);
    }
    for (uint32_t slot = 0; slot < ring_count; slot++) damage += rig.drain->sources[slot]->damage;
    if (current == SOUND) CHECK(!damage);
    if (current != FORGED) CHECK(rig.drain->delivered <= published);
    if (current < POSITIONS) CHECK(rig.drain->delivered == published || damage);
    delivered[current] += rig.drain->delivered, damaged[current] += damage;
    pb_buffer recent = {0};
    pb_drain_recent(rig.drain, 7, &recent);
    pb_buffer_free(&recent);
    rig_close();
}

/* Recovery leaves the rings for the next try when a file refuses a batch, even those that are sealed and read. */
static void refuse_a_write(void) {
    current = SOUND;
    rig_open(1, 1024);
    rig.drain->must_write = true;
    int read_only = open("text.out", O_RDONLY);
    pb_output_set_file(add_output("text", LOG_RECORDS, 0), read_only, 0);
    pb_buffer site = {0};
    describe(&site, span_of("kept"));
    publish_site(&rig.writers[0], 0, pb_contents(&site));
    CHECK(try_publish(&rig.writers[0], (pb_span){(const uint8_t *)&(pb_record_head){0}, sizeof(pb_record_head)}));
    pb_ring_seal(&rig.writers[0].ring);
    for (int run = 0; run < 2; run++) {
        pb_drain_request(rig.drain, false);
        pb_drain_run(rig.drain);
        CHECK(rig.drain->outputs[0].error && !rig.control->commit && rig.control->slots[0].in_use);
        CHECK(!rig.drain->served);
    }
    pb_buffer_free(&site);
    close(read_only);
    rig_close();
}

int main(int count, char **arguments) {
    CHECK(count == 3 && pb_number_init());
    state = strtoull(arguments[1], NULL, 10) * UINT64_C(0x9E3779B97F4A7C15) | 1;
    for (size_t i = 0; i < COUNT(formats); i++) {
        char name[32];
        snprintf(name, sizeof name, "%s.out", formats[i].name);
        CHECK(dumps[i] = fopen(name, "wb"));
    }
    for (int left = atoi(arguments[2]); left; left--) {
        current = below(3) ? (mode)below(MODE_COUNT) : FORGED;
        play_round();
    }
    for (mode each = SOUND; each < MODE_COUNT; each++) CHECK(delivered[each] && (each == SOUND || damaged[each]));
    CHECK(forged_formats_used);
    refuse_a_write();
    for (size_t i = 0; i < COUNT(formats); i++) CHECK(fclose(dumps[i]) == 0);
}
