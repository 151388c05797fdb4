"""This process's time zone as a table, so that a recovery in another zone writes the same times."""

import itertools
import struct
import time

_PERIOD = struct.Struct("<qqii16s")  # A pb_zone_period of _core/log/calendar.h.
_WEEK_S = 7 * 86_400  # A zone's clock does not change twice within it.
_WEEKS_BEFORE, _WEEKS_AFTER = 53, 530


def _clock(unix_s: int) -> tuple[int, int, str]:
    local = time.localtime(unix_s)
    return local.tm_gmtoff, local.tm_isdst, local.tm_zone


def _change_s(before_s: int, after_s: int) -> int:
    """The first second with the clock of the later time."""
    later = _clock(after_s)
    while after_s - before_s > 1:
        middle_s = (before_s + after_s) // 2
        before_s, after_s = (before_s, middle_s) if _clock(middle_s) == later else (middle_s, after_s)
    return after_s


def periods() -> bytes:
    """The periods with one offset and name, from a year ago to ten years on."""
    now_s = int(time.time())
    weeks = [(at_s := now_s + week * _WEEK_S, _clock(at_s)) for week in range(-_WEEKS_BEFORE, _WEEKS_AFTER)]
    changes = [_change_s(one[0], other[0]) for one, other in itertools.pairwise(weeks) if one[1] != other[1]]
    packed = b""
    for start_s, end_s in itertools.pairwise([weeks[0][0], *changes, weeks[-1][0]]):
        offset_s, is_daylight, name = _clock(start_s)
        packed += _PERIOD.pack(start_s, end_s, offset_s, is_daylight, name.encode(errors="replace"))
    return packed


def offset_s(table: bytes, unix_s: int) -> int:
    """How far ahead of UTC the clock is. This process's own zone stands in where the table says nothing."""
    offsets = (offset for start_s, end_s, offset, *_ in _PERIOD.iter_unpack(table) if start_s <= unix_s < end_s)
    return int(next(offsets, _clock(unix_s)[0]))
