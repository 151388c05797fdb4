"""The built-in ways to choose clients."""

from pbbackend.federation.selections._ranked import HighLossFirst, ShortLatencyFirst, ShortLatencyHighLossFirst

__all__ = ["HighLossFirst", "ShortLatencyFirst", "ShortLatencyHighLossFirst"]
