"""Logged images: a few steps of a few series, made small enough to put in the page."""

import io
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from pbbackend._util.wording import counted
from pbbackend.tracking import Point
from pbbackend.tracking.reader import Reader

_MAX_TAGS = 12
_MAX_SITES = 4  # Of one tag, beside the server.
_MAX_STEPS = 4
_MAX_SIDE = 480
_MAX_BYTES = 3 << 20


class Picture(NamedTuple):
    step: int | None
    png: bytes
    width: int
    height: int


class Series(NamedTuple):
    tag: str
    site: str
    pictures: tuple[Picture, ...]


class Gallery(NamedTuple):
    series: tuple[Series, ...] = ()
    logged: int = 0

    @property
    def shown(self) -> int:
        return sum(len(series.pictures) for series in self.series)


class _Steps:
    """Evenly spaced points of a series of any length, with its first and its last."""

    def __init__(self) -> None:
        self._kept: list[Point] = []
        self._seen, self._stride = 0, 1

    def add(self, point: Point) -> None:
        if self._seen % self._stride == 0:
            self._kept.append(point)
        if len(self._kept) > 8 * _MAX_STEPS:
            self._kept, self._stride = self._kept[::2], 2 * self._stride
        self._seen, self._last = self._seen + 1, point

    def chosen(self) -> list[Point]:
        points = self._kept if self._kept[-1] is self._last else [*self._kept, self._last]
        places = {round(turn * (len(points) - 1) / (_MAX_STEPS - 1)) for turn in range(_MAX_STEPS)}
        return [points[place] for place in sorted(places)]


def read_gallery(path: Path, notes: list[str], on_other: Callable[[Point], None], *, loads: bool) -> Gallery:
    """`on_other` gets each point that is no image, so that the file is read once. Without `loads`, only counts."""
    logged = 0
    tags: dict[str, dict[str, _Steps]] = {}
    reader = Reader(path, lambda _: notes.append(f"Left out damaged lines of {path.name}."))
    while (points := reader.read()) is not None:
        for point in points:
            if point.type != "image":
                on_other(point)
                continue
            logged += 1
            if point.tag in tags or len(tags) < _MAX_TAGS:
                sites = tags.setdefault(point.tag, {})
                if point.site in sites or point.client is None or len(sites) < _MAX_SITES:
                    sites.setdefault(point.site, _Steps()).add(point)
    return Gallery(_load(tags, path.parent, notes) if loads else (), logged)


def _load(tags: dict[str, dict[str, _Steps]], folder: Path, notes: list[str]) -> tuple[Series, ...]:
    series = []
    unusable, room_bytes = 0, _MAX_BYTES
    for tag, sites in tags.items():
        for site, steps in sites.items():
            pictures = []
            for point in steps.chosen():
                if room_bytes <= 0:
                    break
                if (picture := _picture(point, folder)) is None:
                    unusable += 1
                else:
                    pictures.append(picture)
                    room_bytes -= len(picture.png)
            if pictures:
                series.append(Series(tag, site, tuple(pictures)))
    if unusable:
        notes.append(f"Left out {counted(unusable, 'image')}: missing, damaged, too large or outside the run's folder.")
    return tuple(series)


def _picture(point: Point, folder: Path) -> Picture | None:
    """Only the pixels are copied, and only from inside the folder: a link could bring in any file of the reader's."""
    path = Path(os.path.realpath(point.value))
    if not path.is_relative_to(os.path.realpath(folder)) or not os.path.isfile(path):
        return None
    try:
        with warnings.catch_warnings(action="error"), Image.open(path, formats=["PNG"]) as opened:
            image = opened.convert(opened.mode if opened.mode in ("L", "RGB") else "RGBA")
    except (OSError, ValueError, SyntaxError, Warning, Image.DecompressionBombError):
        return None
    image.thumbnail((_MAX_SIDE, _MAX_SIDE))
    image.info.clear()
    image.save(encoded := io.BytesIO(), "PNG")
    return Picture(point.step, encoded.getvalue(), *image.size)
