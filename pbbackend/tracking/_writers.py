"""LogWriter, and the writers that have the methods of TensorBoard, MLflow and W&B."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Self, SupportsFloat, SupportsIndex

from pbbackend.tracking import _checks, _items, _sending
from pbbackend.tracking._kinds import AnalyticsDataType, LogWriterName

_EVENT_TYPE = "analytix_log_stats"

Step = SupportsIndex | None


class LogWriter(ABC):
    """Sends values to a hub's MetricsSink. A value is in shared memory when the call returns.

    `metrics_sender_id` is the name of a hub, and raises HubError if there is none of that name. Without it, each call
    goes where this process logs at the time. `event_type` is only kept, for code written for NVFlare.
    """

    def __init__(self, event_type: str = _EVENT_TYPE, metrics_sender_id: str | None = None) -> None:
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
        _sending.send(self._route, _items.items(tag, value, data_type, kwargs), step, walltime)


class TBWriter(LogWriter):
    """Stands in for torch's SummaryWriter. The hub decides where values go, so the arguments about files do nothing."""

    def __init__(
        self,
        log_dir: str | os.PathLike[str] | None = None,
        comment: str = "",
        purge_step: int | None = None,
        max_queue: int = 10,
        flush_secs: float = 120,
        filename_suffix: str = "",
        *,
        event_type: str = _EVENT_TYPE,
        metrics_sender_id: str | None = None,
    ) -> None:
        super().__init__(event_type, metrics_sender_id)

    def get_writer_name(self) -> LogWriterName:
        return LogWriterName.TORCH_TB

    def get_default_metric_data_type(self) -> AnalyticsDataType:
        return AnalyticsDataType.SCALARS

    def add_scalar(
        self,
        tag: str,
        scalar_value: SupportsFloat,
        global_step: Step = None,
        walltime: float | None = None,
        new_style: bool = False,
        double_precision: bool = False,
    ) -> None:
        if walltime is None:
            _sending.send_scalar(self._route, tag, scalar_value, global_step)
        else:
            self.write(tag, scalar_value, AnalyticsDataType.SCALAR, global_step, walltime=walltime)

    def add_scalars(
        self,
        main_tag: str,
        tag_scalar_dict: Mapping[str, SupportsFloat],
        global_step: Step = None,
        walltime: float | None = None,
    ) -> None:
        """Each value is a series of its own, `main_tag/key`."""
        self.write(main_tag, tag_scalar_dict, AnalyticsDataType.SCALARS, global_step, walltime=walltime)

    def add_image(
        self,
        tag: str,
        img_tensor: object,
        global_step: Step = None,
        walltime: float | None = None,
        dataformats: str = "CHW",
    ) -> None:
        self.write(tag, img_tensor, AnalyticsDataType.IMAGE, global_step, walltime=walltime, dataformats=dataformats)

    def add_images(
        self,
        tag: str,
        img_tensor: object,
        global_step: Step = None,
        walltime: float | None = None,
        dataformats: str = "NCHW",
    ) -> None:
        self.add_image(tag, img_tensor, global_step, walltime, dataformats)

    def add_histogram(
        self,
        tag: str,
        values: object,
        global_step: Step = None,
        bins: Any = "tensorflow",
        walltime: float | None = None,
        max_bins: int | None = None,
    ) -> None:
        self.write(
            tag, values, AnalyticsDataType.HISTOGRAM, global_step, walltime=walltime, bins=bins, max_bins=max_bins
        )

    def add_text(self, tag: str, text_string: str, global_step: Step = None, walltime: float | None = None) -> None:
        self.write(tag, text_string, AnalyticsDataType.TEXT, global_step, walltime=walltime)

    def add_tensor(self, tag: str, tensor: object, global_step: Step = None, walltime: float | None = None) -> None:
        self.write(tag, tensor, AnalyticsDataType.TENSOR, global_step, walltime=walltime)

    def flush(self) -> None:
        """Returns at once: a writer has no buffer."""

    def close(self) -> None:
        """Does nothing. The writer may be used again."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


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
