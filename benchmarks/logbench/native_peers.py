"""Loggers with a compiled core and a buffer in each process, which is flushed on a timer and at the end of a burst."""

import re
import threading
import time
from pathlib import Path
from typing import Any

from logbench.contender import Contender, pairs_text, percent_format
from logbench.messages import LOGGER_NAME, PLACE, Message

FLUSH_INTERVAL_MS = 10


class Buffered(Contender):
    """A lone record waits for the timer."""


class Logxide(Buffered):
    """Its Rust handler and format, used directly: through its `logging` classes, `asctime` takes a path in Python."""

    key = module = "logxide"
    label = "logxide, appending"
    is_safe_to_import = False  # The import replaces `logging`.
    any_time = "0000-00-00 00:00:00.000"  # Quicker than with a `datefmt`.

    def __init__(self, path: Path, message: Message) -> None:
        import logxide

        super().__init__(path, message)
        self._logxide = logxide

    def connect(self, worker: str) -> Any:
        self._handler = self._logxide.RustFileHandler(str(self.path))
        line_format = percent_format(f"%(asctime)s.%(msecs)03d %(levelname)s {worker}", self.message)
        self._handler.setFormatterSpec(line_format, None)
        log = self._logxide.getLogger(LOGGER_NAME)
        log.setLevel(self._logxide.INFO)
        log.addHandler(self._handler)
        log.propagate = False
        threading.Thread(target=self._flush_regularly, daemon=True).start()  # It has no timer of its own.
        return log

    def _flush_regularly(self) -> None:
        while True:
            time.sleep(FLUSH_INTERVAL_MS / 1000)
            self.flush()

    def flush(self) -> None:
        self._handler.flush()


class Spdlog(Buffered):
    """The bindings take finished text and do not look up the caller, so file and line are constants in its pattern."""

    key = "spdlog"
    module = "spydlog"
    label = "spdlog (spydlog), appending"
    style = "text"
    takes_extra = False

    def connect(self, worker: str) -> Any:
        import spydlog

        self._log = spydlog.basic_logger_mt(LOGGER_NAME, str(self.path))
        pattern = f"%Y-%m-%dT%H:%M:%S.%fZ INFO {worker} {PLACE} {pairs_text(self.message.bound)}%v"
        self._log.set_pattern(pattern, spydlog.pattern_time_type.utc)
        spydlog.flush_every(FLUSH_INTERVAL_MS)
        return self._log

    def flush(self) -> None:
        self._log.flush()


class Bqlog(Buffered):
    """Its thread does the formatting. Its line is fixed, with no file, line or worker."""

    key = "bqlog"
    module = "bq"
    label = "bqlog, a file for each process"
    is_safe_to_import = False  # Its thread would not survive a fork.
    style = "braces"
    takes_extra = False

    @classmethod
    def why_not(cls, message: Message) -> str | None:
        return "it has no bound fields" if message.bound else super().why_not(message)

    def connect(self, worker: str) -> Any:
        from bq.log import log

        settings = {
            "appenders_config.file.type": "text_file",
            "appenders_config.file.levels": "[info,warning,error,fatal]",
            "appenders_config.file.time_zone": "gmt",
            "appenders_config.file.file_name": self.path.absolute().with_name(worker),
            "appenders_config.file.enable_rolling_log_file": "false",
            "log.buffer_size": 1 << 19,
            "log.worker_interval_ms": FLUSH_INTERVAL_MS,
        }
        self._log = log.create_log(LOGGER_NAME, "".join(f"{key}={value}\n" for key, value in settings.items()))
        return self._log

    def flush(self) -> None:
        self._log.force_flush()

    @classmethod
    def normalise(cls, lines: bytes, file: Path) -> bytes:
        head = re.compile(rb"^UTC0 [-\d]{10} [:.\d]{12}\[tid-\d+ [^\t]*\]\t\[I\]\t", re.MULTILINE)
        return head.sub(f"{cls.any_time} INFO {file.name.partition('_')[0]} {PLACE} ".encode(), lines)
