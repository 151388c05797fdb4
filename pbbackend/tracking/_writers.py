"""LogWriter, and the writers that have the methods of MLflow and W&B."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, SupportsFloat, SupportsIndex

from pbbackend.tracking import _checks, _items, _sending
from pbbackend.tracking._kinds import AnalyticsDataType, LogWriterName

EVENT_TYPE = "analytix_log_stats"

Step = SupportsIndex | None


class LogWriter(ABC):
    """Sends values to a hub's MetricsSink. A value is in shared memory when the call returns.

    `metrics_sender_id` is the name of a hub, and raises HubError if there is none of that name. Without it, each call
    goes where this process logs at the time. `event_type` is only kept, for code written for NVFlare.
    """

    _log_dir_label: str | None = None

    def __init__(self, event_type: str = EVENT_TYPE, metrics_sender_id: str | None = None) -> None:
        self.event_type = event_type
        self.metrics_sender_id = metrics_sender_id
        self._route = None if metrics_sender_id is None else _sending.route_to(metrics_sender_id)

    @abstractmethod
    def get_writer_name(self) -> LogWriterName: ...

    def get_default_metric_data_type(self) -> AnalyticsDataType:
        return AnalyticsDataType.METRICS

    def write(
        self, tag: str, value: object, data_type: AnalyticsDataType, global_step: Step = None, **kwargs: Any
    ) -> None:
        """Raises TypeError or ValueError for a bad tag, step, value or shape, and then sends nothing.

        Of `kwargs` it reads `walltime`, an image's `dataformats`, and a histogram's `bins` and `max_bins`.
        """
        tag = _checks.tag(tag)
        step, walltime = _checks.step(tag, global_step), _checks.walltime(tag, kwargs.get("walltime"))
        _sending.send(self._route, _items.items(tag, value, data_type, kwargs), step, walltime, self._log_dir_label)


class MLflowWriter(LogWriter):
    """Has the logging functions of the `mlflow` module."""

    def get_writer_name(self) -> LogWriterName:
        return LogWriterName.MLFLOW

    def log_metric(self, key: str, value: SupportsFloat, step: Step = None) -> None:
        _sending.send_scalar(self._route, key, value, step)

    def log_metrics(self, metrics: Mapping[str, SupportsFloat], step: Step = None) -> None:
        self.write("metrics", metrics, AnalyticsDataType.METRICS, step)

    def log_param(self, key: str, value: object) -> None:
        self.write(key, value, AnalyticsDataType.PARAMETER)

    def log_params(self, params: Mapping[str, object]) -> None:
        self.write("params", params, AnalyticsDataType.PARAMETERS)

    def log_text(self, text: str, artifact_file: str) -> None:
        self.write(artifact_file, text, AnalyticsDataType.TEXT)

    def set_tag(self, key: str, value: object) -> None:
        self.write(key, value, AnalyticsDataType.TAG)

    def set_tags(self, tags: Mapping[str, object]) -> None:
        self.write("tags", tags, AnalyticsDataType.TAGS)


class WandBWriter(LogWriter):
    """Has the `log` of the `wandb` module, for numbers."""

    def get_writer_name(self) -> LogWriterName:
        return LogWriterName.WANDB

    def log(self, metrics: Mapping[str, object], step: Step = None) -> None:
        """The keys of nested mappings are joined with dots."""
        self.write("metrics", metrics, AnalyticsDataType.METRICS, step)
