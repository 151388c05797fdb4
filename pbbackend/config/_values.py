"""The kinds of value that keys share. Lists are held as tuples and tables as `Table`, so that none can change."""

import json
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, GetCoreSchemaHandler
from pydantic_core import CoreSchema, core_schema

from pbbackend._util.nested_passwords import without_passwords
from pbbackend._util.wording import show
from pbbackend.config._schema import FreeKeys
from pbbackend.config.paths import Code, FileOrFolder

MOST_SAMPLES = 50_000_000


class Table(Mapping[str, Any], FreeKeys):
    """Keyword arguments for a user's code. Each look-up gives a copy, which the code is free to change."""

    has_arguments = True  # So each key must be a name in Python.

    def __init__(self, values: Mapping[str, Any] | None = None) -> None:
        self._texts = {name: json.dumps(value, allow_nan=False) for name, value in (values or {}).items()}

    def __getitem__(self, name: str) -> Any:
        return json.loads(self._texts[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._texts)

    def __len__(self) -> int:
        return len(self._texts)

    def __hash__(self) -> int:
        return hash(frozenset(self._texts))

    def __repr__(self) -> str:
        return repr(dict(self.without_secrets()))

    def without_secrets(self) -> Self:
        return type(self)(without_passwords(dict(self)))

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        as_dict = core_schema.plain_serializer_function_ser_schema(dict)
        return core_schema.no_info_plain_validator_function(cls._validate, serialization=as_dict)

    @classmethod
    def _validate(cls, given: object) -> "Table":
        if not isinstance(given, Mapping):
            raise ValueError(f"is {show(given)}, but must be a table of keyword arguments")
        for name, value in given.items():
            if not isinstance(name, str) or (cls.has_arguments and not name.isidentifier()):
                raise ValueError(f"has the key {show(name)}, which cannot be the name of an argument")
            if not _is_plain(value):
                raise ValueError(
                    f"has {name} = {show(value)}, but can hold only text, finite numbers, true, false, lists and tables"
                )
        return cls(given)


def _is_plain(value: object) -> bool:
    """Whether JSON holds the value as it is; it would turn the key 1 into "1"."""
    if isinstance(value, dict):
        return all(isinstance(name, str) and _is_plain(item) for name, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    if isinstance(value, float):
        return abs(value) < float("inf")
    return value is None or isinstance(value, str | int)


def _as_tuple(value: object) -> object:
    return tuple(value) if isinstance(value, list) else value


def _as_range(value: object) -> object:
    match value:
        case [int(low), int(high)] if 1 <= low <= high <= MOST_SAMPLES and bool not in (type(low), type(high)):
            return low, high
    raise ValueError(
        f"is {show(value)}, but must be [min, max], whole numbers with 1 <= min <= max <= {MOST_SAMPLES:,}"
    )


def _as_text(value: object) -> object:
    return str(value) if type(value) is int else value


def _as_cell(value: object) -> object:
    return str(value) if type(value) in (int, float) else value


def _as_line(value: object) -> object:
    return int(value) if isinstance(value, bool) else value


def _check_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f"is {show(name)}, but must be the name of an encoding, such as cp1252") from None
    return name


def _check_separator(text: str) -> str:
    text = "\t" if text in ("\\t", "tab") else text
    if len(text) != 1 or not text.isascii() or text.isalnum() or text in '"\r\n\0':
        raise ValueError(f'is {show(text)}, but must be one sign, such as ";", "\\t" or " "')
    return text


def _as_image_size(value: object) -> object:
    match [value, value] if isinstance(value, int) else value:
        case [int(height), int(width)] if min(height, width) >= 1 and bool not in (type(height), type(width)):
            return height, width
    raise ValueError(f"is {show(value)}, but must be [height, width] in pixels, or one number for both")


Name = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NotNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
CountRange = Annotated[tuple[int, int], BeforeValidator(_as_range)]
Column = Annotated[Name, BeforeValidator(_as_text)]
Columns = Annotated[tuple[Column, ...], BeforeValidator(_as_tuple)]
Cells = Annotated[tuple[Annotated[str, BeforeValidator(_as_cell)], ...], BeforeValidator(_as_tuple)]
Encoding = Annotated[Name, AfterValidator(_check_encoding)]
Separator = Annotated[str, AfterValidator(_check_separator)]
HeaderLine = Annotated[int, Field(ge=0), BeforeValidator(_as_line)]
ImageSize = Annotated[tuple[int, int], BeforeValidator(_as_image_size)]
Patterns = Annotated[tuple[Name, ...], BeforeValidator(_as_tuple)]
Callbacks = Annotated[tuple[Annotated[str, Code(example="MyCallback")], ...], BeforeValidator(_as_tuple)]
Paths = Annotated[tuple[Annotated[str, FileOrFolder()], ...], BeforeValidator(_as_tuple)]
