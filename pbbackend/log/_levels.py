"""Levels: their names, and the one place that stores them and says which applies to a logger."""

import errno
import logging
from collections.abc import Callable, Mapping

import msgpack

from pbbackend._core import native
from pbbackend._util.deadline import Deadline
from pbbackend.errors import BadValue, HubError

ROOT = ""

_WRITE_WAIT_S = 5.0
_TOO_MANY = "together they may take 16 KiB. Set the level of a name above them, which they follow"

_overrides: dict[str, int] = {}  # This process's own levels, which apply whichever hub it logs to.


def parse(level: int | str) -> int:
    if isinstance(level, int) and 0 <= level < 1 << 31:
        return int(level)
    names = logging.getLevelNamesMapping()
    if isinstance(level, str) and (number := names.get(level, names.get(level.upper()))) is not None:
        return number
    raise BadValue(f"{level!r} is not a level: use DEBUG, INFO, WARNING, ERROR, CRITICAL or a number from 0 up")


def key(name: str) -> str:
    return ROOT if name == "root" else name


def override(name: str, level: int) -> None:
    """Sets a name's level in this process alone, with a hub and without. NOTSET removes the override."""
    if level == logging.NOTSET:
        _overrides.pop(key(name), None)
    else:
        _overrides[key(name)] = level
    logging.getLogger(name).setLevel(level)
    native.levels_changed()


class LevelStore:
    """A hub's levels by logger name, in its shared memory. They are decoded again only after a change."""

    def __init__(self, control: native.Control) -> None:
        self._control = control
        self._last_read: tuple[int | None, Mapping[str, int]] = None, {}

    def read(self) -> Mapping[str, int]:
        """The same object until the levels change. If they cannot be read, the last ones: a log call must not raise."""
        epoch = self._control.level_epoch()  # Read first, so that a change in between is seen by the next call.
        if epoch != self._last_read[0]:
            try:
                levels = msgpack.unpackb(self._control.read_levels(), unicode_errors="surrogatepass")
                self._last_read = epoch, {name: int(level) for name, level in levels.items()}
            except (OSError, ValueError, TypeError, AttributeError, msgpack.UnpackException):
                pass
        return self._last_read[1]

    def write(self, levels: Mapping[str, int]) -> None:
        """Every process uses them from its next log call on."""
        self._update(lambda _: levels)

    def change(self, name: str, level: int | None) -> int | None:
        """Sets or removes one name's level, and keeps what others change meanwhile. Returns the level that it had."""
        return self._update(lambda levels: changed(levels, name, level)).get(name)

    def _update(self, update: Callable[[Mapping[str, int]], Mapping[str, int]]) -> Mapping[str, int]:
        deadline = Deadline(_WRITE_WAIT_S)
        while not deadline.passed:
            epoch = self._control.level_epoch()
            levels = update(before := self.read())
            try:
                if self._control.write_levels(msgpack.packb(levels, unicode_errors="surrogatepass"), epoch):
                    return before
            except OSError as error:
                cause = _TOO_MANY if error.errno == errno.E2BIG else error.strerror
                raise HubError(f"cannot set levels for {len(levels):,} logger names: {cause}") from None
        raise HubError("cannot set the levels: another process was stopped while it changed them. Continue or end it")

    def threshold(self, name: str) -> int:
        return threshold(self.read(), name)


def changed(levels: Mapping[str, int], name: str, level: int | None) -> dict[str, int]:
    others = {other: each for other, each in levels.items() if other != name}
    return others if level is None else others | {name: level}


def threshold(hub_levels: Mapping[str, int], name: str, *, default: int = logging.INFO) -> int:
    """The level of the nearest of `a.b.c`, `a.b`, `a` and the root that has one, here or in the hub."""
    name = key(name)
    while (level := _overrides.get(name, hub_levels.get(name))) is None:
        if name == ROOT:
            return default
        name = name.rpartition(".")[0]
    return level
