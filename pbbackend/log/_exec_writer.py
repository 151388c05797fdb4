"""What a Python under exec uses of pbbackend, once the start-up hook has loaded it."""

import time
from collections.abc import Callable
from typing import Any

from pbbackend._util.text import to_utf8
from pbbackend.log import _process, _route, _uncaught
from pbbackend.log._raw_record import RawRecord
from pbbackend.log.fields import current_fields, pack_fields


class ExecWriter:
    report_uncaught = staticmethod(_uncaught.report_in_place_of)

    def __init__(self, hub: str, name: Callable[[], str]) -> None:
        self._hub = hub
        self._own_route = _route.Route(lambda: [hub])
        _route.name_workers_of(hub, name)
        _uncaught.call_before_run(name)

    def is_process_hub(self) -> bool:
        """False while the program logs to a hub of its own, which would not get its output without exec."""
        connection: Any = _process.route.connection()
        return connection is not None and connection.control.name == self._hub

    def send(self, logger: str, level: int, site: tuple[str, int, str], message: str) -> bool:
        """False if exec's hub cannot be reached."""
        route = _process.route if self.is_process_hub() else self._own_route
        if (connection := route.connection()) is None:
            return False
        if level < connection.threshold(logger):
            return True
        text, fields = to_utf8(message), pack_fields(current_fields())
        return route.send(RawRecord(level, logger, *site, time_ns=time.time_ns(), message=text, fields=fields))
