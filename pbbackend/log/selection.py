"""Choosing records from the lines of a JSON log, and showing them. The C core does the work for each line."""

import functools
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from pbbackend._core import native
from pbbackend._util.text import from_utf8, to_utf8
from pbbackend.errors import BadValue
from pbbackend.log._periods import duration_s
from pbbackend.log._styles import LEVEL_COLORS
from pbbackend.log.lines import Line, level_named

# How far a record's time may be ahead of its file's: by another machine's clock, or by that and a time zone.
_CLOCK_SLACK_S, _ZONE_SLACK_S = 3600, 86_400


def parse_since(text: str) -> datetime:
    """An age, or an ISO time. One without a zone stays so, and is read on the clock that the log's lines show."""
    try:
        if (age_s := duration_s(re.sub(r"^-| ago$", "", text.strip()))) is not None:
            return datetime.now(UTC) - timedelta(seconds=age_s)
        time = datetime.fromisoformat(text.strip().upper())
        return time.astimezone(UTC) if time.tzinfo else time
    except (ValueError, OverflowError):
        raise BadValue(
            f"{text!r} is not a time: give an age such as 10m, 2h or 1d, or an ISO time such as 2026-12-25T05:40Z"
        ) from None


@dataclass(frozen=True, kw_only=True)
class Selection:
    """A record must pass every part. Each field is a key and the values of which it must have one."""

    level: int = 0
    workers: Sequence[str] = ()
    fields: Sequence[tuple[str, Sequence[str]]] = ()
    text: str = ""
    since: datetime | None = None

    @property
    def written_since_ns(self) -> int | None:
        """A file that was last written before this has no record that passes."""
        if self.since is None:
            return None
        time = min(self.since.replace(tzinfo=UTC), datetime.now(UTC))
        return int(time.timestamp() - (_CLOCK_SLACK_S if self.since.tzinfo else _ZONE_SLACK_S)) * 10**9


class LineFilter:
    """Turns blocks of lines into the records that pass, as text or as the JSON that they are."""

    def __init__(self, selection: Selection, *, color: bool = False) -> None:
        self.records = 0  # Those that passed, and those that did not.
        self.damaged = 0
        self._selection = selection
        self._color = color
        since = selection.since
        self._show = functools.partial(
            native.show_lines,
            workers=tuple(map(to_utf8, selection.workers)),
            fields=tuple(tuple(map(to_utf8, [key, *values])) for key, values in selection.fields),
            text=to_utf8(selection.text),
            since=f"{since.replace(tzinfo=None).isoformat(timespec='microseconds')}Z".encode() if since else b"",
            is_recent=self._is_recent,
            tint_of=functools.lru_cache(self._tint_of),
            normalise=_normalise,
        )

    def show(self, block: bytes, *, as_json: bool) -> bytes:
        shown, records, damaged = self._show(block, as_json=as_json)
        self.records += records
        self.damaged += damaged
        return shown

    def select(self, block: bytes) -> list[bytes]:
        return self.show(block, as_json=True).split(b"\n")[:-1]

    def _tint_of(self, name: bytes) -> bytes | None:
        level = level_named(from_utf8(name))
        if level is not None and level < self._selection.level:
            return None
        rank = logging.INFO if level is None else level
        return LEVEL_COLORS[max(least for least in LEVEL_COLORS if rank >= least)].encode() if self._color else b""

    def _is_recent(self, shown: bytes) -> bool:
        """A record whose time cannot be read passes."""
        try:
            time, since = datetime.fromisoformat(shown.decode()), self._selection.since
        except ValueError:
            return True
        return since is None or time.replace(tzinfo=since.tzinfo and (time.tzinfo or UTC)) >= since


def _normalise(raw: bytes) -> bytes | None:
    try:
        line = Line.parse(raw)
        return None if line is None else line.normal_json()
    except RecursionError:
        return None
