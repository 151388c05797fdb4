"""The built-in ways to choose clients."""

from pbbackend.federation.selections._directed import Directed
from pbbackend.federation.selections._kcenter import KCenter
from pbbackend.federation.selections._kmeans import KMeans
from pbbackend.federation.selections._ranked import HighLossFirst, ShortLatencyFirst, ShortLatencyHighLossFirst

__all__ = ["Directed", "HighLossFirst", "KCenter", "KMeans", "ShortLatencyFirst", "ShortLatencyHighLossFirst"]
