"""pb_utils.MetricFamily. A change is in shared memory when the call returns."""

import bisect
import itertools
import math
import re
from collections.abc import Iterable, Mapping
from typing import ClassVar

from pbbackend.errors import BadValue
from pbbackend.serving._metric_table import MetricTable, Series
from pbbackend.serving.triton._tensor import TritonModelException, as_text

_NAME = re.compile(r"(?!pbbackend_)[a-zA-Z_:][a-zA-Z0-9_:]*")
_LABEL = re.compile(r"(?!__)[a-zA-Z_][a-zA-Z0-9_]*")


class Metric:
    def __init__(self, kind: str, series: Series) -> None:
        self._kind = kind
        self._bounds = series.bounds
        self._values = series.values

    def _require_kind(self, method: str, *kinds: str) -> None:
        if self._kind not in kinds:
            raise TritonModelException(f"a {self._kind} has no {method}()")

    def increment(self, value: float) -> None:
        self._require_kind("increment", MetricFamily.COUNTER, MetricFamily.GAUGE)
        value = float(value)
        if self._kind == MetricFamily.COUNTER and not value >= 0:
            raise TritonModelException(f"a counter can only go up, so it cannot be incremented by {value:g}")
        with MetricFamily._table.values_lock():
            self._values[0] += value

    def set(self, value: float) -> None:
        self._require_kind("set", MetricFamily.GAUGE)
        value = float(value)
        with MetricFamily._table.values_lock():
            self._values[0] = value

    def observe(self, value: float) -> None:
        self._require_kind("observe", MetricFamily.HISTOGRAM)
        value = float(value)
        with MetricFamily._table.values_lock():
            self._values[len(self._bounds) if math.isnan(value) else bisect.bisect_left(self._bounds, value)] += 1
            self._values[-1] += value

    def value(self) -> float:
        self._require_kind("value", MetricFamily.COUNTER, MetricFamily.GAUGE)
        return float(self._values[0])


class MetricFamily:
    """Families of one name are the same family, in every model and stub of the server."""

    COUNTER, GAUGE, HISTOGRAM = "counter", "gauge", "histogram"

    _table: ClassVar[MetricTable]  # The worker sets it.

    def __init__(self, name: str, description: str, kind: str) -> None:
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise TritonModelException(
                f"{name!r} cannot name a metric: use letters, digits, _ and :, and start with no digit or pbbackend_"
            )
        if kind not in (self.COUNTER, self.GAUGE, self.HISTOGRAM):
            raise TritonModelException(f"kind is {kind!r}, but must be MetricFamily.COUNTER, GAUGE or HISTOGRAM")
        self._name, self._kind = name, kind
        try:
            self._table.add_family(name, kind, _encodable(description))
        except BadValue as error:
            raise TritonModelException(str(error)) from None

    def Metric(self, labels: Mapping[str, str] | None = None, buckets: Iterable[float] | None = None) -> Metric:
        is_histogram = self._kind == self.HISTOGRAM
        if is_histogram == (buckets is None):
            raise TritonModelException(f"a {self._kind} {'needs' if is_histogram else 'takes no'} buckets")
        bounds = [float(bound) for bound in (() if buckets is None else buckets) if bound != math.inf]
        if not all(low < high for low, high in itertools.pairwise([*bounds, math.inf])):
            raise TritonModelException(f"buckets must rise, but are {bounds}")
        for label in labels or {}:
            if not isinstance(label, str) or not _LABEL.fullmatch(label) or (is_histogram and label == "le"):
                raise TritonModelException(f"{label!r} cannot name a label of {self._name!r}")
        pairs = tuple(sorted((label, _encodable(value)) for label, value in (labels or {}).items()))
        try:
            return Metric(self._kind, self._table.series(self._name, pairs, bounds))
        except BadValue as error:
            raise TritonModelException(str(error)) from None


def _encodable(value: object) -> str:
    """Replaces what UTF-8 cannot hold: one such string would fail the whole /metrics page."""
    return as_text(value, "replace").encode(errors="replace").decode()
