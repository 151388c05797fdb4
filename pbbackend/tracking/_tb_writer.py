"""TBWriter, which has every method of torch's SummaryWriter."""

import os
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any, Self, SupportsFloat

from pbbackend._util.addresses import without_password
from pbbackend.tracking import _checks, _histograms, _images, _items, _plugins, _sending
from pbbackend.tracking._items import Item
from pbbackend.tracking._kinds import AnalyticsDataType, LogWriterName
from pbbackend.tracking._names import safe_name
from pbbackend.tracking._writers import EVENT_TYPE, LogWriter, Step


class TBWriter(LogWriter):
    """Stands in for torch's SummaryWriter. The hub decides where values go, so no event file is made in `log_dir`.

    Writers with different `log_dir` keep their curves apart. The methods for what only TensorBoard shows, such as audio
    and graphs, need torch and the tensorboard extra, and raise what torch's do.
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str] | None = None,
        comment: str = "",
        purge_step: int | None = None,
        max_queue: int = 10,
        flush_secs: float = 120,
        filename_suffix: str = "",
        *,
        event_type: str = EVENT_TYPE,
        metrics_sender_id: str | None = None,
    ) -> None:
        super().__init__(event_type, metrics_sender_id)
        self.purge_step, self.max_queue, self.flush_secs = purge_step, max_queue, flush_secs
        self.filename_suffix = filename_suffix
        if log_dir:
            self._log_dir = os.fspath(log_dir)
            self._log_dir_label = _checks.text(os.path.normpath(without_password(self._log_dir)))
        else:
            self._log_dir = os.path.join("runs", f"{time.strftime('%b%d_%H-%M-%S')}_{os.uname().nodename}{comment}")

    @property
    def log_dir(self) -> str:
        """For the caller's own files. Asking for it creates the folder, unless it is a URL."""
        if "://" not in self._log_dir:
            os.makedirs(self._log_dir, exist_ok=True)
        return self._log_dir

    @log_dir.setter
    def log_dir(self, folder: str | os.PathLike[str]) -> None:
        self._log_dir = os.fspath(folder)

    def get_logdir(self) -> str:
        return self.log_dir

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
            _sending.send_scalar(self._route, tag, scalar_value, global_step, self._log_dir_label)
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

    def add_figure(
        self, tag: str, figure: Any, global_step: Step = None, close: bool = True, walltime: float | None = None
    ) -> None:
        """Takes a figure of matplotlib's or a list of them, and sends an image."""
        figures = figure if isinstance(figure, list) else [figure]
        self.add_image(tag, [_images.of_figure(tag, each) for each in figures], global_step, walltime, "NHWC")
        if close and (pyplot := sys.modules.get("matplotlib.pyplot")):  # Only pyplot keeps figures open.
            for each in figures:
                pyplot.close(each)

    def add_image_with_boxes(
        self,
        tag: str,
        img_tensor: object,
        box_tensor: object,
        global_step: Step = None,
        walltime: float | None = None,
        rescale: float = 1,
        dataformats: str = "CHW",
        labels: str | Sequence[str] | None = None,
    ) -> None:
        labels = [labels] if isinstance(labels, str) else labels
        drawn = _images.with_boxes(tag, img_tensor, dataformats, boxes=box_tensor, labels=labels, rescale=rescale)
        self.add_image(tag, drawn, global_step, walltime, "HWC")

    def add_histogram_raw(
        self,
        tag: str,
        min: SupportsFloat,
        max: SupportsFloat,
        num: SupportsFloat,
        sum: SupportsFloat,
        sum_squares: SupportsFloat,
        bucket_limits: object,
        bucket_counts: object,
        global_step: Step = None,
        walltime: float | None = None,
    ) -> None:
        """The number of values is the sum of `bucket_counts`, whatever `num` is."""
        totals = {"min": min, "max": max, "sum": sum, "sum_squares": sum_squares}
        counted = _histograms.of_buckets(_checks.tag(tag), bucket_limits, bucket_counts, totals)
        self._send([Item(tag, "histogram", counted)], global_step, walltime)

    def add_hparams(
        self,
        hparam_dict: Mapping[str, object],
        metric_dict: Mapping[str, SupportsFloat],
        hparam_domain_discrete: Mapping[str, Sequence[object]] | None = None,
        run_name: str | None = None,
        global_step: Step = None,
    ) -> None:
        """Makes a TensorBoard run within the site's. For other trackers, also sends parameters and scalars.

        Their tags begin with `run_name`. Without one, the parameters keep their names, and the scalars are `hparams/*`.
        """
        parameters = _items.items("hparams", hparam_dict, AnalyticsDataType.PARAMETERS, {})
        if run_name:
            parameters = [each._replace(tag=_checks.tag(f"{run_name}/{each.tag}")) for each in parameters]
        scalars = _items.items(run_name or "hparams", metric_dict, AnalyticsDataType.SCALARS, {})
        arguments = dict(hparam_dict), dict(metric_dict), hparam_domain_discrete, "run"
        table = _plugins.capture(_checks.tag(run_name or str(time.time())), "hparams", "add_hparams", *arguments)
        self._send([*parameters, *scalars, table], global_step, None)

    def add_video(
        self, tag: str, vid_tensor: object, global_step: Step = None, fps: float = 4, walltime: float | None = None
    ) -> None:
        """Takes the axes NTCHW, and sends a GIF."""
        gif, width, height = _images.gif(_checks.tag(tag), vid_tensor, fps)
        self._send([_plugins.video(tag, gif, height=height, width=width)], global_step, walltime)

    def add_audio(
        self,
        tag: str,
        snd_tensor: object,
        global_step: Step = None,
        sample_rate: int = 44100,
        walltime: float | None = None,
    ) -> None:
        item = _plugins.capture(_checks.tag(tag), "audio", "add_audio", tag, snd_tensor, None, sample_rate)
        self._send([item], global_step, walltime)

    def add_mesh(
        self,
        tag: str,
        vertices: object,
        colors: object = None,
        faces: object = None,
        config_dict: Mapping[str, object] | None = None,
        global_step: Step = None,
        walltime: float | None = None,
    ) -> None:
        item = _plugins.capture(_checks.tag(tag), "mesh", "add_mesh", tag, vertices, colors, faces, config_dict)
        self._send([item], global_step, walltime)

    def add_embedding(
        self,
        mat: object,
        metadata: object = None,
        label_img: object = None,
        global_step: Step = None,
        tag: str = "default",
        metadata_header: Sequence[str] | None = None,
    ) -> None:
        step = _checks.step(_checks.tag(tag), global_step)
        arguments = mat, metadata, label_img, step, safe_name(tag), metadata_header
        self._send([_plugins.capture(tag, "embedding", "add_embedding", *arguments)], step, None)

    def add_pr_curve(
        self,
        tag: str,
        labels: object,
        predictions: object,
        global_step: Step = None,
        num_thresholds: int = 127,
        weights: object = None,
        walltime: float | None = None,
    ) -> None:
        arguments = tag, labels, predictions, None, num_thresholds, weights
        self._send([_plugins.capture(_checks.tag(tag), "pr_curve", "add_pr_curve", *arguments)], global_step, walltime)

    def add_pr_curve_raw(
        self,
        tag: str,
        true_positive_counts: object,
        false_positive_counts: object,
        true_negative_counts: object,
        false_negative_counts: object,
        precision: object,
        recall: object,
        global_step: Step = None,
        num_thresholds: int = 127,
        weights: object = None,
        walltime: float | None = None,
    ) -> None:
        counts = true_positive_counts, false_positive_counts, true_negative_counts, false_negative_counts
        arguments = tag, *counts, precision, recall, None, num_thresholds, weights
        item = _plugins.capture(_checks.tag(tag), "pr_curve", "add_pr_curve_raw", *arguments)
        self._send([item], global_step, walltime)

    def add_graph(
        self, model: object, input_to_model: object = None, verbose: bool = False, use_strict_trace: bool = True
    ) -> None:
        self._send([_plugins.capture("graph", "graph", "add_graph", model, input_to_model, verbose, use_strict_trace)])

    def add_onnx_graph(self, prototxt: object) -> None:
        self._send([_plugins.capture("graph", "graph", "add_onnx_graph", prototxt)])

    def add_custom_scalars(self, layout: Mapping[str, Mapping[str, Sequence[object]]]) -> None:
        self._send([_plugins.capture("layout", "layout", "add_custom_scalars", layout)])

    def add_custom_scalars_multilinechart(
        self, tags: Sequence[str], category: str = "default", title: str = "untitled"
    ) -> None:
        self.add_custom_scalars({category: {title: ["Multiline", tags]}})

    def add_custom_scalars_marginchart(
        self, tags: Sequence[str], category: str = "default", title: str = "untitled"
    ) -> None:
        self.add_custom_scalars({category: {title: ["Margin", tags]}})

    def _send(self, items: list[Item], step: Step = None, walltime: float | None = None) -> None:
        tag = items[-1].tag
        _sending.send(self._route, items, _checks.step(tag, step), _checks.walltime(tag, walltime), self._log_dir_label)

    def flush(self) -> None:
        """Returns at once: a writer has no buffer."""

    def close(self) -> None:
        """Does nothing. The writer may be used again."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
