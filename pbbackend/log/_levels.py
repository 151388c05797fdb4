"""Levels: their names, and the one place that stores them and says which applies to a logger."""

import logging
from collections.abc import Mapping

import msgpack

from pbbackend._core import native
from pbbackend.errors import BadValue, HubError

ROOT = ""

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
    """A hub's levels by logger name, in its shared memory. Reading them takes the hub's lock only after a change."""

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
        """For the hub's owner. Every process uses them from its next log call on."""
        try:
            self._control.write_levels(msgpack.packb(levels, unicode_errors="surrogatepass"))
        except OSError as error:
            raise HubError(f"cannot set levels for {len(levels):,} logger names: {error.strerror}") from None

    def threshold(self, name: str) -> int:
        return threshold(self.read(), name)


def threshold(hub_levels: Mapping[str, int], name: str) -> int:
    """The level of the nearest of `a.b.c`, `a.b`, `a` and the root that has one, here or in the hub."""
    name = key(name)
    while (level := _overrides.get(name, hub_levels.get(name))) is None:
        if name == ROOT:
            return logging.INFO
        name = name.rpartition(".")[0]
    return level


def copy_to_logging(levels: Mapping[str, int], *, previous: Mapping[str, int]) -> None:
    """Gives `logging`'s loggers those levels that have changed."""
    for name in levels.keys() | previous.keys():
        if levels.get(name) != previous.get(name):
            logging.getLogger(name).setLevel(levels.get(name, logging.NOTSET))
