#include "log/upkeep.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "ipc/clock.h"

#define PERIOD_NS (450 * PB_MILLISECOND) /* Just under an idle hub's sleep. */
#define CHECKS_BEFORE_FREEING 10         /* A worker that replaces another within that time reuses its ring. */
#define EMPTY_SPILL_AGE_S 10
#define FIRST_SLOT_BYTE 1 /* Of the control segment: the claims of the writers. */

static struct flock slot_claim(uint32_t slot, short type) {
    return (struct flock){.l_type = type, .l_whence = SEEK_SET, .l_start = FIRST_SLOT_BYTE + slot, .l_len = 1};
}

/* Holds the slot's claim meanwhile, so that no new writer takes the ring. */
static void free_ring(pb_drain *drain, uint32_t slot, int control_fd) {
    pb_source *source = drain->sources[slot];
    struct flock take = slot_claim(slot, F_WRLCK), give_up = slot_claim(slot, F_UNLCK);
    if (fcntl(control_fd, F_OFD_SETLK, &take) < 0) return;
    pb_source_scan(source, &drain->control->slots[slot], true);
    if (source->pos == source->limit_pos) pb_drain_retire(drain, slot);
    fcntl(control_fd, F_OFD_SETLK, &give_up);
}

static void check_ring(pb_drain *drain, uint32_t slot, int control_fd) {
    pb_source *source = drain->sources[slot];
    struct flock claim = slot_claim(slot, F_WRLCK);
    bool has_writer = fcntl(control_fd, F_OFD_GETLK, &claim) < 0 || claim.l_type != F_UNLCK;
    source->checks_without_writer = has_writer ? 0 : source->checks_without_writer + 1;
    bool has_name = access(pb_ring_name(drain, PB_SHM_FOLDER, slot).text, F_OK) == 0 || errno != ENOENT;
    source->checks_without_name = has_name ? 0 : source->checks_without_name + 1;
    if (source->checks_without_writer >= CHECKS_BEFORE_FREEING) free_ring(drain, slot, control_fd);
    /* Recovery could not find this ring, so send its writer to a new one. Not at the first check: the hub's own name,
     * which the writer needs for that, may be the next to go. */
    else if (source->checks_without_name > 1) pb_ring_seal(&source->ring);
}

/* A writer keeps a spill open or mapped until it has published it. The kernel grants a write lease only on a file that
 * nobody else has open or mapped. */
static bool writer_is_done(int folder_fd, const char *name) {
    int fd = openat(folder_fd, name, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    if (fd < 0) return false;
    struct stat status;
    /* A new file has its name just before it counts as open. */
    bool is_made = fstat(fd, &status) == 0 && (status.st_size || time(NULL) - status.st_ctime > EMPTY_SPILL_AGE_S);
    /* Opening a leased file signals the holder. The default, SIGIO, would end this process. */
    bool is_done = is_made && fcntl(fd, F_SETSIG, SIGURG) == 0 && fcntl(fd, F_SETLEASE, F_WRLCK) == 0;
    if (is_done) fcntl(fd, F_SETLEASE, F_UNLCK);
    close(fd);
    return is_done;
}

static void list_finished_spills(pb_drain *drain) {
    DIR *folder = opendir(PB_SHM_FOLDER);
    if (!folder) return;
    size_t size = strlen(drain->name);
    for (struct dirent *entry; (entry = readdir(folder));) {
        const char *name = entry->d_name;
        if (strncmp(name, drain->name, size) != 0 || strncmp(name + size, ".s", 2) != 0) continue;
        uint64_t token = strtoull(name + size + 2, NULL, 16);
        if (writer_is_done(dirfd(folder), name)) pb_put(&drain->finished_spills, &token, sizeof token);
    }
    closedir(folder);
}

/* A whole pass has run since they were listed. It took those that were published, so nothing refers to the rest. */
static void remove_finished_spills(pb_drain *drain) {
    pb_span tokens = pb_contents(&drain->finished_spills);
    for (uint32_t slot = 0; slot < drain->source_count; slot++)
        if (drain->sources[slot]->open_error) tokens.size = 0; /* The pass has left frames for later. */
    for (uint64_t token; pb_take_value(&tokens, &token, sizeof token);) shm_unlink(pb_spill_name(drain, token).text);
    pb_buffer_clear(&drain->finished_spills);
}

void pb_upkeep(pb_drain *drain) {
    if (!drain->control_inode) return;
    if (drain->finished_spills.size) remove_finished_spills(drain);
    int64_t now_ns = pb_now_ns(CLOCK_MONOTONIC);
    if (now_ns < drain->upkeep_due_ns) return;
    drain->upkeep_due_ns = now_ns + PERIOD_NS;
    pb_partner_check(&drain->partner, drain->name);

    struct stat status;
    if (stat(drain->control_path.text, &status) < 0 ? errno == ENOENT : status.st_ino != drain->control_inode) {
        drain->name_is_gone = drain->needs_python = true;
        return;
    }
    int fd = open(drain->control_path.text, O_RDWR | O_CLOEXEC | O_NOFOLLOW);
    if (fd < 0) return;
    for (uint32_t slot = 0; slot < drain->source_count; slot++)
        if (drain->sources[slot]->segment.body) check_ring(drain, slot, fd);
    pb_journal_shrink(&drain->journal, drain->control, fd);
    close(fd);
    list_finished_spills(drain);
}
