"""A JSON line read back, as an object."""

import json
import logging
from dataclasses import dataclass
from typing import Any, Self

from pbbackend._util.text import to_utf8

_LEVELS = logging.getLevelNamesMapping()


def level_named(name: str) -> int | None:
    """None for a name that only the writing program knows."""
    number = name.removeprefix("Level ")
    return int(number) if number.isdecimal() and len(number) <= 10 else _LEVELS.get(name.upper())


@dataclass(frozen=True, slots=True)
class Line:
    time: str
    level_name: str
    logger: str
    worker: str
    path: str
    line: int
    function: str
    fields: dict[str, Any]
    body: str  # The message, then any exception.

    @classmethod
    def parse(cls, raw: bytes) -> Self | None:
        """None for a line that is not a record."""
        try:
            match record := json.loads(raw.decode()):
                case {"time": str(), "level": str(), "worker": str(), "file": str(), "line": int(), "message": str()}:
                    fields, exception = record.get("fields") or {}, record.get("exception") or ""
                case _:
                    return None
            logger, function = (str(record.get(key, "")) for key in ("logger", "function"))
        except (ValueError, RecursionError):
            return None
        if not isinstance(fields, dict) or not isinstance(exception, str):
            return None
        body = f"{record['message']}\n{exception}" if exception else record["message"]
        place = record["file"], record["line"], function
        return cls(record["time"], record["level"], logger, record["worker"], *place, fields, body)

    @property
    def level(self) -> int | None:
        return level_named(self.level_name)

    @property
    def place(self) -> str:
        return f"{self.path.rpartition('/')[2]}:{self.line}"

    def normal_json(self) -> bytes:
        """The one spelling that the C core reads whatever the record holds (_core/log/json_line.h)."""
        origin = {"logger": self.logger, "worker": self.worker, "file": self.path, "function": self.function}
        texts = {"time": self.time, "level": self.level_name, "line": self.line, "message": self.body, **origin}
        members = {key: str(text) for key, text in texts.items()}
        return to_utf8(json.dumps(members | {"fields": self.fields}, ensure_ascii=False))
