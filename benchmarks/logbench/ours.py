"""pbbackend, with its default settings."""

import json
import logging
from pathlib import Path
from typing import Any, ClassVar

import pbbackend as pb
from common import BenchmarkError
from logbench import messages
from logbench.contender import ANY_TIME, TIMEOUT_S, Contender
from logbench.messages import LOGGER_NAME, Message


class Text(Contender):
    key = "pb-text"
    label = "pbbackend, text"
    role = "ours"
    sink: ClassVar[type[pb.FileSink]] = pb.FileSink

    def __init__(self, path: Path, message: Message) -> None:
        super().__init__(path, message)
        self._hub = pb.LogHub([self.sink(path)]).start()

    def wait_until_written(self, records: int) -> None:
        if not (flushed := self._hub.flush(timeout_s=TIMEOUT_S)):
            raise BenchmarkError(f"the hub could not write everything: {flushed}")

    def close(self) -> None:
        self._hub.close()

    def connect(self, worker: str) -> Any:
        return pb.get_logger(LOGGER_NAME).bind(**self.message.fields)


class Json(Text):
    key = "pb-json"
    label = "pbbackend, JSON"
    sink = pb.JsonSink

    @classmethod
    def expected_line(cls, message: Message, worker: str, pid: int, text: str) -> str:
        record: dict[str, object] = {
            "time": ANY_TIME,
            "level": "INFO",
            "logger": LOGGER_NAME,
            "file": messages.__file__,
            "line": message.line,
            "function": message.loop.__name__,
            "pid": pid,
            "worker": worker,
            "message": text,
        }
        if message.fields:
            record["fields"] = message.fields
        return json.dumps(record, separators=(",", ":"), ensure_ascii=False) + "\n"


class ThroughHandler(Text):
    """Stands for unchanged `logging` code, so it has none of the switches that speed up the peers."""

    key = "pb-handler"
    label = "logging into pb.Handler"

    def connect(self, worker: str) -> Any:
        log = stdlib_logger(pb.Handler())
        return logging.LoggerAdapter(log, self.message.fields) if self.message.fields else log


def stdlib_logger(handler: logging.Handler, name: str = LOGGER_NAME) -> logging.Logger:
    log = logging.getLogger(name)
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    log.propagate = False
    return log
