"""Points as the bytes of a TensorBoard event file. The same points always give the same bytes."""

import io
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pbbackend._util.extras import require
from pbbackend.tracking import _plugins
from pbbackend.tracking._lines import PLUGIN_TYPES, Point
from pbbackend.tracking._receiver import as_text

# TensorBoard files these under their bare tag, and cannot read a tag that holds two kinds.
TYPES_SHARING_NAMES = frozenset({"scalar", "image", "histogram", "tensor", "audio", "pr_curve", "video"})

_TEXT_TAGS = {"text": "{}/text_summary", "parameter": "parameters/{}", "tag": "tags/{}"}


class Encoder:
    """Raises ConfigError if TensorBoard is not installed."""

    def __init__(self) -> None:
        self._event = require("tensorboard.compat.proto.event_pb2", extra="tensorboard").Event
        self._tensor = require("tensorboard.util.tensor_util", extra="tensorboard").make_tensor_proto
        self._records = require("tensorboard.summary.writer.record_writer", extra="tensorboard").RecordWriter

    def header(self, time: float) -> bytes:
        return self._as_records([self._event(wall_time=time, file_version="brain.Event:2")])

    def encode(self, points: Iterable[Point]) -> bytes:
        """The value of an image or tensor is its file, or that file's bytes."""
        return self._as_records(event for point in points for event in self._as_events(point))

    def _as_records(self, events: Iterable[Any]) -> bytes:
        framed = io.BytesIO()
        records = self._records(framed)
        for event in events:
            records.write(event.SerializeToString(deterministic=True))
        return framed.getvalue()

    def _as_events(self, point: Point) -> Iterator[Any]:
        if point.type not in PLUGIN_TYPES:
            yield self._as_event(point)
            return
        for event in map(self._event.FromString, _plugins.read(point.value.read_bytes()).events):
            event.wall_time, event.step = point.time, point.step
            if point.type in TYPES_SHARING_NAMES:
                event.summary.value[0].tag = point.tag
            yield event

    def _as_event(self, point: Point) -> Any:
        event = self._event(wall_time=point.time, step=point.step or 0)
        value = event.summary.value.add(tag=_TEXT_TAGS.get(point.type, "{}").format(point.tag))
        data: Any = point.value.read_bytes() if isinstance(point.value, Path) else point.value
        if point.type == "scalar":
            value.simple_value = data
        elif point.type == "image":
            _set_image(value.image, data)
        elif point.type == "histogram":
            _set_histogram(value.histo, data)
        elif point.type == "tensor":
            value.metadata.plugin_data.plugin_name = "tensor"
            value.tensor.CopyFrom(self._tensor(_array(data)))
        else:
            value.metadata.plugin_data.plugin_name = "text"
            value.tensor.CopyFrom(self._tensor([as_text(data).encode()]))
        return event


def _array(npy: bytes) -> Any:
    import numpy as np

    array = np.load(io.BytesIO(npy), allow_pickle=False)
    return array.astype(np.float32) if array.dtype == np.float16 else array


def _set_image(image: Any, png: bytes) -> None:
    from PIL.PngImagePlugin import PngImageFile

    with PngImageFile(io.BytesIO(png)) as opened:  # Reads only the header, and unlike Image.open has no size limit.
        image.width, image.height = opened.size
        image.colorspace = len(opened.getbands())
    image.encoded_image_string = png


def _set_histogram(histogram: Any, data: dict[str, Any]) -> None:
    histogram.min, histogram.max, histogram.num = data["min"], data["max"], sum(data["counts"])
    histogram.sum, histogram.sum_squares = data["sum"], data["sum_squares"]
    histogram.bucket_limit.extend(data["edges"])  # Right edges, so an empty bucket carries the first left edge.
    histogram.bucket.extend([0, *data["counts"]])
