"""Dates, times and durations as lists of numbers."""

import datetime as dt
from typing import Any

from pbbackend._util.lazy_types import is_instance
from pbbackend.errors import BadType

_DATE, _TIME, _DATETIME, _DURATION = range(4)


def describe(value: dt.date | dt.time | dt.timedelta) -> list[object]:
    if getattr(value, "nanosecond", 0) or getattr(value, "nanoseconds", 0):
        raise BadType(f"cannot send {value!r} without changing it: send it as a numpy.datetime64 or timedelta64")
    if isinstance(value, dt.timedelta):
        return [_DURATION, value.days, value.seconds, value.microseconds]
    day = [value.year, value.month, value.day] if isinstance(value, dt.date) else []
    if not isinstance(value, dt.datetime | dt.time):
        return [_DATE, *day]
    clock = value.hour, value.minute, value.second, value.microsecond
    return [_DATETIME if day else _TIME, *day, *clock, _describe_zone(value), value.fold]


def _describe_zone(value: dt.datetime | dt.time) -> object:
    """A ZoneInfo goes by its name. Any other zone goes as its offset at that moment."""
    if is_instance(value.tzinfo, "zoneinfo", "ZoneInfo") and (key := getattr(value.tzinfo, "key", None)):
        return key
    offset = value.utcoffset()
    return None if offset is None else [offset.days, offset.seconds, offset.microseconds, value.tzname()]


def rebuild(description: list[Any]) -> object:
    kind, *numbers = description
    if kind == _DURATION:
        return dt.timedelta(*numbers)
    if kind == _DATE:
        return dt.date(*numbers)
    *numbers, zone, fold = numbers
    make: Any = dt.datetime if kind == _DATETIME else dt.time
    return make(*numbers, tzinfo=None if zone is None else _rebuild_zone(zone), fold=fold)


def _rebuild_zone(zone: Any) -> dt.tzinfo:
    if isinstance(zone, str):
        import zoneinfo

        return zoneinfo.ZoneInfo(zone)  # It refuses a name that leads out of the database of zones.
    *parts, name = zone
    plain = dt.timezone(offset := dt.timedelta(*parts))
    return plain if name in (None, plain.tzname(None)) else dt.timezone(offset, name)
