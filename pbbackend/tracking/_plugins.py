"""The points that only TensorBoard shows, such as audio and graphs.

Torch's own writer makes them, in a temporary folder. A point's file is a safetensors file that holds what it wrote, as
arrays of bytes: each event under its number, and an embedding's files under their paths.
"""

import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from pbbackend._util.extras import require
from pbbackend.tracking._items import Item, within_limit


class Content(NamedTuple):
    events: list[bytes]
    files: dict[str, bytes]  # By their paths within a TensorBoard run.


def capture(tag: str, kind: str, method: str, *arguments: object) -> Item:
    """Calls a method of torch's SummaryWriter. Raises what that raises, or ConfigError if TensorBoard is missing."""
    loader = require("tensorboard.backend.event_processing.event_file_loader", extra="tensorboard").RawEventFileLoader
    board = require("torch.utils.tensorboard", extra="tensorboard")
    content = Content([], {})
    with tempfile.TemporaryDirectory() as folder:
        with board.SummaryWriter(folder) as writer:
            getattr(writer, method)(*arguments)
        for file in sorted(filter(Path.is_file, Path(folder).rglob("*"))):
            if file.name.startswith("events.out.tfevents."):
                content.events.extend(list(loader(str(file)).Load())[1:])  # The first is the file's header.
            else:
                content.files[str(file.relative_to(folder))] = file.read_bytes()
    return _item(tag, kind, content)


def video(tag: str, gif: bytes, *, height: int, width: int) -> Item:
    """Torch's writer would need moviepy, and writes nothing without it."""
    event = require("tensorboard.compat.proto.event_pb2", extra="tensorboard").Event()
    image = event.summary.value.add(tag=tag).image
    image.height, image.width, image.colorspace, image.encoded_image_string = height, width, 3, gif
    return _item(tag, "video", Content([event.SerializeToString()], {}))


def _item(tag: str, kind: str, content: Content) -> Item:
    import numpy as np
    import safetensors.numpy

    named = {str(number): event for number, event in enumerate(content.events)} | content.files
    arrays: dict[str, Any] = {name: np.frombuffer(data, np.uint8) for name, data in named.items()}
    return Item(tag, kind, within_limit(tag, safetensors.numpy.save(arrays)))


def read(file: bytes) -> Content:
    """Raises ValueError for a path that leads out of the run."""
    import safetensors.numpy

    named = {name: array.tobytes() for name, array in safetensors.numpy.load(file).items()}
    files = {name: data for name, data in named.items() if not name.isdecimal()}
    for name in files:
        if name.startswith("/") or ".." in name.split("/"):
            raise ValueError(f"it names the file {name!r}, which is outside the run")
    return Content([named[str(number)] for number in range(len(named) - len(files))], files)
