"""What a sink's `rotate` means: the periods into which it cuts time. They follow the calendar, not a hub's start."""

import re
from datetime import UTC, datetime, timedelta
from datetime import time as TimeOfDay
from typing import TypeAlias

from pbbackend.errors import BadType, BadValue
from pbbackend.log import _time_zone
from pbbackend.log._control import Period

Rotate: TypeAlias = str | timedelta | TimeOfDay

_HOUR_S, _DAY_S, _WEEK_S = 3600, 86_400, 604_800
_LONGEST_S = 100 * 366 * _DAY_S
_MONDAY_S = 4 * _DAY_S  # 1970 began on a Thursday.
_EPOCH = datetime(1970, 1, 1)

_SECONDS_IN = {
    name: seconds
    for seconds, names in {
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        _HOUR_S: "h hr hrs hour hours hourly",
        _DAY_S: "d day days daily midnight",
        _WEEK_S: "w week weeks weekly",
    }.items()
    for name in names.split()
}
_MONTHS_IN = dict.fromkeys(["month", "months", "monthly"], 1) | dict.fromkeys(["y", "year", "years", "yearly"], 12)
_WEEKDAYS = {
    name: number
    for number, day in enumerate(["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"])
    for name in (day, day[:3], f"w{number}")
}

_AMOUNT = r"([0-9]{1,12}(?:\.[0-9]+)?) ?([a-z]+)(?:, | |,)?"
_TIME_OF_DAY = r"(?:([a-z]+[0-6]?) )?(?:at )?([01]?[0-9]|2[0-3]):([0-5][0-9])(?::([0-5][0-9]))?"
_SIZE = r"[0-9.]+ ?[kmgt]?i?b"


class Calendar:
    """`time_zone` is a table from _time_zone.py, or empty for this process's own zone."""

    def __init__(self, period: Period, time_zone: bytes) -> None:
        self._period = period
        self._time_zone = time_zone

    def end_ns(self, time_ns: int) -> int:
        """When the period that holds this time ends."""
        time_s = max(time_ns // 10**9, 0)
        shown_s = time_s + self._offset_s(time_s)
        if self._period.unit == "seconds" and self._period.length <= _HOUR_S:  # A repeated hour is a period again.
            return (time_s + self._start_after(shown_s) - shown_s) * 10**9
        start_s = self._start_after(shown_s - _DAY_S)  # Earlier, since a start that the clock skips comes late.
        while (end_s := self._first_time_showing(start_s)) <= time_s:
            start_s = self._start_after(start_s)
        return end_s * 10**9

    def _start_after(self, shown_s: int) -> int:
        length = self._period.length
        if self._period.unit == "seconds":
            return shown_s + length - (shown_s - self._period.offset_s) % length
        day = _EPOCH + timedelta(seconds=shown_s)
        months = (day.year - _EPOCH.year) * 12 + day.month - 1
        years, month = divmod(months + length - months % length, 12)
        return int(datetime(_EPOCH.year + years, month + 1, 1, tzinfo=UTC).timestamp())

    def _offset_s(self, time_s: int) -> int:
        return _time_zone.offset_s(self._time_zone, time_s) if self._period.is_local else 0

    def _first_time_showing(self, shown_s: int) -> int:
        """For a time that the clock skips, when it would have shown it."""
        offsets_s = self._offset_s(shown_s - _DAY_S), self._offset_s(shown_s + _DAY_S)
        return shown_s - next((each for each in offsets_s if self._offset_s(shown_s - each) == each), offsets_s[0])


def duration_s(text: str) -> float | None:
    """The seconds in a text such as "10m", "1h30m" or "2 days". None if it is no such text."""
    text = " ".join(text.lower().split())
    amounts = re.findall(_AMOUNT, text) if re.fullmatch(f"(?:{_AMOUNT})+", text) else []
    if not amounts or any(unit not in _SECONDS_IN for _, unit in amounts):
        return None
    return sum(float(number) * _SECONDS_IN[unit] for number, unit in amounts)


def parse_period(rotate: Rotate) -> Period:
    """On the UTC clock. Raises BadType or BadValue."""
    if isinstance(rotate, timedelta):
        return _every(rotate.total_seconds(), rotate)
    if isinstance(rotate, TimeOfDay):
        if rotate.tzinfo is not None or rotate.microsecond:
            raise BadValue(f"rotate is {rotate!r}, but must be in whole seconds, and on the sink's clock with no zone")
        return parse_period(rotate.isoformat())
    if not isinstance(rotate, str):
        raise BadType(f'rotate is {rotate!r}, but must be a period such as "midnight": for a size, use max_bytes')
    text = " ".join(rotate.lower().split()).removeprefix("every ")
    if (seconds := _SECONDS_IN.get(text, duration_s(text))) is not None:
        return _every(seconds, rotate)
    if (found := re.fullmatch(r"([1-9][0-9]?)? ?([a-z]+)", text)) and found[2] in _MONTHS_IN:
        return Period(int(found[1] or 1) * _MONTHS_IN[found[2]], "months")
    if found := re.fullmatch(_TIME_OF_DAY, f"{text} 0:00" if text in _WEEKDAYS else text):
        day, offset_s = found[1], int(found[2]) * _HOUR_S + int(found[3]) * 60 + int(found[4] or 0)
        if day in (None, "at", "day", "daily"):
            return Period(_DAY_S, offset_s=offset_s)
        if day in _WEEKDAYS:
            return Period(_WEEK_S, offset_s=_MONDAY_S + _WEEKDAYS[day] * _DAY_S + offset_s)
    if re.fullmatch(_SIZE, text):
        raise BadValue(f"rotate is {rotate!r}, but must be a period: for a size, use max_bytes")
    raise BadValue(
        f'rotate is {rotate!r}, but must be a period such as "midnight", "hourly", "weekly", "monthly", "15 minutes", '
        '"03:00" or "sunday at 03:00"'
    )


def _every(seconds: float, given: Rotate) -> Period:
    if not 1 <= seconds <= _LONGEST_S or abs(seconds - (length := round(seconds))) > 1e-7:
        raise BadValue(f"rotate is {given!r}, but must be a whole number of seconds, from 1 second to 100 years")
    return Period(length, offset_s=0 if length % _WEEK_S else _MONDAY_S)
