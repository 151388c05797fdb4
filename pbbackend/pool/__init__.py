"""Worker processes that are called like objects, and replaced when they die."""

from pbbackend.pool._health import Health, StubHealth
from pbbackend.pool._metrics import CallMetrics, Histogram, Metrics
from pbbackend.pool._pool import StubPool

__all__ = ["CallMetrics", "Health", "Histogram", "Metrics", "StubHealth", "StubPool"]
