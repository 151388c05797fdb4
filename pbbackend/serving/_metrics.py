"""The page at /metrics: the server's own figures, and those of the models."""

import bisect
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from pbbackend.serving._metric_table import Family
from pbbackend.serving._models import Model, ModelSet

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_LABELS = ("model", "version")
_BOUNDS_S = prometheus_client.Histogram.DEFAULT_BUCKETS


class _Requests:
    """Plain numbers, since prometheus_client's own counters take a lock and cost ten times as much."""

    def __init__(self) -> None:
        self.by_status: Counter[int] = Counter()
        self.by_bound = [0] * len(_BOUNDS_S)
        self.seconds = 0.0


class Metrics:
    """Has a Prometheus registry of its own, so that it adds nothing to the host's. Any thread may make the page."""

    def __init__(self, models: ModelSet) -> None:
        self._models = models
        self._requests: defaultdict[tuple[str, str], _Requests] = defaultdict(_Requests)
        self._registry = prometheus_client.CollectorRegistry()
        self._registry.register(self)

    def count(self, model: Model, status: int, seconds: float) -> None:
        requests = self._requests[model.name, model.version]
        requests.by_status[status] += 1
        requests.by_bound[bisect.bisect_left(_BOUNDS_S, seconds)] += 1
        requests.seconds += seconds

    def page(self) -> bytes:
        page = prometheus_client.generate_latest(self._registry)
        # prometheus_client would add _total to a counter's name, which Triton does not. So it gets them untyped.
        return re.sub(rb"(?m)^(# TYPE \S+) untyped$", rb"\1 counter", page)

    def collect(self) -> Iterator[Metric]:
        yield from self._of_requests()
        ready = GaugeMetricFamily("pbbackend_stubs_ready", "Stubs that are idle or busy.", labels=_LABELS)
        queued = GaugeMetricFamily("pbbackend_requests_queued", "Requests that wait for a stub.", labels=_LABELS)
        restarts = CounterMetricFamily("pbbackend_stub_restarts", "Stubs that were replaced.", labels=_LABELS)
        for model in self._models:
            labels, health = (model.name, model.version), model.health()
            ready.add_metric(labels, health.ready)
            queued.add_metric(labels, health.queued)
            restarts.add_metric(labels, health.restarts)
        yield from (ready, queued, restarts)
        yield from itertools.starmap(_export, self._models.metric_table.families().items())

    def _of_requests(self) -> tuple[Metric, Metric]:
        counts = CounterMetricFamily(
            "pbbackend_requests", "Inference requests, by HTTP status.", labels=[*_LABELS, "status"]
        )
        times = HistogramMetricFamily(
            "pbbackend_request_seconds", "The time to answer an inference request.", labels=_LABELS
        )
        for labels, requests in self._requests.copy().items():
            for status, count in requests.by_status.copy().items():
                counts.add_metric([*labels, str(status)], count)
            buckets = zip(map(floatToGoString, _BOUNDS_S), itertools.accumulate(requests.by_bound), strict=True)
            times.add_metric(labels, list(buckets), requests.seconds)
        return counts, times


def _export(name: str, family: Family) -> Metric:
    metric = Metric(name, family.description, "unknown" if family.kind == "counter" else family.kind)
    for pairs, series in family.series.items():
        labels, (*counts, value) = dict(pairs), series.values.tolist()
        if family.kind != "histogram":
            metric.add_sample(name, labels, value)
            continue
        for bound, count in zip([*map(str, series.bounds), "+Inf"], itertools.accumulate(counts), strict=True):
            metric.add_sample(f"{name}_bucket", labels | {"le": bound}, count)
        metric.add_sample(f"{name}_count", labels, sum(counts))
        metric.add_sample(f"{name}_sum", labels, value)
    return metric
