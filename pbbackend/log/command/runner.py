"""Runs a command under a hub, as if it had been started in this process's place."""

import contextlib
import errno
import logging
import math
import os
import resource
import signal
import subprocess
import threading
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from pbbackend._util import kernel
from pbbackend._util.console import identity, warn
from pbbackend._util.deadline import POLL_S, Deadline
from pbbackend.log import _children, _control
from pbbackend.log._forward import Forward
from pbbackend.log._hub import LogHub
from pbbackend.log._record import Record
from pbbackend.log._sinks import ConsoleSink, FileSink
from pbbackend.log.command import _deaths, _relay, _signals
from pbbackend.log.command._follower import Follower
from pbbackend.log.command._pipes import Pipe
from pbbackend.log.startup.link import VARIABLE, Link, file_identity

_HURRIED_S = 5.0  # What an unread stream gets once a signal has asked for the end.
_CLOSE_S = 2.0


def run(command: Sequence[str], sinks: Sequence[FileSink | ConsoleSink], **hub_options: Any) -> NoReturn:
    """Takes over this process's signals, and ends it as the command ended. Call it on the only thread.

    The command's own output is passed on, except with a ConsoleSink or to a stream that a FileSink writes.
    """
    _open_missing_streams()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it were ignored, the command's status would be lost.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _signals.WAITED_FOR)
    # A reader that pauses, such as a pager, holds the command up as it would without exec, and misses nothing.
    hub = LogHub(sinks, sink_timeout_s=math.inf, export=False, **hub_options).start(attach=False)
    try:
        has_console = any(isinstance(sink, ConsoleSink) for sink in sinks)
        files = {identity(sink.path) for sink in sinks if isinstance(sink, FileSink)}
        log_fds = (
            {2} if has_console else {fd for fd in (1, 2) if identity(Path(f"/proc/self/fd/{fd}")) in files - {None}}
        )
        pipes = [Pipe(fd, has_log=fd in log_fds, is_shown=not has_console and fd not in log_fds) for fd in (1, 2)]
        link = Link(
            hub=hub.name,
            pid=os.getpid(),
            mark=Link.new_mark(),
            is_console=bool(log_fds),
            pipes={file_identity(pipe.fd) for pipe in pipes},
        )
        code, is_followed = _run(command, hub, link, pipes, mask)
    finally:
        flushed = hub.close(timeout_s=_CLOSE_S)
    if is_followed:
        code = code or int(bool(flushed.unwritten))
        _relay.leave_behind(pipes, link)
    _signals.end_as(code)


def _open_missing_streams() -> None:
    """Otherwise a file of the log could get the number of standard output."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


def _run(
    command: Sequence[str], hub: LogHub, link: Link, pipes: Sequence[Pipe], mask: Iterable[int]
) -> tuple[int, bool]:
    """The exit code, and whether all that the command wrote has been read."""
    sink, name = Forward(hub.route), os.path.basename(command[0])
    follower = Follower(link, pipes, sink, name)
    variables = {_control.ENVIRONMENT_VARIABLE: hub.name, VARIABLE: str(link)}
    try:
        process = _start(command, os.environ | _children.install_variables("hub", os.environ) | variables, pipes, mask)
    except OSError as error:
        is_missing = error.errno == errno.ENOENT or not command[0]
        text = f"cannot run {command[0]!r}: {'no such command' if is_missing else error.strerror}"
        sink.emit([Record("<exec>", 0, logging.ERROR, text, worker="exec", logger=_deaths.LOGGER)])
        if pipes[-1].is_shown:
            warn(text)
        return 127 if is_missing else 126, False
    finally:
        for pipe in pipes:
            os.close(pipe.child_fd)
    forwarder = _signals.Forwarder(process.pid)
    with contextlib.suppress(OSError, ValueError):  # Each Python of the command takes two descriptors here.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    def follow() -> None:
        try:
            follower.run(process.pid)
        except BaseException:
            for pipe in pipes:  # Or the command would wait for a reader forever.
                pipe.close()
            raise
        hub.flush(timeout_s=None)

    thread = threading.Thread(target=follow, name="pbbackend-exec", daemon=True)
    thread.start()
    process.returncode = forwarder.wait()
    follower.tell_end(process.returncode)
    is_followed = _join(thread, is_hurried=forwarder.was_asked_to_end)
    return process.returncode or int(follower.has_lost_output), is_followed


def _start(
    command: Sequence[str], environment: Mapping[str, str], pipes: Sequence[Pipe], mask: Iterable[int]
) -> "subprocess.Popen[bytes]":
    pid = os.getpid()

    def prepare() -> None:
        kernel.signal_on_death_of(pid, signal.SIGKILL)  # The one signal that cannot be passed on.
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def start(*words: str) -> "subprocess.Popen[bytes]":
        stdout, stderr = (pipe.child_fd for pipe in pipes)
        return subprocess.Popen(
            words, stdout=stdout, stderr=stderr, env=environment, close_fds=False, preexec_fn=prepare
        )

    try:
        return start(*command)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    return start("/bin/sh", "-c", 'exec "$0" "$@"', *command)  # A shell runs a script that has no #! line.


def _join(thread: threading.Thread, *, is_hurried: bool) -> bool:
    """Waits for as long as the streams' readers take, unless a signal asks for the end."""
    while not is_hurried and thread.is_alive():
        thread.join(POLL_S)
        is_hurried = signal.sigtimedwait(_signals.ENDING, 0) is not None
    return Deadline(_HURRIED_S).join(thread)
