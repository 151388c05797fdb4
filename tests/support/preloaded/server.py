"""Imports a library, and then forks a program for each request on standard input, until that closes."""

import contextlib
import ctypes
import fcntl
import gc
import importlib
import io
import json
import os
import resource
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import time
import types
from pathlib import Path

_THIS = sys.modules[__name__]  # Keeps these functions' globals once the program is `__main__`.


def serve():
    """Returns only in a fork, with its request and the descriptors that came with it."""
    connection = socket.socket(fileno=os.dup(0))
    while True:
        message, fds = b"", []
        with contextlib.suppress(ConnectionError):
            message, fds, _, _ = socket.recv_fds(connection, 1 << 20, 253)
        if not message:
            os._exit(0)
        pid_out, pid_in = os.pipe()
        adopted_out, adopted_in = os.pipe()
        if (middle := os.fork()) == 0:
            if pid := os.fork():
                os.write(pid_in, b"%d" % pid)
                os._exit(0)
            os.setsid()
            os.close(adopted_in)
            os.read(adopted_out, 1)
            connection.sendall(os.read(pid_out, 16))
            connection.close()
            return json.loads(message), fds
        os.waitpid(middle, 0)
        for fd in *fds, pid_out, pid_in, adopted_out, adopted_in:
            os.close(fd)


def enter(namespaces):
    """As nsenter does. Only a child is in a new namespace of processes, so this one waits and ends as it did."""
    others = {name: fd for name, fd in namespaces.items() if not os.path.samefile(fd, f"/proc/self/ns/{name}")}
    for name, fd in others.items():
        if ctypes.CDLL(None, use_errno=True).setns(fd, 0):
            raise OSError(ctypes.get_errno(), f"cannot enter the {name} namespace")
    if "pid" in others and (pid := os.fork()):
        os.closerange(0, 1 << 16)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if code < 0:
            os.kill(os.getpid(), -code)
        os._exit(code)


def keep_only(descriptors):
    """`descriptors` has, for each number, the descriptor that is to have it."""
    floor = max(*descriptors, *descriptors.values()) + 1
    moved = {number: fcntl.fcntl(fd, fcntl.F_DUPFD, floor) for number, fd in descriptors.items()}
    for number, fd in moved.items():
        os.dup2(fd, number)
    for fd in set(map(int, os.listdir("/proc/self/fd"))) - descriptors.keys():
        with contextlib.suppress(OSError):
            os.close(fd)


def show_as(words):
    """Writes over this process's arguments, so that /proc has those of the program."""
    start, end = map(int, Path("/proc/self/stat").read_text().rpartition(")")[2].split()[45:47])
    text = b"\0".join(map(os.fsencode, words))[: end - start - 1]
    ctypes.memmove(start, text.ljust(end - start, b"\0"), end - start)


def take_on(request, fds):
    count = len(request["descriptors"])
    folder, *namespaces = fds[count:]
    enter(dict(zip(request["namespaces"], namespaces, strict=True)))
    os.fchdir(folder)
    keep_only(dict(zip(request["descriptors"], fds, strict=False)))
    os.environ.clear()
    os.environ.update(request["environment"])
    time.tzset()
    tempfile.tempdir = None
    sys.orig_argv = request["python"] + request["arguments"]
    show_as(sys.orig_argv)
    sys.path[:] = request["path"]
    sys._xoptions = request["xoptions"]
    sys.modules.update(dict.fromkeys(request["hidden"]))
    for kind, limits in request["limits"]:
        resource.setrlimit(kind, limits)
    for fd, (encoding, errors, by_line, is_unbuffered) in enumerate(request["streams"]):
        name = ("stdin", "stdout", "stderr")[fd]
        file = open(fd, "wb" if fd else "rb", 0 if fd and is_unbuffered else -1, closefd=False)  # noqa: SIM115
        stream = io.TextIOWrapper(file, encoding, errors, "\n", by_line, is_unbuffered)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    # Or every program would draw the same numbers, and a run that forgot to seed them would seem to repeat.
    for name in "numpy.random", "torch":
        if name in sys.modules:
            sys.modules[name].seed()


def fork_own_server(library):
    """The program can adopt only its own descendants, so its helpers need a server below it. True in that server."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        if os.fork() == 0:
            os.setsid()
            ours.close()
            null = os.open(os.devnull, os.O_WRONLY)
            keep_only({0: theirs.detach(), 1: null, 2: null})
            return True
    preloaded.servers, preloaded.owner, preloaded.may_start_servers = {library: (ours, None)}, os.getpid(), False
    subprocess.Popen = preloaded.Popen
    return False


def run(request):
    """As the interpreter does."""
    first, *rest = request["arguments"]
    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = types.ModuleType("__main__")
    if not request["is_path_safe"]:
        sys.path.insert(0, {"-m": os.getcwd(), "-c": ""}.get(first, str(Path(first).resolve().parent)))
    sys.argv = [first, *(rest[1:] if first in ("-m", "-c") else rest)]
    if first == "-m":
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        exec(compile(rest[0], "<string>", "exec"), vars(main))
    else:
        main.__file__ = os.path.abspath(first)
        exec(compile(Path(first).read_bytes(), main.__file__, "exec"), vars(main))


preloaded = types.ModuleType("preloaded")
preloaded.__file__ = str(Path(__file__).with_name("__init__.py"))
exec(compile(Path(preloaded.__file__).read_bytes(), preloaded.__file__, "exec"), vars(preloaded))
library = sys.argv[1]
gc.disable()
for module in preloaded.LIBRARIES[library]:
    importlib.import_module(module)
if library == "mlflow":
    importlib.import_module("sqlalchemy.orm").configure_mappers()
gc.freeze()
gc.enable()
os.write(0, b"ready")
while True:
    request, fds = serve()
    take_on(request, fds)
    if not (request["may_start_helpers"] and fork_own_server(library)):
        break
run(request)
