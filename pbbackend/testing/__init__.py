"""Helpers for tests of code that logs or talks across processes. They need no pytest, though fixtures wrap them."""

from typing import TYPE_CHECKING

from pbbackend._util.lazy_names import lazy_names
from pbbackend.testing._collector import Collector

if TYPE_CHECKING:
    from pbbackend.testing._capture import CapturedLog, capture_logs
    from pbbackend.testing._kill import kill_writer
    from pbbackend.testing._leaks import no_leaked_segments
    from pbbackend.testing._round_trips import RingEcho, StubEcho, through_ring, through_stub
else:
    __getattr__, __dir__ = lazy_names(
        __name__,
        {
            "_capture": ["CapturedLog", "capture_logs"],
            "_kill": ["kill_writer"],
            "_leaks": ["no_leaked_segments"],
            "_round_trips": ["RingEcho", "StubEcho", "through_ring", "through_stub"],
        },
    )

__all__ = [
    "CapturedLog",
    "Collector",
    "RingEcho",
    "StubEcho",
    "capture_logs",
    "kill_writer",
    "no_leaked_segments",
    "through_ring",
    "through_stub",
]
