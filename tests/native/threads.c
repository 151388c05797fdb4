/* Threads stand in for processes, so that ThreadSanitizer can judge the orderings. Usage: threads SCENARIO */
#include <sched.h>

#include "ipc/clock.h"
#include "rig.h"

#define THREADS RIG_RINGS
#define TIMEOUT_NS (40 * PB_SECOND)

static void run_threads(void *(*each)(void *), int count, void (*meanwhile)(void)) {
    pthread_t threads[THREADS];
    for (intptr_t i = 0; i < count; i++) CHECK(pthread_create(&threads[i], NULL, each, (void *)i) == 0);
    if (meanwhile) meanwhile();
    for (int i = 0; i < count; i++) CHECK(pthread_join(threads[i], NULL) == 0);
}

/* The product waits in short slices, which would hide a lost notification. */
static void wait_on(pb_cond *cond, uint32_t ticket) {
    int64_t began_ns = pb_now_ns(CLOCK_MONOTONIC);
    pb_cond_wait(cond, ticket, TIMEOUT_NS);
    CHECK(pb_now_ns(CLOCK_MONOTONIC) - began_ns < TIMEOUT_NS);
}

#define FRAMES 20000u
static bool sleeps; /* Without the conditions, only the ring's own positions order its bytes. */

static void pause_at(pb_cond *cond, uint32_t *ticket) {
    if (!sleeps) sched_yield();
    else if (!*ticket) *ticket = pb_cond_ticket(cond);
    else wait_on(cond, *ticket), *ticket = 0;
}

static void *write_frames(void *unused) {
    pb_ring_header *header = rig.writers[0].ring.header;
    for (uint32_t number = 0; number < FRAMES; number++) {
        uint8_t bytes[249];
        pb_span payload = {memset(bytes, (uint8_t)number, sizeof bytes), number * 7 % sizeof bytes};
        for (uint32_t ticket = 0; !try_publish(&rig.writers[0], payload);) pause_at(&header->space, &ticket);
        if (sleeps) pb_cond_notify(&header->data);
    }
    return unused;
}

static void read_frames(void) {
    const pb_ring *ring = &rig.writers[0].ring;
    uint64_t pos = 0;
    for (uint32_t number = 0; number < FRAMES; number++) {
        for (uint32_t ticket = 0; atomic_load(&ring->header->write_pos) == pos;) pause_at(&ring->header->data, &ticket);
        pb_span payload;
        CHECK(pb_ring_peek(ring, &pos, atomic_load(&ring->header->write_pos), &payload) == PB_FRAME_FOUND);
        CHECK(payload.size == number * 7 % 249);
        for (size_t at = 0; at < payload.size; at++) CHECK(payload.data[at] == (uint8_t)number);
        pb_ring_release(ring, pos += pb_frame_bytes(payload.size));
        if (sleeps) pb_cond_notify(&ring->header->space);
    }
}

#define TURNS 300
static int counter;

static void *take_turns(void *index) {
    pb_lock *lock = &rig.control->lock;
    pb_cond *cond = &rig.control->work;
    for (int turn = 0; turn < TURNS;) {
        CHECK(pb_lock_acquire(lock, TIMEOUT_NS) == 0);
        bool is_mine = counter % THREADS == (intptr_t)index;
        uint32_t ticket = is_mine ? 0 : pb_cond_ticket(cond);
        sched_yield(); /* So that others find the lock held. */
        counter += is_mine, turn += is_mine;
        CHECK(pb_lock_release(lock) == 0);
        if (is_mine) pb_cond_notify(cond);
        else wait_on(cond, ticket);
    }
    return NULL;
}

static int64_t logged[THREADS];

/* Logs until the hub closes the ring. */
static void *log_records(void *index) {
    pb_ring_writer *writer = &rig.writers[(intptr_t)index];
    pb_ring_header *header = writer->ring.header;
    pb_buffer site = {0};
    describe(&site, span_of("<%d %d"));
    publish_site(writer, 0, pb_contents(&site));
    pb_buffer_free(&site);
    struct {
        pb_record_head head;
        int64_t writer, number;
    } record = {{.tags = PB_ARG_INT | PB_ARG_INT << 2}, (intptr_t)index, 0};
    for (uint32_t ticket = 0; !(atomic_load(&header->write_pos) & PB_RING_SEALED);) {
        record.head.time_ns = pb_now_ns(CLOCK_REALTIME);
        bool sent = try_publish(writer, (pb_span){(const uint8_t *)&record, sizeof record});
        pb_wake_hub(rig.control);
        if (sent) record.number++, ticket = 0;
        else pause_at(&header->space, &ticket);
    }
    logged[(intptr_t)index] = record.number;
    return NULL;
}

static _Atomic uint64_t last_request;

static void *flush_then_close(void *unused) {
    while (atomic_load(&rig.drain->delivered) < FRAMES) {
        pb_buffer recent = {0};
        pb_drain_request(rig.drain, false);
        pb_drain_recent(rig.drain, 7, &recent);
        pb_buffer_free(&recent);
        nanosleep(&(struct timespec){.tv_nsec = PB_MILLISECOND}, NULL);
    }
    atomic_store(&last_request, pb_drain_request(rig.drain, true));
    pb_drain_request(rig.drain, false);
    return unused;
}

static int64_t received[THREADS];

static void drain_records(void) {
    pb_buffer *lines = &add_output("text", LOG_RECORDS, -1)->pending;
    pthread_t closer;
    CHECK(pthread_create(&closer, NULL, flush_then_close, NULL) == 0);
    while (!atomic_load(&last_request) || rig.drain->served < atomic_load(&last_request)) {
        pb_drain_run(rig.drain);
        pb_put_byte(lines, 0);
        for (char *at = (char *)lines->data; (at = strchr(at, '<'));) {
            long writer = strtol(at + 1, &at, 10);
            CHECK(strtol(at, &at, 10) == received[writer]++);
        }
        pb_buffer_clear(lines);
    }
    CHECK(pthread_join(closer, NULL) == 0);
}

int main(int count, char **arguments) {
    CHECK(count == 2 && pb_number_init());
    const char *scenario = arguments[1];
    rig_open(THREADS, 512);
    sleeps = strcmp(scenario, "polled-ring") != 0;
    if (strcmp(scenario, "lock") == 0) {
        CHECK(pb_lock_init(&rig.control->lock) == 0);
        run_threads(take_turns, THREADS, NULL);
        CHECK(counter == THREADS * TURNS);
    } else if (strcmp(scenario, "hub") == 0) {
        run_threads(log_records, THREADS, drain_records);
        CHECK(memcmp(logged, received, sizeof logged) == 0); /* Each record fell wholly before the seal or after. */
    } else {
        run_threads(write_frames, 1, read_frames);
    }
    rig_close();
}
