"""A JSON line read back, and shown as the text line that a hub writes for the same record."""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from pbbackend._util.text import indented
from pbbackend.log._line_text import column, pairs
from pbbackend.log._styles import LEVEL_COLORS

_LEVELS = logging.getLevelNamesMapping()


@dataclass(frozen=True, slots=True)
class Line:
    time: str
    level_name: str
    logger: str
    worker: str
    place: str
    fields: dict[str, Any]
    fields_text: str
    body: str  # The message, then any exception.
    path: str = ""
    function: str = ""

    @classmethod
    def parse(cls, raw: bytes) -> Self | None:
        """None for a line that is not a record."""
        try:
            match record := json.loads(raw.decode()):
                case {"time": str(), "level": str(), "worker": str(), "file": str(), "line": int(), "message": str()}:
                    fields, exception = record.get("fields") or {}, record.get("exception") or ""
                case _:
                    return None
            if not isinstance(fields, dict) or not isinstance(exception, str):
                return None
            fields_text = pairs(fields)
        except (ValueError, RecursionError):
            return None
        place = f"{record['file'].rpartition('/')[2]}:{record['line']}"
        body = f"{record['message']}\n{exception}" if exception else record["message"]
        logger, path, function = (str(record.get(key, "")) for key in ("logger", "file", "function"))
        return cls(
            record["time"], record["level"], logger, record["worker"], place, fields, fields_text, body, path, function
        )

    def holds(self, text: str) -> bool:
        """Whether the text is in any part of the record but its time. Fields count as logged and as shown."""
        origin = self.level_name, self.logger, self.worker, self.path, self.place, self.function
        return any(text in part for part in (self.body, self.fields_text, *origin, *_texts_in(self.fields)))

    @property
    def level(self) -> int | None:
        """None for a name that only the writing program knows."""
        number = self.level_name.removeprefix("Level ")
        return int(number) if number.isdecimal() and len(number) <= 10 else _LEVELS.get(self.level_name.upper())

    def text(self, *, color: bool) -> str:
        time, level, worker, place = map(column, (self.time, self.level_name, self.worker, self.place))
        rest = (f"[{self.fields_text}] " if self.fields else "") + indented(self.body)
        if not color:
            return f"{time} {level} {worker} {place} {rest}\n"
        rank = logging.INFO if self.level is None else self.level
        tint = LEVEL_COLORS[max(least for least in LEVEL_COLORS if rank >= least)]
        return f"\x1b[2m{time}\x1b[0;{tint}m {level}\x1b[0;36m {worker}\x1b[0;2m {place}\x1b[0m {rest}\n"


def _texts_in(value: object) -> Iterator[str]:
    """Each key and each string, at any depth."""
    pending = [value]
    while pending:
        match pending.pop():
            case str(text):
                yield text
            case dict(members):
                pending += [*members, *members.values()]
            case list(items):
                pending += items
