"""Worker processes that are called like objects, and replaced when they die."""

from pbbackend.pool import parent
from pbbackend.pool._health import Health, StubHealth
from pbbackend.pool._metrics import CallMetrics, Histogram, Metrics
from pbbackend.pool._pool import StubPool
from pbbackend.pool._streams import AsyncStream, Stream
from pbbackend.pool.parent import is_cancelled

__all__ = [
    "AsyncStream",
    "CallMetrics",
    "Health",
    "Histogram",
    "Metrics",
    "Stream",
    "StubHealth",
    "StubPool",
    "is_cancelled",
    "parent",
]
