/* Claim: ownership that the kernel ends when the owner dies, as locks on single bytes of a file.
 *
 * They are open-file-description locks. Unlike lockf's, they do not vanish when the process closes another descriptor
 * of the file; unlike flock's, one file has many, and asking about one does not take it. A child would keep them
 * alive through an inherited descriptor or mapping, so a Claim has a descriptor of its own that is closed by exec and
 * by fork. It is opened and listed under the GIL, so os.fork cannot come between.
 *
 * A program that turns into a daemon closes every descriptor. So a Claim also has a mapping that no child inherits,
 * which keeps its locks until `close`. After that loss it cannot take, give up or test one. */
#include "ipc/py_claim.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

typedef struct claim {
    PyObject_HEAD
    int fd;
    void *page; /* NULL if the file cannot be mapped. */
    dev_t device;
    ino_t inode;
    struct claim *next;
} claim;

static claim *claims;

/* If the program has closed the descriptor, its number may be another file's. */
static bool is_open(claim *self) {
    struct stat status;
    if (self->fd >= 0 &&
        (fstat(self->fd, &status) < 0 || status.st_dev != self->device || status.st_ino != self->inode))
        self->fd = -1;
    return self->fd >= 0;
}

void pb_claims_close_in_child(void) {
    for (claim *each = claims; each; each = each->next) {
        if (is_open(each)) close(each->fd);
        each->fd = -1;
        each->page = NULL;
    }
}

static int open_file(const char *path) {
    int flags = O_CLOEXEC | O_NONBLOCK, fd = open(path, O_RDWR | flags);
    if (fd < 0 && errno == EACCES) fd = open(path, O_WRONLY | flags);
    /* A Claim that has this number has lost its descriptor, which is_open cannot tell if the file is the same. */
    for (claim *each = claims; each; each = each->next)
        if (each->fd == fd) each->fd = -1;
    return fd;
}

static void map_page(claim *self) {
    void *page = mmap(NULL, 1, PROT_NONE, MAP_PRIVATE, self->fd, 0);
    if (page == MAP_FAILED) return;
    if (madvise(page, 1, MADV_DONTFORK) == 0)
        self->page = page;
    else
        munmap(page, 1);
}

static PyObject *claim_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *path;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "O&", (char *[]){"path", NULL}, PyUnicode_FSConverter, &path))
        return NULL;
    claim *self = (claim *)type->tp_alloc(type, 0);
    if (self) {
        struct stat status;
        self->fd = open_file(PyBytes_AS_STRING(path));
        self->next = claims;
        claims = self;
        if (self->fd >= 0 && fstat(self->fd, &status) == 0) {
            self->device = status.st_dev, self->inode = status.st_ino;
        } else {
            PyErr_SetFromErrnoWithFilename(PyExc_OSError, PyBytes_AS_STRING(path));
            Py_CLEAR(self);
        }
    }
    Py_DECREF(path);
    return (PyObject *)self;
}

static int set_lock(claim *self, short type, int64_t byte, int64_t count) {
    struct flock range = {.l_type = type, .l_whence = SEEK_SET, .l_start = byte, .l_len = count};
    return fcntl(is_open(self) ? self->fd : -1, F_OFD_SETLK, &range);
}

static PyObject *claim_close(claim *self, PyObject *Py_UNUSED(ignored)) {
    if (is_open(self)) {
        set_lock(self, F_UNLCK, 0, 0); /* A child between vfork and exec still shares the descriptor. */
        close(self->fd);
        self->fd = -1;
    }
    if (self->page) munmap(self->page, 1);
    self->page = NULL;
    Py_RETURN_NONE;
}

static void claim_dealloc(PyObject *object) {
    claim *self = (claim *)object, **link = &claims;
    Py_DECREF(claim_close(self, NULL));
    while (*link != self) link = &(*link)->next;
    *link = self->next;
    Py_TYPE(self)->tp_free(self);
}

static PyObject *claim_take(claim *self, PyObject *argument) {
    long long byte = PyLong_AsLongLong(argument);
    if (PyErr_Occurred()) return NULL;
    if (set_lock(self, F_WRLCK, byte, 1) == 0) {
        if (!self->page) map_page(self);
        Py_RETURN_TRUE;
    }
    if (errno == EAGAIN || errno == EACCES) Py_RETURN_FALSE;
    return pb_raise_errno(errno);
}

static PyObject *claim_give_up(claim *self, PyObject *argument) {
    long long byte = PyLong_AsLongLong(argument);
    if (PyErr_Occurred()) return NULL;
    return set_lock(self, F_UNLCK, byte, 1) == 0 ? Py_NewRef(Py_None) : pb_raise_errno(errno);
}

bool pb_claim_is_held(PyObject *object, int64_t byte) {
    claim *self = (claim *)object;
    struct flock range = {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1};
    return is_open(self) && fcntl(self->fd, F_OFD_GETLK, &range) == 0 && range.l_type != F_UNLCK;
}

static PyObject *claim_is_held(PyObject *self, PyObject *argument) {
    long long byte = PyLong_AsLongLong(argument);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(pb_claim_is_held(self, byte));
}

static PyObject *claim_inode(claim *self, PyObject *Py_UNUSED(ignored)) {
    return self->fd < 0 ? Py_NewRef(Py_None) : PyLong_FromUnsignedLongLong(self->inode);
}

PyTypeObject pb_claim_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "pbbackend._core.native.Claim",
    .tp_basicsize = sizeof(claim),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = claim_new,
    .tp_dealloc = claim_dealloc,
    .tp_methods =
        (PyMethodDef[]){
            PB_METHOD("take", claim_take, METH_O, NULL),
            PB_METHOD("give_up", claim_give_up, METH_O, NULL),
            PB_METHOD("is_held", claim_is_held, METH_O, NULL),
            PB_METHOD("inode", claim_inode, METH_NOARGS, NULL),
            PB_METHOD("close", claim_close, METH_NOARGS, NULL),
            {0},
        },
};
