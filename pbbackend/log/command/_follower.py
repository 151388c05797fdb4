"""exec's thread: it logs and passes on what a command writes, and logs how each of its processes ends."""

import contextlib
import logging
import math
import os
import select
import time
from collections.abc import Sequence
from itertools import groupby

from pbbackend._util.console import warn, write_all
from pbbackend._util.deadline import running_time
from pbbackend.log._record import Record, Sink
from pbbackend.log.command import _deaths
from pbbackend.log.command._pipes import Pipe, take_in_order
from pbbackend.log.output_lines import OutputLines
from pbbackend.log.startup.link import Link

_LINGER_S = 1.0  # For processes that end because the command has, as multiprocessing's helpers do.
_FLOOD_STEPS, _GATHER_S = 32, 0.0005
_PROMPT_S = 0.25  # On a console, a line that stays unfinished for this long may be waiting for an answer.


class Follower:
    """Make it before the command starts. Only `tell_end` may be called while `run` is running."""

    def __init__(self, link: Link, pipes: Sequence[Pipe], sink: Sink, name: str) -> None:
        self.has_lost_output = False
        self._link, self._sink, self._name = link, sink, name
        self._outputs = {pipe: OutputLines("stdout" if pipe.target == 1 else "stderr", name, sink) for pipe in pipes}
        self._errors = self._outputs[pipes[-1]]
        self._pythons: dict[int, _deaths.Python] = {}
        self._pid = 0
        self._code: int | None = None
        self._prompt_due_at = math.inf
        self._steps, self._counted_at, self._is_flooded = 0, 0.0, False
        self._listener = _deaths.listen(link)
        self._ended_fd = os.eventfd(0)
        self._poll = select.epoll()
        for fd in self._listener.fileno(), self._ended_fd, *(pipe.fd for pipe in pipes):
            self._poll.register(fd, select.EPOLLIN)
        for fd in (pipe.target for pipe in pipes if pipe.has_log):
            with contextlib.suppress(PermissionError):  # A file.
                self._poll.register(fd, select.EPOLLET)  # Only for the error of a pipe that has lost its reader.

    def tell_end(self, code: int) -> None:
        self._code = code
        os.eventfd_write(self._ended_fd, 1)

    def run(self, pid: int) -> None:
        """Returns once the command has ended and its descendants have had a moment to. Leaves their pipes open."""
        self._pid = pid
        for output in self._outputs.values():
            output.pid = pid
        while not self._step(math.inf):
            self._let_a_flood_gather()
        self._poll.unregister(self._ended_fd)
        self._log_commands_end()
        ends_at = running_time() + _LINGER_S
        while self._has_survivors() and running_time() < ends_at:
            self._step(ends_at)
        self._listener.close()
        self._pass_on(list(self._outputs), read_at_ns=time.monotonic_ns())
        self._log_the_rest()

    def _let_a_flood_gather(self) -> None:
        """Waking for each line of a Python that prints in a loop would cost more than the line does."""
        self._steps += 1
        if self._steps % _FLOOD_STEPS == 0:
            now = time.monotonic()
            self._is_flooded, self._counted_at = now - self._counted_at < _FLOOD_STEPS * 3 * _GATHER_S, now
        if self._is_flooded:
            time.sleep(_GATHER_S)

    def _has_survivors(self) -> bool:
        return any(pipe.is_open for pipe in self._outputs) or any(each.pidfd for each in self._pythons.values())

    def _step(self, until: float) -> bool:
        """Waits for something to do, and does it. Returns whether the command has ended."""
        wait_s = min(until, self._prompt_due_at, self._errors.stack_due_at) - running_time()
        wait_s = 0 if any(pipe.waiting for pipe in self._outputs) else max(wait_s, 0)
        events = dict(self._poll.poll(None if wait_s == math.inf else wait_s))
        ended = [each for each in self._pythons.values() if each.pidfd in events]
        # epoll lists descriptors in the order in which they became ready.
        places = {fd: place for place, fd in enumerate(events)}
        pipes = sorted(self._outputs, key=lambda pipe: places.get(pipe.fd, len(places)))
        news = list(_deaths.announced(self._listener, self._link)) if self._listener.fileno() in events else []
        read_at_ns = time.monotonic_ns()  # What a process wrote before it ended or sent its news is older.
        for pipe in pipes:
            if pipe.is_open and not pipe.read(self._link):
                self._close(pipe)
        self._pass_on(pipes, read_at_ns=read_at_ns)
        for python in ended:
            self._log_end(python)
        for each in news:
            if isinstance(each, int):
                os.close(each)
            else:
                self._accept(each)
        if (events.get(1, 0) | events.get(2, 0)) & select.EPOLLERR:  # Under `2>&1 | head`, a command gets SIGPIPE.
            for pipe in pipes:
                self._close(pipe)
        self._log_what_is_due()
        return self._ended_fd in events

    def _close(self, pipe: Pipe) -> None:
        if pipe.is_open:
            self._poll.unregister(pipe.fd)
            pipe.close()

    def _pass_on(self, pipes: Sequence[Pipe], *, read_at_ns: int) -> None:
        for pipe, run in groupby(take_in_order(pipes, read_at_ns=read_at_ns), key=lambda each: each[0]):
            parts = [part for _, part in run]
            for part in parts:
                if part.record is not None:
                    self._sink.emit([_deaths.record_of(part.record)])
                elif not part.time_ns:
                    self._outputs[pipe].add(part.data)
                    if self._link.is_console:
                        self._prompt_due_at = running_time() + _PROMPT_S
            if pipe.is_shown:
                self._show(pipe, b"".join(part.data for part in parts))

    def _show(self, pipe: Pipe, data: bytes) -> None:
        try:
            write_all(pipe.target, data)
        except ConnectionError:
            pipe.is_shown = False
            if pipe.is_open:
                pipe.read(self._link)
            self._close(pipe)
        except OSError as error:
            pipe.is_shown, self.has_lost_output = False, True
            text = f"cannot pass on the command's {self._outputs[pipe].file[1:-1]}: {error.strerror}"
            self._notice(logging.ERROR, text)
            warn(text)

    def _log_what_is_due(self) -> None:
        if self._errors.stack_due_at <= running_time():
            self._errors.log_stack()
        if self._prompt_due_at <= running_time():
            self._prompt_due_at = math.inf
            for output in self._outputs.values():
                output.end_prompt()

    def _accept(self, python: _deaths.Python) -> None:
        if (earlier := self._pythons.get(python.pid)) is not None:  # It has called `os.execv`.
            self._forget(earlier)
        self._pythons[python.pid] = python
        if python.pidfd is not None and python.pid != self._pid:
            self._poll.register(python.pidfd, select.EPOLLIN)

    def _forget(self, python: _deaths.Python) -> None:
        self._sink.emit(list(python.unfinished_lines()))
        if python.pidfd is not None and python.pid != self._pid:
            self._poll.unregister(python.pidfd)
        del self._pythons[python.pid]
        python.close()

    def _log_end(self, python: _deaths.Python) -> None:
        name, code, stack = python.name(), python.exit_code(), python.stack()
        self._forget(python)
        self._log_death(name, python.pid, code, stack)

    def _log_commands_end(self) -> None:
        self._step(0)  # For descendants that announced themselves in the last step, and have died already.
        name, stack = self._name, []
        if (python := self._pythons.get(self._pid)) is not None:
            name, stack = python.name(), python.stack()
            self._forget(python)
        for output in self._outputs.values():
            output.finish()
        self._log_death(name, self._pid, self._code, stack)

    def _log_death(self, name: str, pid: int, code: int | None, stack: list[str]) -> None:
        if not stack and _deaths.is_a_crash(code):  # The program has turned faulthandler to its standard error.
            stack = self._errors.take_stack()
        if (record := _deaths.death_record(name, pid, code, stack, is_command=pid == self._pid)) is not None:
            self._sink.emit([record])

    def _log_the_rest(self) -> None:
        has_survivors = self._has_survivors()
        for python in list(self._pythons.values()):
            self._forget(python)
        for output in self._outputs.values():
            output.finish()
        self._errors.log_stack()
        if has_survivors:
            self._notice(
                logging.WARNING, f"processes outlive {self._name}, and what they write from now on is not logged"
            )
        self._poll.close()

    def _notice(self, level: int, text: str) -> None:
        self._sink.emit([Record("<exec>", 0, level, text, pid=os.getpid(), worker="exec", logger=_deaths.LOGGER)])
