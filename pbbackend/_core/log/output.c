#include "log/output.h"

#include <errno.h>
#include <sys/stat.h>
#include <unistd.h>

#include "ipc/clock.h"
#include "log/point.h"

static int64_t modified_ns(const struct stat *status) {
    int64_t seconds = status->st_mtim.tv_sec;
    return seconds < 0 || seconds >= INT64_MAX / PB_SECOND ? 0 : seconds * PB_SECOND + status->st_mtim.tv_nsec;
}

/* Only a file's owner may. Another user's file keeps the time of the write, nearly always of the same period. */
static void set_modified(const pb_output *output, int64_t time_ns) {
    if (output->period.is_set && time_ns > 0)
        futimens(output->fd, (struct timespec[]){{.tv_nsec = UTIME_OMIT}, pb_timespec(time_ns)});
}

void pb_output_set_file(pb_output *output, int fd, uint64_t max_bytes) {
    struct stat status;
    output->fd = fd;
    output->max_bytes = max_bytes;
    if (fstat(fd, &status) < 0) status = (struct stat){0};
    output->file_bytes = (uint64_t)status.st_size;
    output->device = status.st_dev, output->inode = status.st_ino;
    if (output->error == ENOENT) output->error = 0; /* That was about a deleted file. */
    output->must_rotate = output->must_reopen = output->is_moved = output->period.is_known = false;
}

/* A program that turns into a daemon closes every descriptor, and the number may then be another file's. */
static bool has_descriptor(const pb_output *output, struct stat *status) {
    return fstat(output->fd, status) == 0 && status->st_dev == output->device && status->st_ino == output->inode;
}

bool pb_output_check_path(pb_output *output) {
    struct stat status;
    if (!output->path.size) return true;
    if (output->period.is_known && output->period.is_used) {
        int64_t now_ns = pb_now_ns(CLOCK_REALTIME);
        output->period.is_known = now_ns >= output->period.clock_from_ns && now_ns < output->period.clock_end_ns;
    }
    if (!has_descriptor(output, &status)) {
        output->is_moved = true;
    } else if (stat((const char *)output->path.data, &status) < 0) {
        output->is_moved = errno == ENOENT || errno == ENOTDIR;
    } else {
        output->is_moved = status.st_dev != output->device || status.st_ino != output->inode;
        if (!output->is_moved) output->file_bytes = (uint64_t)status.st_size;
    }
    output->must_reopen = output->is_moved;
    return !output->is_moved;
}

static void undo(pb_output *output, const pb_intent *intent) {
    struct stat status;
    if (!output->intent || fstat(output->fd, &status) < 0 || status.st_ino != intent->inode) return;
    if ((uint64_t)status.st_size == intent->start) set_modified(output, intent->modified_ns); /* Cut off already. */
    if ((uint64_t)status.st_size <= intent->start || (uint64_t)status.st_size > intent->end) return;
    uint8_t head[sizeof intent->head];
    ssize_t size = pread(output->fd, head, sizeof head, (off_t)intent->start);
    if (size <= 0 || memcmp(head, intent->head, (size_t)size) != 0) return;
    if (ftruncate(output->fd, (off_t)intent->start) < 0) return;
    output->file_bytes = intent->start;
    set_modified(output, intent->modified_ns);
}

void pb_outputs_undo(pb_output *outputs, int count, pb_control *control) {
    for (pb_intent *intent = control->intents; intent < control->intents + PB_MAX_FILES; intent++) {
        if (atomic_load(&intent->commit) <= atomic_load(&control->commit)) continue;
        bool is_ours = !count; /* The hub may have had other files too, which are left to its recovery. */
        for (pb_output *output = outputs; output < outputs + count; output++) {
            undo(output, intent);
            is_ours |= output->intent && output->inode == intent->inode;
        }
        if (is_ours) atomic_store(&intent->commit, 0);
    }
}

static bool wants(const pb_output *output, const pb_record *record) {
    const pb_record_head *head = &record->head;
    if (head->flags & PB_RECORD_ECHO && head->kind != PB_KIND_POINT && !output->intent) return false;
    if (head->flags & output->filter.skipped_flags) return false;
    return output->filter.kinds >> head->kind & 1 && record->site->head.level >= output->filter.min_level;
}

/* A point's file comes before its line, and there is no line without it. */
static bool save_file(pb_output *output, const pb_record *record) {
    int error = pb_point_save(record, pb_contents(&output->folder));
    if (error) output->unwritten++, output->point_error = error;
    return !error;
}

/* A record that is larger than the limit by itself gets a file of its own. */
static bool overflows(const pb_output *output) {
    return output->max_bytes && output->file_bytes + output->pending.size > output->max_bytes &&
           output->file_bytes + output->mark > 0;
}

static bool is_in_period(pb_period *period, int64_t time_ns) {
    if (period->is_known && time_ns < period->end_ns) return true;
    period->is_asking = true, period->waiting_ns = time_ns;
    return false;
}

bool pb_outputs_add(pb_output *outputs, int count, const pb_record *record) {
    bool fits = true;
    int64_t time_ns = record->head.time_ns < INT64_MAX ? record->head.time_ns : INT64_MAX - 1; /* Before some end. */
    for (pb_output *output = outputs; output < outputs + count; output++) {
        output->mark = output->pending.size;
        if (!wants(output, record)) continue;
        if (output->period.is_set && !is_in_period(&output->period, time_ns)) {
            fits = false;
            continue;
        }
        if (output->folder.size && record->head.kind == PB_KIND_POINT && !save_file(output, record)) continue;
        pb_line_format_put(&output->format, record, &output->pending);
        if (overflows(output)) fits = false, output->must_rotate = true;
    }
    for (pb_output *output = outputs; output < outputs + count; output++) {
        if (!fits || output->pending.failed) {
            if (fits) output->unwritten++, output->error = ENOMEM;
            output->pending.size = output->mark;
            output->pending.failed = false;
        }
        if (output->period.is_set && output->pending.size > output->mark && time_ns > output->period.newest_ns)
            output->period.newest_ns = time_ns;
        output->pending_records += output->pending.size > output->mark && record->head.kind != PB_KIND_NOTICE;
    }
    return fits;
}

static int append(pb_output *output, uint64_t commit) {
    pb_span batch = pb_contents(&output->pending);
    pb_intent *intent = output->intent;
    struct stat status;
    if (!has_descriptor(output, &status)) return EBADF; /* Asked each time: the file may be truncated from outside. */
    if (output->is_moved && !status.st_nlink) return ENOENT; /* Deleted, and it could not be made again. */
    intent->inode = status.st_ino;
    intent->start = output->file_bytes = (uint64_t)status.st_size;
    intent->modified_ns = status.st_size ? modified_ns(&status) : 0;
    intent->end = intent->start + batch.size;
    memcpy(intent->head, batch.data, batch.size < sizeof intent->head ? batch.size : sizeof intent->head);
    atomic_store(&intent->commit, commit);

    int error = pb_write_all(output->fd, batch);
    if (!error)
        output->file_bytes += batch.size;
    else if (ftruncate(output->fd, status.st_size) < 0) /* Leave no half line for the next batch to run into. */
        pb_write_all(output->fd, (pb_span){(const uint8_t *)"\n", 1});
    bool is_newer = !error && output->period.newest_ns > intent->modified_ns;
    set_modified(output, is_newer ? output->period.newest_ns : intent->modified_ns);
    return error;
}

void pb_output_write(pb_output *output, uint64_t commit) {
    if (!output->pending.size && !output->point_error) return;
    output->error = append(output, commit);
    if (output->error) {
        output->unwritten += output->pending_records;
        output->must_rotate = false; /* The file has not filled up, and a rotation would push out an older one. */
        pb_buffer spare = output->refused;
        output->refused = output->pending, output->pending = spare;
    }
    if (!output->error) output->error = output->point_error;
    output->point_error = 0;
    output->pending_records = 0;
    output->period.newest_ns = 0, output->period.is_used = true;
    pb_buffer_clear(&output->pending);
}

void pb_output_free(pb_output *output) {
    pb_line_format_free(&output->format);
    pb_buffer_free(&output->folder);
    pb_buffer_free(&output->path);
    pb_buffer_free(&output->refused);
    pb_buffer_free(&output->pending);
}
