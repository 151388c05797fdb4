"""Gives `logging`'s loggers the hub's levels, because `logging` drops a record before any handler sees it."""

import logging
from collections.abc import Mapping

from pbbackend.log import _process
from pbbackend.log._levels import ROOT


def _exists(name: str) -> bool:
    return name == ROOT or isinstance(logging.Logger.manager.loggerDict.get(name), logging.Logger)


class LevelMirror:
    """It takes no lock of its own, since a thread may log while it holds that of `logging`."""

    def __init__(self) -> None:
        self.joins_late = False  # The hub was there first, so a level that the program has set is the later one.
        self._root_follows_hub = False
        self._root_level = logging.root.level  # What the root logger has without a hub.
        self._changed: dict[str, tuple[int, set[int]]] = {}  # The level that a logger had, and what it was given.
        self._waiting: dict[
            str, int
        ] = {}  # For loggers that do not exist. A dictConfig would disable any that we made.
        self._copied: tuple[str, Mapping[str, int]] | None = None  # The hub, and its levels.

    def set_root(self, level: int | None) -> None:
        if level is not None:
            self._root_follows_hub, self._root_level = False, level
            self._set(ROOT, level)
        elif ROOT not in self._changed and logging.root.level == logging.WARNING:  # Which is `logging`'s default.
            self._root_follows_hub, self._root_level = True, logging.INFO
            self._set(ROOT, logging.INFO)

    def update(self) -> None:
        self._follow_hub()
        for name in list(self._waiting):
            if _exists(name):
                self._set_waiting(name)

    def make_parents_of(self, logger: logging.Logger) -> None:
        """Those that the hub has a level for."""
        for name in list(self._waiting):
            if str(logger.name).startswith(f"{name}."):
                self._set_waiting(name)

    def _set_waiting(self, name: str) -> None:
        if (level := self._waiting.get(name)) is not None and logging.getLogger(name).level == logging.NOTSET:
            self._set(name, level)
        self._waiting.pop(name, None)

    def _follow_hub(self) -> None:
        """Goes round again until it is up to date, which also mends what a slower thread has set meanwhile."""
        while (connection := _process.route.connection()) is not None:
            control, copied = connection.control, self._copied
            levels = control.levels.read()
            if copied is not None and copied[0] == control.name:
                if copied[1] is levels or copied[1] == levels:
                    return
                previous = copied[1]
            else:
                self._leave_hub()
                self._join_hub(previous := control.manifest.first_levels)
            for name in levels.keys() | previous.keys():
                if name not in levels:
                    self._restore(name)
                elif levels[name] != previous.get(name):
                    self._set(name, levels[name])
            self._copied = control.name, levels
        if _process.route.outage is None:
            self._leave_hub()

    def undo(self) -> None:
        for name in list(self._changed):
            self._restore(name)

    def _join_hub(self, first_levels: Mapping[str, int]) -> None:
        for name, level in first_levels.items():
            if name == ROOT:
                if self._root_follows_hub and self._is_as_given(ROOT):
                    self._set(name, level)
            elif not (self.joins_late and _exists(name) and logging.getLogger(name).level):
                self._set(name, level)
        self.joins_late = False

    def _leave_hub(self) -> None:
        if self._copied is not None:
            self._copied = None
            self._waiting.clear()
            for name in self._changed.keys() - {ROOT}:
                self._restore(name)
            if self._is_as_given(ROOT):
                self._set(ROOT, self._root_level)

    def _is_as_given(self, name: str) -> bool:
        """False for a logger that was given no level, or whose level the program has set since."""
        levels = self._changed.get(name)
        return levels is not None and logging.getLogger(name).level in levels[1]

    def _set(self, name: str, level: int) -> None:
        if not _exists(name):
            self._waiting[name] = level
            return
        logger = logging.getLogger(name)
        before, given = self._changed.get(name, (logging.NOTSET, set()))
        before = before if logger.level in given else logger.level
        self._changed[name] = before, {logger.level, level}  # Another thread may look before the level is set.
        logger.setLevel(level)
        self._changed[name] = before, {level}

    def _restore(self, name: str) -> None:
        before, given = self._changed.pop(name, (logging.NOTSET, set()))
        self._waiting.pop(name, None)
        if given and (logger := logging.getLogger(name)).level in given:
            logger.setLevel(before)
