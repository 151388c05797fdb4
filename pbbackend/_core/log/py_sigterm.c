/* The handler is native, so that it runs whatever the main thread is doing, and so that Python goes on reporting
 * SIG_DFL: programs decide by that whether to install a handler of their own, which then simply replaces this one. */
#include "log/py_sigterm.h"

#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

static sem_t wake_up;
static atomic_bool is_awaited, was_signalled;
static pid_t owner;
static unsigned limit_s;

static void restore_default(void) { sigaction(SIGTERM, &(struct sigaction){.sa_handler = SIG_DFL}, NULL); }

static _Noreturn void end_process(void) {
    sigset_t only_sigterm;
    sigemptyset(&only_sigterm);
    sigaddset(&only_sigterm, SIGTERM);
    restore_default();
    pthread_sigmask(SIG_UNBLOCK, &only_sigterm, NULL);
    raise(SIGTERM);
    _exit(128 + SIGTERM); /* The first process of a container is immune to a signal's default action. */
}

static void on_sigterm(int Py_UNUSED(number)) {
    if (getpid() != owner) end_process(); /* A child that has only just been forked. */
    int error = errno;
    atomic_store(&was_signalled, true);
    if (!atomic_load(&is_awaited)) end_process(); /* Released just now, so the waiter may have missed that store. */
    sem_post(&wake_up);
    errno = error;
}

static bool handler_is(void (*handler)(int)) {
    struct sigaction current;
    return sigaction(SIGTERM, NULL, &current) == 0 && current.sa_handler == handler;
}

static PyObject *catch_sigterm(PyObject *Py_UNUSED(module), PyObject *args) {
    if (!PyArg_ParseTuple(args, "I", &limit_s)) return NULL;
    if (!handler_is(SIG_DFL)) Py_RETURN_FALSE;
    if (owner != getpid()) {
        sem_init(&wake_up, 0, 0);
        atomic_store(&was_signalled, false);
        owner = getpid();
    }
    if (!atomic_exchange(&is_awaited, true)) sem_trywait(&wake_up); /* Left over if no thread could be started. */
    sigaction(SIGTERM, &(struct sigaction){.sa_handler = on_sigterm, .sa_flags = SA_RESTART | SA_ONSTACK}, NULL);
    Py_RETURN_TRUE;
}

static PyObject *release_sigterm(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored)) {
    if (handler_is(on_sigterm)) restore_default();
    if (atomic_exchange(&is_awaited, false) && owner == getpid()) sem_post(&wake_up);
    Py_RETURN_NONE;
}

static void *end_after_limit(void *Py_UNUSED(argument)) {
    for (unsigned left_s = limit_s; left_s;) left_s = sleep(left_s);
    end_process();
}

static int stop_main_thread(void *Py_UNUSED(argument)) {
    PyEval_SaveThread();
    for (;;) pause();
    return 0;
}

static PyObject *wait_for_sigterm(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored)) {
    bool has_come;
    Py_BEGIN_ALLOW_THREADS
    while (sem_wait(&wake_up) < 0 && errno == EINTR) continue;
    has_come = atomic_load(&was_signalled);
    pthread_t timer; /* Started without the GIL, which another thread may never release. */
    if (has_come && pthread_create(&timer, NULL, end_after_limit, NULL)) end_process();
    Py_END_ALLOW_THREADS
    if (has_come) Py_AddPendingCall(stop_main_thread, NULL);
    return PyBool_FromLong(has_come);
}

static PyObject *end_by_sigterm(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored)) { end_process(); }

PyMethodDef pb_sigterm_functions[] = {
    PB_METHOD("catch_sigterm", catch_sigterm, METH_VARARGS, NULL),
    PB_METHOD("release_sigterm", release_sigterm, METH_NOARGS, NULL),
    PB_METHOD("wait_for_sigterm", wait_for_sigterm, METH_NOARGS, NULL),
    PB_METHOD("end_by_sigterm", end_by_sigterm, METH_NOARGS, NULL),
    {0},
};
