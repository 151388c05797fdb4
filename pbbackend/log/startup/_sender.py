"""A Python's ways to the log: its own ring once pbbackend is loaded, and until then exec's pipes."""

from __future__ import annotations

import os
import time

from .last_words import LastWords
from .link import Link, Printed, Site

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pbbackend.log._exec_writer import ExecWriter

INFO, WARNING, ERROR = 20, 30, 40


class Sender:
    def __init__(self, link: Link, name: Callable[[], str]) -> None:
        self.link = link
        self.last_words = LastWords()
        self.writer: ExecWriter | None = None
        self._name = name

    def send(self, fd: int, logger: str, level: int, site: Site, message: str) -> bool:
        """False if there is no ring, and the descriptor does not lead to exec."""
        if self.writer is not None and self.writer.send(logger, level, site, message):
            return True
        if not self.link.leads_here(fd):
            return False
        printed = Printed(os.getpid(), self._name(), time.time(), logger, level, site, message)
        try:
            self.link.write_record(fd, printed)
        except OSError:  # The program meets the same error when its text is written.
            return False
        return True
