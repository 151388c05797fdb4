"""The page at /metrics: the server's own figures, and those of the models."""

import itertools
import re
from collections.abc import Iterable, Iterator

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from pbbackend.serving._metric_table import Family, MetricTable
from pbbackend.serving._model import Model

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_LABELS = ("model", "version")


class Metrics:
    """Has a Prometheus registry of its own, so that it adds nothing to the host's."""

    def __init__(self, table: MetricTable, models: Iterable[Model]) -> None:
        self._table = table
        self._models = models
        self._registry = registry = prometheus_client.CollectorRegistry()
        self._requests = prometheus_client.Counter(
            "pbbackend_requests", "Inference requests, by HTTP status.", [*_LABELS, "status"], registry=registry
        )
        self._seconds = prometheus_client.Histogram(
            "pbbackend_request_seconds", "The time to answer an inference request.", _LABELS, registry=registry
        )
        registry.register(self)

    def count(self, name: str, version: str, *, status: int, seconds: float) -> None:
        self._requests.labels(name, version, status).inc()
        self._seconds.labels(name, version).observe(seconds)

    def page(self) -> bytes:
        page = prometheus_client.generate_latest(self._registry)
        # prometheus_client would add _total to a counter's name, which Triton does not. So it gets them untyped.
        return re.sub(rb"(?m)^(# TYPE \S+) untyped$", rb"\1 counter", page)

    def collect(self) -> Iterator[Metric]:
        ready = GaugeMetricFamily("pbbackend_stubs_ready", "Stubs that are idle or busy.", labels=_LABELS)
        queued = GaugeMetricFamily("pbbackend_requests_queued", "Requests that wait for a stub.", labels=_LABELS)
        restarts = CounterMetricFamily("pbbackend_stub_restarts", "Stubs that were replaced.", labels=_LABELS)
        for model in self._models:
            labels, health = (model.name, model.version), model.health()
            ready.add_metric(labels, health.ready)
            queued.add_metric(labels, health.queued)
            restarts.add_metric(labels, health.restarts)
        yield from (ready, queued, restarts)
        yield from itertools.starmap(_export, self._table.families().items())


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
