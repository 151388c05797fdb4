"""The other ways to log from several processes into one file, and the baseline.

Each is as quick as we could set it, provided that a single record reaches the file with no further call.
"""

import logging
import logging.handlers
import math
import multiprocessing
import os
import re
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgpack

from common import BenchmarkError
from logbench.contender import TIMEOUT_S, Contender, Wrap, pairs_text, percent_format, time_text
from logbench.messages import LOGGER_NAME, PLACE, Message, Values
from logbench.ours import Formatted, stdlib_logger, usual_format, with_bound_fields


class _WrittenCount:
    """How many records a collecting thread has written."""

    def __init__(self) -> None:
        self._written = 0
        self._awaited = math.inf
        self._reached = threading.Event()

    def add(self, records: int) -> None:
        self._written += records
        if self._written >= self._awaited:
            self._reached.set()

    def wait_for(self, records: int) -> None:
        self._awaited = records
        while self._written < records:
            if not self._reached.wait(TIMEOUT_S):
                raise BenchmarkError(f"only {self._written:,} of {records:,} records arrived")
            self._reached.clear()


class _Formatter(logging.Formatter):
    def formatTime(self, record: logging.LogRecord, datefmt: str | None = None) -> str:
        return time_text(record.created)


def _lean_stdlib_logger(handler: logging.Handler, worker: str, message: Message) -> logging.Logger:
    for switch in ("logThreads", "logProcesses", "logMultiprocessing", "logAsyncioTasks"):
        setattr(logging, switch, False)
    handler.setFormatter(_Formatter(percent_format(f"%(asctime)s %(levelname)s {worker}", message)))
    return stdlib_logger(handler)


class _CountingFileHandler(logging.FileHandler):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.written = _WrittenCount()

    def emit(self, record: logging.LogRecord) -> None:
        super().emit(record)
        self.written.add(1)


class Queue(Contender):
    """The writers format, which leaves the one listener the least to do."""

    key = "queue"
    label = "stdlib QueueHandler"

    def __init__(self, path: Path, message: Message) -> None:
        super().__init__(path, message)
        self._queue: multiprocessing.Queue[logging.LogRecord] = multiprocessing.get_context("fork").Queue()
        self._file = _CountingFileHandler(path)

    def start(self) -> None:
        logging.handlers.QueueListener(self._queue, self._file).start()  # Its thread ends with the host.

    def wait_until_written(self, records: int) -> None:
        self._file.written.wait_for(records)

    def connect(self, worker: str) -> Any:
        return _lean_stdlib_logger(logging.handlers.QueueHandler(self._queue), worker, self.message)


class Append(Contender):
    key = "append"
    label = "stdlib, appending"

    def connect(self, worker: str) -> Any:
        return _lean_stdlib_logger(logging.FileHandler(self.path), worker, self.message)


class BasicConfig(Contender):
    """The program of `ours.BasicConfig`, without pbbackend. It is not tuned."""

    key = "basic"
    label = "stdlib, basicConfig's file"
    any_time = Formatted.any_time

    def __init__(self, path: Path, message: Message) -> None:
        super().__init__(path, message)
        logging.basicConfig(filename=path, format=usual_format(message), level=logging.INFO, encoding="utf-8")

    def connect(self, worker: str) -> Any:
        return with_bound_fields(logging.getLogger(LOGGER_NAME), self.message)


class Picologging(Contender):
    key = module = "picologging"
    label = "picologging, appending"
    takes_extra = False  # It accepts the keyword, and drops the fields.

    def connect(self, worker: str) -> Any:
        import picologging

        handler = picologging.FileHandler(str(self.path))
        handler.setFormatter(picologging.Formatter(percent_format(f"%(created)s %(levelname)s {worker}", self.message)))
        log = picologging.getLogger(LOGGER_NAME)
        log.setLevel(picologging.INFO)
        log.addHandler(handler)
        log.propagate = False
        return log

    @classmethod
    def normalise(cls, lines: bytes, file: Path) -> bytes:
        """Its `asctime` has no working fraction of a second, and it names the frame above the log call."""
        head = re.compile(rb"^\d{10}\.\d+ (INFO \w+) \w+\.py:\d+ ", re.MULTILINE)
        time_part, place_part = f"{cls.any_time} ".encode(), f" {PLACE} ".encode()
        return head.sub(lambda found: time_part + found[1] + place_part, lines)


class Loguru(Contender):
    key = module = "loguru"
    label = "loguru, enqueue=True"
    style = "braces"

    def __init__(self, path: Path, message: Message) -> None:
        from loguru import logger

        super().__init__(path, message)
        head = "{time:%Y-%m-%dT%H:%M:%S.%fZ!UTC} {level.name} {process.name} {file.name}:{line}"
        fields = pairs_text(message.bound | {key: f"{{extra[{key}]}}" for key in message.extra})
        logger.remove()
        logger.add(
            path,
            format=f"{head} {fields}{{message}}",
            level="INFO",
            enqueue=True,
            context="fork",
            colorize=False,
            backtrace=False,
            diagnose=False,
        )
        self._log = logger

    def wait_until_written(self, records: int) -> None:
        self._log.complete()

    def connect(self, worker: str) -> Any:
        return self._log


class _Pusher:
    """The least that a logger over a socket has to do: no levels, handlers or record objects."""

    def __init__(self, send: Callable[[bytes], object], worker: str, fields_text: str) -> None:
        self._send = send
        self._pack = msgpack.Packer().pack
        self._worker = worker
        self._fields_text = fields_text

    def info(self, template: str, *args: object) -> None:
        frame = sys._getframe(1)
        file, text = frame.f_code.co_filename.rpartition("/")[2], template % args if args else template
        self._send(self._pack((time.time(), "INFO", self._worker, file, frame.f_lineno, self._fields_text, text)))


class Zmq(Contender):
    """PUSH and PULL over ipc://. The collector flushes its buffer only when no record is waiting."""

    key = module = "zmq"
    label = "pyzmq with msgpack"
    takes_extra = False

    def __init__(self, path: Path, message: Message) -> None:
        super().__init__(path, message)
        self._folder = tempfile.TemporaryDirectory()  # Not beside the log: a socket's path must be short.
        self._address = f"ipc://{self._folder.name}/socket"
        self._written = _WrittenCount()

    @classmethod
    def why_not(cls, message: Message) -> str | None:
        return "it takes no named arguments" if message.has_named_arguments else super().why_not(message)

    def start(self) -> None:
        import zmq

        socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PULL)
        socket.bind(self._address)
        threading.Thread(target=self._collect, args=(socket.recv, int(zmq.NOBLOCK), zmq.Again), daemon=True).start()

    def _collect(self, receive: Callable[[int], bytes], no_wait: int, none_waiting: type[Exception]) -> None:
        with self.path.open("a", buffering=1 << 16) as out:
            while True:
                records = 0
                try:
                    while True:
                        packed = receive(no_wait if records else 0)
                        seconds, level, worker, file, line, fields, text = msgpack.unpackb(packed)
                        out.write(f"{time_text(seconds)} {level} {worker} {file}:{line} {fields}{text}\n")
                        records += 1
                except none_waiting:
                    out.flush()
                    self._written.add(records)

    def wait_until_written(self, records: int) -> None:
        self._written.wait_for(records)

    def close(self) -> None:
        self._folder.cleanup()

    def connect(self, worker: str) -> Any:
        import zmq
        from zmq.backend import Socket

        socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PUSH)
        socket.setsockopt(zmq.RECONNECT_IVL, 5)
        socket.connect(self._address)
        # The compiled method, without the Python wrapper that zmq.Socket puts around it.
        return _Pusher(Socket.send.__get__(socket), worker, pairs_text(self.message.bound))


class BareWrite(Contender):
    """The lines are rendered before the clock starts, so this is the system call alone."""

    key = "write"
    label = "bare os.write (baseline)"
    role = "baseline"

    def connect(self, worker: str) -> Any:
        head = f"{time_text(time.time())} INFO {worker} {PLACE} "
        return os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666), head

    def prepare(self, log: Any, values: Values, wrap: Wrap = iter) -> Callable[[], None]:
        fd, head = log
        lines = [f"{head}{pairs_text(fields)}{text}\n".encode() for text, fields in map(self.message.content, values)]

        def write_all() -> None:
            for line in wrap(lines):
                os.write(fd, line)

        return write_all
