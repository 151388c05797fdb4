"""How a source is to be read."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, Self

from pbbackend.config import Config
from pbbackend.data._errors import data_error

_TEXT_KEYS = ("encoding", "separator")
_SHEET_KEYS = ("sheet",)
_GRID_KEYS = ("header",)
_COLUMN_KEYS = ("label", "client", "ignore", "categories", "numbers", "missing", "decimal")
_IMAGE_KEYS = ("image_size",)
_ARRAY_KEYS = ("channels_last",)
READING_KEYS = (*_COLUMN_KEYS, *_TEXT_KEYS, *_SHEET_KEYS, *_GRID_KEYS, *_IMAGE_KEYS, *_ARRAY_KEYS)
_FOR_WHAT = {
    "a table has columns": _COLUMN_KEYS,
    "a table in a text file has one": _TEXT_KEYS,
    "a workbook has sheets": _SHEET_KEYS,
    "a text file or a workbook has lines": _GRID_KEYS,
    "image files are resized": _IMAGE_KEYS,
    "the arrays of a file are rearranged": _ARRAY_KEYS,
}
# The keys that each kind of source uses.
USED_BY = {
    "text": {*_COLUMN_KEYS, *_GRID_KEYS, *_TEXT_KEYS},
    "workbook": {*_COLUMN_KEYS, *_GRID_KEYS, *_SHEET_KEYS},
    "typed table": {*_COLUMN_KEYS, *_IMAGE_KEYS, *_ARRAY_KEYS},
    "images": {*_IMAGE_KEYS},
    "arrays": {*_ARRAY_KEYS},
    "other": set[str](),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The first fields are the config's `data` keys. The others say what the run will do with the data."""

    seed: int
    test_share: float
    validation_share: float = 0.0
    label: str | None = None
    client: str | None = None
    ignore: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()
    numbers: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    encoding: str | None = None
    separator: str | None = None
    decimal: str | None = None
    header: int | None = None
    sheet: str | None = None
    image_size: tuple[int, int] | None = None
    channels_last: bool | None = None
    scale: float | None = None

    target: Literal["classes", "quantity"] | None = None  # What the loss needs, if that is known.
    builtin_model: str | None = None
    keeps_float64: bool = False  # The model may take it, which is known only once that is built.
    may_have_new_labels: bool = False  # Some of the first weights are not loaded, and they may be the output layer.
    is_first_release: bool = False  # Read as 0.1.0 did, for a run that it began.

    @classmethod
    def of(cls, config: Config, **others: Any) -> Self:
        return cls(**{key: getattr(config.data, key) for key in (*READING_KEYS, "test_share", "scale")} | others)

    def refuse_unused(self, where: object, kinds: Iterable[str]) -> None:
        """Raises if a key is set that none of these kinds of source uses."""
        if self.is_first_release:  # It ignored them for a source that is code, and a resume cannot unset them.
            return
        used = set[str]().union(*(USED_BY[kind] for kind in kinds))
        for why, keys in _FOR_WHAT.items():
            for key in keys:
                if key not in used and getattr(self, key) not in (None, ()):
                    raise data_error(where, f"data.{key} is set, but only {why}")
