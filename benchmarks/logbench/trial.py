"""One trial: a host process, its writers, and the check of what they wrote."""

import contextlib
import gc
import importlib
import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Generic, TypeVar

from common import BenchmarkError, in_child, show_progress
from logbench import messages
from logbench.check import Output
from logbench.contender import TIMEOUT_S, Contender
from logbench.messages import Message

T = TypeVar("T")

_MAX_BURST_BYTES = 1 << 30
_WARM_UP_RECORDS = 10


@dataclass(frozen=True)
class Writer:
    """What a job is given: the logger, and the values of the records that it must log."""

    contender: Contender
    log: Any
    done: int
    count: int

    @property
    def values(self) -> messages.Values:
        return self.contender.message.values(self.done, self.count)


Job = Callable[[Writer], Callable[[], Any]]  # Prepares, untimed. The call that it returns is timed.


def log_without_pause(writer: Writer) -> Callable[[], None]:
    return writer.contender.prepare(writer.log, writer.values)


@dataclass(frozen=True)
class Burst:
    seconds: float  # From the barrier until the last line was in the file.
    results: list[Any]  # Of the job, for each writer.


@dataclass(frozen=True)
class Outcome(Generic[T]):
    result: T
    records: int
    damaged: int  # Records with no whole line. Only a peer may have any.


def _size(files: list[Path]) -> int:
    return sum(file.stat().st_size for file in files)


class WriterGroup:
    """Forks the writer processes, and gives them jobs from the host."""

    def __init__(self, contender: Contender, writers: int) -> None:
        self.records = 0  # Of each writer, so far.
        self.written_bytes = 0
        self.processes: list[BaseProcess] = []
        self._contender = contender
        self._connections: list[Connection] = []
        self._barrier, self._release = os.pipe()
        context = multiprocessing.get_context("fork")
        gc.freeze()  # Or each writer's first collection would copy the pages of every imported module.
        for number in range(writers):
            ours, theirs = context.Pipe()
            self._connections.append(ours)
            self.processes.append(
                context.Process(target=self._serve, args=(theirs,), name=messages.worker_name(number))
            )
            self.processes[-1].start()
            theirs.close()
        contender.start()

    def _serve(self, host: Connection) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.close(self._release)
        for inherited in self._connections:
            inherited.close()
        log = self._contender.connect(multiprocessing.current_process().name)
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                job, done, count = host.recv()
                run = job(Writer(self._contender, log, done, count))
                host.send(None)
                os.read(self._barrier, 1)
                result = run()
                self._contender.flush()
                host.send(result)

    def _gather(self) -> list[Any]:
        answers = []
        for connection in self._connections:
            if not connection.poll(TIMEOUT_S):
                raise BenchmarkError(f"a writer did not answer for {TIMEOUT_S:.0f} s")
            answers.append(connection.recv())
        return answers

    def burst(self, count: int, job: Job = log_without_pause) -> Burst:
        """Has each writer log `count` records, all starting together."""
        try:
            for connection in self._connections:
                connection.send((job, self.records, count))
            self._gather()
            self.records += count
            started = time.perf_counter()
            os.write(self._release, bytes(len(self.processes)))
            results = self._gather()
        except (EOFError, ConnectionError):
            raise BenchmarkError("a writer died") from None
        self._contender.wait_until_written(self.records * len(self.processes))
        seconds = time.perf_counter() - started
        self.written_bytes = _size(self._contender.files())
        return Burst(seconds, results)

    def calibrate(self, seconds: float) -> int:
        """How many records of each writer take about that long."""
        count = _WARM_UP_RECORDS
        while (took := self.burst(count).seconds) < seconds / 6:
            count = int(count * min(max(seconds / 5 / took, 1.5), 30))
        most = min(_MAX_BURST_BYTES * self.records // max(self.written_bytes, 1), messages.MAX_RECORDS - self.records)
        return max(min(int(count * seconds / took), most), _WARM_UP_RECORDS)

    def stop(self) -> None:
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()


def _count_damaged(output: Output, kind: type[Contender]) -> int:
    """A peer that tears or loses lines keeps its figure, which then says so. Any other fault fails the trial."""
    try:
        output.check()
    except BenchmarkError:
        if kind.role == "peer" and (damaged := output.count_damaged()):
            return damaged
        raise
    return 0


def trial(
    folder: Path, kind: type[Contender], message: Message, writers: int, measure: Callable[[WriterGroup], T]
) -> Outcome[T]:
    """Calls `measure` in a fresh host whose writers are warm. Its result is returned once the output is checked."""
    title = f"{kind.label}; {message.label}; {writers} writing"
    show_progress(title)
    if kind.is_safe_to_import:
        importlib.import_module(kind.module)  # Once, and not in every host or writer.

    def host(path: Path) -> tuple[T, list[int], int, int]:
        with contextlib.closing(kind(path, message)) as contender:
            group = WriterGroup(contender, writers)
            try:
                group.burst(_WARM_UP_RECORDS)
                return measure(group), [each.pid or 0 for each in group.processes], group.records, group.written_bytes
            finally:
                group.stop()

    try:
        with tempfile.TemporaryDirectory(dir=folder) as own_folder:
            result, pids, records, written_bytes = in_child(lambda: host(Path(own_folder, "trial.log")))
            files = sorted(Path(own_folder).iterdir())
            if _size(files) != written_bytes:
                raise BenchmarkError("the file grew after the clock had stopped")
            return Outcome(result, records * writers, _count_damaged(Output(files, kind, message, pids, records), kind))
    except BenchmarkError as error:
        raise BenchmarkError(f"{title}: {error}") from None
    finally:
        show_progress()
