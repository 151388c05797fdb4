"""Showing and changing the levels of a hub that another process runs."""

import logging
import os
from collections.abc import Mapping

from pbbackend._util.console import warn
from pbbackend._util.deadline import Deadline
from pbbackend.errors import Error
from pbbackend.log import _levels, _names
from pbbackend.log._connection import HubConnection
from pbbackend.log._control import Control
from pbbackend.log._raw_record import RawRecord
from pbbackend.log._record import Record
from pbbackend.log._remote_flush import flush_remotely
from pbbackend.log._route import Route

_WRITTEN_WAIT_S = 2.0


class LiveHub:
    def __init__(self, control: Control) -> None:
        self.title = _names.describe(control)
        self._control = control

    @classmethod
    def named(cls, name: str) -> list["LiveHub"]:
        """The newest first: a server has two during an upgrade. Raises HubError, with the live hubs, for none."""
        return [cls(control) for control in _names.find(name)]

    def describe_levels(self) -> list[str]:
        """A line for the root, and for each logger that has a level of its own."""
        return [self.describe_level(name) for name in sorted({_levels.ROOT, *self._control.levels.read()})]

    def describe_level(self, logger: str) -> str:
        name = _levels.key(logger)
        return f"{name or 'root'} {_shown(self._control.levels.read(), name)}"

    def set_level(self, level: int | None, logger: str) -> str:
        """None removes the logger's own level. Returns the change in words."""
        name = _levels.key(logger)
        previous = self._control.levels.change(name, level)
        levels = self._control.levels.read()
        before, after = (_shown(_levels.changed(levels, name, each), name) for each in (previous, level))
        if level == previous:
            return f"the level of {name or 'root'} stays {after}"
        return f"the level of {name or 'root'} is now {after}, and was {before}"

    def record(self, message: str) -> None:
        """Logs the message whatever the levels are, and waits a moment for the sinks to have it."""
        route = Route(list)
        record = Record("<command>", 0, logging.WARNING, message, pid=os.getpid(), logger="pbbackend")
        try:
            route.redirect(HubConnection.open(self._control, "level"))
            route.send(RawRecord.of(record), may_drop=False)
        except (Error, OSError) as error:
            warn(f"the change is made, but the log of {self.title} has no record of it: {error}")
        else:
            flush_remotely(self._control, Deadline(_WRITTEN_WAIT_S))
        finally:
            route.redirect()


def _shown(levels: Mapping[str, int], name: str) -> str:
    level = _levels.threshold(levels, name)
    text = logging.getLevelName(level).removeprefix("Level ")
    return text if name in levels else f"{text} ({'inherited' if name else 'default'})"
