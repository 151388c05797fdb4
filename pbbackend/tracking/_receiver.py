"""What every receiver is, and what it is given to work with."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from pbbackend.tracking._cursor import Cursor
from pbbackend.tracking._lines import TYPES, Point


@dataclass(frozen=True, kw_only=True)
class Job:
    path: Path  # Of the metrics file.
    identity: str
    cursor: Cursor
    progress: Callable[[], None]  # To call before each request. It raises once the hub has stopped waiting.
    report_once: Callable[[str], None]


class Session(Protocol):
    """A receiver at work on one file. It is used on one thread."""

    def send(self, points: Sequence[Point]) -> None:
        """After an exception, or a death, the same points come again."""

    def close(self, *, is_complete: bool) -> None: ...


class Receiver(ABC):
    """Only settings: a hub opens it, and closes it again."""

    _types = TYPES
    _is_local = False  # Never slow or out of reach, so a flush may wait for it.
    _timeout_s = math.inf  # Silence for this long is an outage.

    @abstractmethod
    def _cursor_path(self, metrics: Path, identity: str) -> Path: ...

    @abstractmethod
    def _open(self, job: Job) -> Session: ...


def by_site(points: Iterable[Point]) -> dict[str, list[Point]]:
    sites: dict[str, list[Point]] = {}
    for point in points:
        sites.setdefault(point.site, []).append(point)
    return sites


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
