"""Image files, and folders that have a folder of them for each class."""

import contextlib
import io
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pbbackend._util.wording import counted, listed, show
from pbbackend.data import _limits
from pbbackend.data._arrays import Array, RawData
from pbbackend.data._errors import data_error, format_shape
from pbbackend.data._kinds import files_in, is_image, part_named
from pbbackend.data._settings import Settings
from pbbackend.errors import DataError

if TYPE_CHECKING:
    from PIL import Image

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B")
_SUGGESTED_SIDE = 64


class ImageFile(NamedTuple):
    name: object
    content: Path | io.BytesIO


def read_image_folder(folder: Path, settings: Settings) -> RawData:
    """It has a folder for each class, or folders such as train/ and test/ that do."""
    by_part: dict[str, list[tuple[str, Path]]] = {}
    files = files_in(folder)
    images = [path.relative_to(folder) for path in files if is_image(path)]
    has_parts = any(len(path.parts) > 2 and part_named(path.parts[0]) == "train" for path in images)
    unused = [str(path.relative_to(folder)) for path in files if not is_image(path)]
    outside = []
    for path in images:
        part = part_named(path.parts[0]) if has_parts else "train"
        if part is None or len(path.parts) < 2 + has_parts:
            outside.append(str(path))
        else:
            by_part.setdefault(part, []).append((path.parts[has_parts], folder / path))
    names = sorted({name for name, _ in by_part.get("train", ())})
    if not names or (not has_parts and all(map(part_named, names))):
        raise data_error(folder, "its images are not in a folder for each class, such as cat/1.png or train/cat/1.png")
    numbers = {name: number for number, name in enumerate(names)}
    for part, found in by_part.items():
        if unknown := next((name for name, _ in found if name not in numbers), None):
            raise data_error(folder, f"the {part} part has the class {show(unknown)}, but the training part has not")
    x = read_images([ImageFile(path, path) for found in by_part.values() for _, path in found], settings)
    xs = np.split(x, np.cumsum(list(map(len, by_part.values())))[:-1])
    ys = [np.array([numbers[name] for name, _ in found]) for found in by_part.values()]
    parts: Mapping[str, tuple[Array, Array]] = dict(zip(by_part, zip(xs, ys, strict=True), strict=True))
    notes = [f"read {folder}: {counted(len(x), 'image')} of {format_shape(x.shape[1:])}, which are divided by 255"]
    notes += [f"label: the folder, with the classes {listed(names)}"]
    notes += [f"left out: {listed(unused)} (not images)"] if unused else []
    return RawData(
        parts["train"],
        parts.get("test"),
        validation=parts.get("validation"),
        scale=255.0,
        classes=len(names),
        class_names=tuple(names),
        notes=tuple(notes),
        warnings=(f"left out {listed(outside)}: in no folder of a class",) if outside else (),
    )


def read_images(files: Sequence[ImageFile], settings: Settings) -> Array:
    """Bytes of N x C x H x W, with one channel if all are grey and else three. The size is checked from the headers."""
    from PIL import ExifTags, Image, ImageOps

    sizes, is_grey = [], True
    for file in files:
        with _opened(file) as image:
            # A PNG's orientation may follow its pixels, so asking for it would decode them.
            is_turned = image.format != "PNG" and image.getexif().get(ExifTags.Base.Orientation, 1) > 4
            sizes.append(image.size if is_turned else image.size[::-1])
            is_grey = is_grey and image.mode in _GREY_MODES
    height, width = size = settings.image_size or Counter(sizes).most_common(1)[0][0]
    if settings.image_size is None and (odd := next((at for at, each in enumerate(sizes) if each != size), -1)) >= 0:
        found = f"it is {format_shape(sizes[odd])} pixels, but {files[sizes.index(size)].name} is {format_shape(size)}"
        raise data_error(files[odd].name, f"{found}; to resize all, set data.image_size = {_suggested(size)}")
    shape = len(files), 1 if is_grey else 3, height, width
    try:
        _limits.check_array(files[0].name, f"with the other {len(files) - 1:,} images, it", shape, 1)
    except DataError as error:
        side = min(_SUGGESTED_SIDE, math.isqrt(_limits.ARRAY_BYTES // (shape[0] * shape[1])))
        raise DataError(f"{error}; to shrink all, set data.image_size = {_suggested(size, side)}") from None
    x = np.empty(shape, np.uint8)
    for file, out in zip(files, x, strict=True):
        with _opened(file) as opened:
            image = opened if opened.format == "PNG" else ImageOps.exif_transpose(opened) or opened
            if image.mode == "F":
                raise data_error(file.name, "its pixels are floats; save the images as arrays in an .npz")
            if image.mode.startswith("I"):  # Pillow would clip 16 bits, and not scale them.
                image = Image.fromarray((np.asarray(image).clip(0, 0xFFFF) >> 8).astype(np.uint8))
            image = (image.convert("RGBA") if image.mode == "P" else image).convert("L" if is_grey else "RGB")
            pixels = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
            out[:] = pixels if is_grey else pixels.transpose(2, 0, 1)
    return x


def _suggested(size: tuple[int, int], longest: int = _SUGGESTED_SIDE) -> list[int]:
    return [max(round(side * min(longest / max(size), 1)), 1) for side in size]


@contextlib.contextmanager
def _opened(file: ImageFile) -> Iterator["Image.Image"]:
    from PIL import Image, UnidentifiedImageError

    try:
        with Image.open(file.content, formats=_FORMATS) as image:
            yield image
    except UnidentifiedImageError:
        raise data_error(file.name, "it is not an image, or a damaged one") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        if isinstance(error, DataError):
            raise
        raise data_error(file.name, f"cannot read the image: {error}") from None
