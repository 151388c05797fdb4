"""The base classes of the receivers, and what a hub gives them."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pbbackend.tracking._cursor import Cursor
from pbbackend.tracking._lines import TYPES, Point, RunState
from pbbackend.tracking._names import UniqueNames


@dataclass(frozen=True, kw_only=True)
class SessionContext:
    """Both `before_` functions raise Abandoned once the hub has stopped waiting for the receiver."""

    path: Path  # Of the metrics file.
    identity: str  # Of the metrics file, from `reader.identity`.
    before_request: Callable[[], None]  # Starts the receiver's timeout again.
    before_local_work: Callable[[], None]  # Stops the timeout, for slow work that does not wait for the tracker.
    report_once: Callable[[str], None]
    report_rejected: Callable[[str, Exception], None]  # Takes the tag of a point that is skipped for good, and why.


class Session(ABC):
    """Sends the points of one metrics file to one tracker. One thread uses it, but any may call `interrupt`."""

    @abstractmethod
    def cursor_path(self) -> Path: ...

    @abstractmethod
    def connect(self, cursor: Cursor) -> None:
        """Comes before the first `send`, and again if it raised. It may move the cursor back."""

    def mark_running(self) -> None:  # noqa: B027
        """Shows a resumed run as running, though it may have no new point yet. It is called many times."""

    @abstractmethod
    def send(self, points: Sequence[Point]) -> None:
        """If it raises, or the process is killed, the same points are sent again."""

    def interrupt(self) -> None:  # noqa: B027
        """Ends the request that is under way, if the tracker allows that. Does not wait."""

    def close(self, state: RunState | None) -> None:  # noqa: B027
        """`state` is what the tracker is to show, or None if some points were not sent."""


class Receiver(ABC):
    """The settings for one tracker. It holds no resources: each hub that uses it makes a Session and closes that."""

    _types = TYPES  # The types of point that the tracker takes.
    _types_sharing_names: frozenset[str] = frozenset()  # The tracker would mix these up if they had one tag.
    _is_local = False  # Never slow or out of reach, so a flush may wait for it.
    _timeout_s = math.inf  # A request that takes longer counts as an outage.

    @abstractmethod
    def _session(self, context: SessionContext) -> Session: ...


def by_site(points: Iterable[Point]) -> dict[str, list[Point]]:
    sites: dict[str, list[Point]] = {}
    for point in points:
        sites.setdefault(point.site, []).append(point)
    return sites


def apart_by_type(point: Point, names: UniqueNames) -> Point:
    """If another type had the tag first, the point's becomes like "gate/histogram"."""
    tag = names.get(point.tag, within=point.client, owner=point.type, suffix=point.type)
    return point if tag == point.tag else replace(point, tag=tag)


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
