"""What exec leaves behind for processes that outlive their command, which a pipe with no reader would kill."""

import contextlib
import os
import select
from collections.abc import Sequence

from pbbackend._util.console import write_all
from pbbackend.log.command._pipes import Pipe
from pbbackend.log.startup.link import Link


def leave_behind(pipes: Sequence[Pipe], link: Link) -> None:
    """Forks a process that copies the open pipes to this one's streams, until they have no writer or no reader."""
    by_fd = {pipe.fd: pipe for pipe in pipes if pipe.is_open}
    if not by_fd or os.fork():
        return
    try:
        os.chdir("/")
        kept = {*by_fd, *(pipe.target for pipe in by_fd.values())}
        for fd in {*map(int, os.listdir("/proc/self/fd"))} - kept:  # Someone may be waiting for its end.
            with contextlib.suppress(OSError):
                os.close(fd)
        poll = select.poll()
        for fd in by_fd:
            poll.register(fd, select.POLLIN)
        while by_fd:
            for fd, _ in poll.poll():
                if not _copy(by_fd[fd], link):
                    poll.unregister(fd)
                    by_fd[fd].close()
                    os.close(by_fd.pop(fd).target)
    finally:
        os._exit(0)


def _copy(pipe: Pipe, link: Link) -> bool:
    if not pipe.read(link):
        return False
    data = b"".join(part.data for part in pipe.waiting)
    pipe.waiting.clear()
    try:
        write_all(pipe.target, data)
    except OSError as error:
        return not isinstance(error, ConnectionError)
    return True
