"""The base of every section, and the flat view of a model's keys that the rest of the package works from."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BaseModel, ConfigDict
from pydantic.fields import FieldInfo


class Section(BaseModel):
    """A table of settings. A field whose type is another Section is a nested table."""

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", allow_inf_nan=False, hide_input_in_errors=True)


class FreeKeys:
    """Marks the type of a setting that is a table whose keys the user chooses."""


@dataclass(frozen=True)
class Key:
    """One setting or section, under the dotted name that a user writes."""

    name: str
    field: FieldInfo

    @property
    def section(self) -> type[Section] | None:
        """The model of the table that this key holds, or None for a plain setting."""
        return next((part for part in self.parts() if isinstance(part, type) and issubclass(part, Section)), None)

    @property
    def choices(self) -> list[str]:
        return [str(choice) for part in self.parts() if get_origin(part) is Literal for choice in get_args(part)]

    @property
    def builtins(self) -> list[str]:
        """The words that a setting takes in place of a path or of code."""
        return [builtin for part in self.parts() for builtin in getattr(part, "builtins", ())]

    @property
    def is_text(self) -> bool:
        return any(part is str for part in self.parts()) or bool(self.choices)

    @property
    def has_free_keys(self) -> bool:
        return any(isinstance(part, type) and issubclass(part, FreeKeys) for part in self.parts())

    @property
    def item_parts(self) -> list[Any]:
        """As `parts`, for the items of a list; empty for any other setting."""
        return [item for part in self.parts() if get_origin(part) is tuple for item in _flatten(get_args(part)[0])]

    def parts(self) -> Iterator[Any]:
        """Yield each alternative of the field's type and each of its `Annotated` markers."""
        yield from self.field.metadata
        yield from _flatten(self.field.annotation)


def _flatten(annotation: Any) -> Iterator[Any]:
    arguments = get_args(annotation)
    if get_origin(annotation) is Annotated or type(None) in arguments:
        for argument in arguments:
            yield from _flatten(argument)
    else:
        yield annotation


@cache
def keys_of(model: type[Section], prefix: str = "") -> dict[str, Key]:
    """Every section and setting under `model`, by dotted name, in the order of declaration."""
    keys = {}
    for attribute, field in model.model_fields.items():
        key = Key(prefix + (field.alias or attribute), field)
        keys[key.name] = key
        if key.section:
            keys.update(keys_of(key.section, f"{key.name}."))
    return keys
