"""An image, or a batch of them, as one PNG. Also figures, boxes and videos."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pbbackend._util.lazy_types import is_instance
from pbbackend.errors import BadType, BadValue
from pbbackend.tracking import _checks

if TYPE_CHECKING:
    from pbbackend.tracking._checks import Array

_MAX_COLUMNS = 8


def png(tag: str, value: object, dataformats: str | None) -> bytes:
    """With no `dataformats`, the axes are the last ones of NCHW."""
    from PIL import Image

    batch = _as_nhwc(tag, _checks.array(tag, value), dataformats)
    encoded = io.BytesIO()
    Image.fromarray(_grid(_as_bytes(batch))).save(encoded, "PNG", compress_level=1)
    return encoded.getvalue()


def of_figure(tag: str, figure: Any) -> Array:
    """The pixels of a figure of matplotlib's, as HWC."""
    if not is_instance(figure, "matplotlib.figure", "Figure"):
        raise BadType(f"{tag!r}: expected a figure of matplotlib's, not {type(figure).__name__}")
    import numpy as np
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    own_canvas = figure.canvas
    try:
        canvas: Any = FigureCanvasAgg(figure)
        canvas.draw()
        return np.array(canvas.buffer_rgba())[..., :3]
    finally:
        figure.set_canvas(own_canvas)


def with_boxes(
    tag: str, value: object, dataformats: str, *, boxes: object, labels: Sequence[str] | None, rescale: float
) -> Array:
    """The image as HWC. A box is left, top, right and bottom."""
    import numpy as np
    from PIL import Image, ImageDraw

    corners = _checks.array(tag, boxes)
    if corners.size and (corners.ndim != 2 or corners.shape[1] != 4):
        raise BadValue(f"{tag!r}: the boxes have the shape {corners.shape}, but each must be a row of 4 numbers")
    if labels is not None and len(labels) != len(corners):
        raise BadValue(f"{tag!r}: there are {len(corners)} boxes, but {len(labels)} labels")
    image = Image.fromarray(_grid(_as_bytes(_as_nhwc(tag, _checks.array(tag, value), dataformats))))
    draw = ImageDraw.Draw(image)
    for number, (left, top, right, bottom) in enumerate(corners.reshape(-1, 4).tolist()):
        draw.line([(left, top), (right, top), (right, bottom), (left, bottom), (left, top)], fill="red", width=2)
        if labels is not None:
            draw.text((left + 3, top + 2), str(labels[number]), fill="red")
    return np.asarray(image.resize((int(image.width * rescale), int(image.height * rescale))))


def gif(tag: str, value: object, fps: float) -> tuple[bytes, int, int]:
    """A batch of videos as one GIF, with its width and height."""
    from PIL import Image

    videos = _checks.array(tag, value)
    if videos.ndim != 5 or not videos.size:
        raise BadValue(f"{tag!r}: shape {videos.shape} is not a video in the format NTCHW")
    if not fps > 0:
        raise BadValue(f"{tag!r}: fps is {fps}, but must be above 0")
    first, *rest = (Image.fromarray(_grid(_as_nhwc(tag, batch, "NCHW"))) for batch in _as_bytes(videos).swapaxes(0, 1))
    encoded = io.BytesIO()
    first.save(encoded, "GIF", save_all=True, append_images=rest, duration=1000 / fps, loop=0)
    return encoded.getvalue(), first.width, first.height


def _as_nhwc(tag: str, values: Array, dataformats: str | None) -> Array:
    shape = values.shape
    if dataformats is None:
        dataformats = "NCHW"[-max(values.ndim, 2) :]
    axes = str(dataformats).upper()
    if len(set(axes)) != len(axes) or not set("HW") <= set(axes) <= set("NCHW"):
        raise BadValue(f"{tag!r}: dataformats is {dataformats!r}, but must be like HW, CHW, HWC, NCHW or NHWC")
    if values.ndim == 2 and "N" not in axes:
        axes = axes.replace("C", "")
    if values.ndim != len(axes) or not values.size:
        raise BadValue(f"{tag!r}: shape {shape} is not an image in the format {axes}")
    for missing in sorted(set("NC") - set(axes)):
        values, axes = values[None], missing + axes
    values = values.transpose([axes.index(axis) for axis in "NHWC"])
    if values.shape[3] not in (1, 3, 4):
        raise BadValue(
            f"{tag!r}: shape {shape} as {dataformats} has {values.shape[3]} channels, but an image has 1, 3 or 4"
        )
    return values


def _as_bytes(values: Array) -> Array:
    """Values in 0..1 are multiplied by 255, and others stretched. NaN and infinities play no part in that choice."""
    import numpy as np

    if values.dtype == np.uint8:
        return values
    values = values.astype(np.float32 if values.dtype.itemsize < 4 or values.dtype == np.float32 else np.float64)
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    if (low < 0 or high > 1) and high / 2 > low / 2:
        values = (values.astype(np.float64) / 2 - low / 2) / (high / 2 - low / 2)  # Halved, so that none overflows.
    return np.asarray(np.nan_to_num(values).clip(0, 1) * 255, np.uint8)


def _grid(batch: Array) -> Array:
    import numpy as np

    count, height, width, channels = batch.shape
    columns = min(count, _MAX_COLUMNS)
    rows = -(-count // columns)
    cells = np.zeros((rows * columns, height, width, max(channels, 3)), np.uint8)
    cells[:count] = batch
    return cells.reshape(rows, columns, height, width, -1).swapaxes(1, 2).reshape(rows * height, columns * width, -1)
