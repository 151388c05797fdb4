"""An exception in users' code, as data that can leave its process."""

import errno
from typing import NamedTuple, Self

from pbbackend._util import user_code
from pbbackend._util.addresses import hide_in_text
from pbbackend._util.text import format_exception, safely
from pbbackend.errors import StubError

_SHORTAGES = {errno.EMFILE, errno.ENFILE, errno.ETOOMANYREFS, errno.ENOSPC, errno.ENOMEM, errno.ENOBUFS, errno.EAGAIN}


class Raised(NamedTuple):
    type_name: str
    text: str
    traceback: str
    file: str
    line: int

    @classmethod
    def of(cls, error: BaseException, *, ours: tuple[str, ...] = ()) -> Self:
        """Frames in the folders `ours` are left off the top of the traceback."""
        frames = error.__traceback__
        while frames is not None and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith(ours):
            frames = frames.tb_next
        traceback = format_exception((type(error), error, frames))
        return cls(type(error).__name__, safely(str, error), traceback, *user_code.where_raised(error, ours=ours))

    def __str__(self) -> str:
        place = f" ({self.file}:{self.line})" if self.file else ""
        return f"{self.type_name}{': ' if self.text else ''}{hide_in_text(self.text)}{place}"

    def as_error(self, kind: type[StubError], message: str, *, stub: str = "") -> StubError:
        return kind(message, stub=stub, **self._asdict())

    def as_failed_call(self, method: str, place: str, *, stub: str = "") -> StubError:
        error = self.as_error(StubError, f"{method}() on {place} raised {self}", stub=stub)
        if self.traceback:
            error.add_note(f"\nIn {place}:\n{self.traceback}")
        return error


def is_a_shortage(error: BaseException) -> bool:
    """Whether it, or an error that led to it, is a lack of descriptors, space, memory or processes."""
    chain = [error]
    for link in chain:
        chain += [other for other in (link.__cause__, link.__context__) if other is not None and other not in chain]
    return any(isinstance(link, OSError) and link.errno in _SHORTAGES for link in chain)
