"""pbbackend, with its default settings. Code that uses `logging` has none of the switches that speed up the peers."""

import json
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pbbackend as pb
from common import BenchmarkError
from logbench.contender import TIMEOUT_S, Contender, percent_format
from logbench.messages import FILE, FUNCTION, LINE, LOGGER_NAME, Message

_REDACT = ["password", r"sk-\w+"]


def stdlib_logger(handler: logging.Handler, name: str = LOGGER_NAME) -> logging.Logger:
    log = logging.getLogger(name)
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    log.propagate = False
    return log


def with_bound_fields(log: logging.Logger, message: Message) -> Any:
    return logging.LoggerAdapter(log, message.bound) if message.bound else log


def usual_format(message: Message) -> str:
    return percent_format("%(asctime)s %(levelname)s %(processName)s", message, is_bound_as_text=False)


def _compact_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


class Text(Contender):
    key = "pb-text"
    label = "pb.get_logger"
    role = "ours"

    def __init__(self, path: Path, message: Message) -> None:
        super().__init__(path, message)
        self._hub = self._make_hub().start()

    def _make_hub(self) -> pb.LogHub:
        return pb.LogHub([pb.FileSink(self.path)])

    def wait_until_written(self, records: int) -> None:
        if not (flushed := self._hub.flush(timeout_s=TIMEOUT_S)):
            raise BenchmarkError(f"the hub could not write everything: {flushed}")

    def close(self) -> None:
        self._hub.close()

    def connect(self, worker: str) -> Any:
        return pb.get_logger(LOGGER_NAME).bind(**self.message.bound)

    @classmethod
    def expected_line(cls, worker: str, pid: int, text: str, fields: Mapping[str, Any]) -> str:
        def shown(value: object) -> str:
            return value if isinstance(value, str) and re.fullmatch(r'[^ "=\[\]]+', value) else _compact_json(value)

        return super().expected_line(worker, pid, text, {key: shown(value) for key, value in fields.items()})


class Json(Text):
    key = "pb-json"
    label = "pb.get_logger, JSON"

    def _make_hub(self) -> pb.LogHub:
        return pb.LogHub([pb.JsonSink(self.path)])

    @classmethod
    def expected_line(cls, worker: str, pid: int, text: str, fields: Mapping[str, Any]) -> str:
        record: dict[str, object] = {
            "time": cls.any_time,
            "level": "INFO",
            "logger": LOGGER_NAME,
            "file": FILE,
            "line": LINE,
            "function": FUNCTION,
            "pid": pid,
            "worker": worker,
            "message": text,
        }
        if fields:
            record["fields"] = fields
        return _compact_json(record) + "\n"


class ThroughHandler(Text):
    key = "pb-handler"
    label = "logging into pb.Handler"

    def connect(self, worker: str) -> Any:
        return with_bound_fields(stdlib_logger(pb.Handler()), self.message)


class Installed(Text):
    key = "pb-install"
    label = "logging after pb.install()"

    def __init__(self, path: Path, message: Message) -> None:
        super().__init__(path, message)
        pb.install(level="INFO")

    @classmethod
    def is_installed(cls) -> bool:
        """against.py may run an older pbbackend."""
        return hasattr(pb, "install")

    def connect(self, worker: str) -> Any:
        return with_bound_fields(logging.getLogger(LOGGER_NAME), self.message)


class Formatted(Installed):
    key = "pb-format"
    label = "pb.install(), format="
    any_time = "0000-00-00 00:00:00,000"

    def _make_hub(self) -> pb.LogHub:
        return pb.LogHub([pb.FileSink(self.path, format=usual_format(self.message))])

    @classmethod
    def expected_line(cls, worker: str, pid: int, text: str, fields: Mapping[str, Any]) -> str:
        return super(Text, cls).expected_line(worker, pid, text, fields)  # Fields are as `%s` shows them.


class BasicConfig(Formatted):
    """The program's own handler has the file, so each call writes its line. The hub has no sink."""

    key = "pb-basic"
    label = "pb.install(), basicConfig's file"

    def _make_hub(self) -> pb.LogHub:
        logging.basicConfig(filename=self.path, format=usual_format(self.message), level=logging.INFO, encoding="utf-8")
        return pb.LogHub([])


class Redacted(Installed):
    """What it costs to look for secrets in records that have none."""

    key = "pb-redact"
    label = "pb.install(), redact="

    def _make_hub(self) -> pb.LogHub:
        return pb.LogHub([pb.FileSink(self.path)], redact=_REDACT)

    @classmethod
    def why_not(cls, message: Message) -> str | None:
        found = re.search("|".join(_REDACT), str(message.content(next(message.values(0, 1)))), re.IGNORECASE)
        return f"it would replace {found[0]!r}, and the row is for records with no secret" if found else None
