"""Settings that name a folder or a class: `Annotated` markers that make the path absolute and check that it exists."""

import os
import re
import stat
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import GetCoreSchemaHandler
from pydantic_core import CoreSchema, core_schema

from pbbackend._util.wording import match_name, show, suggestion
from pbbackend.config._schema import Key

ALREADY_CHECKED = {"paths": "checked"}  # A validation context.


def passed_marker(description: str) -> str:
    """Stands in a run's config.json for a part that was passed in Python. With no colon, it cannot look like code."""
    return f"<passed {description.replace(':', ';')}>"


FROM_FLOWER = passed_marker("by the Flower clients")  # For the data and the model that they bring.


def is_passed_marker(value: object) -> bool:
    return isinstance(value, str) and value.startswith("<passed ") and value.endswith(">")


@dataclass(frozen=True, kw_only=True)
class PathRule(ABC):
    """Marks a text setting that is either one of `builtins` or holds a path."""

    builtins: tuple[str, ...] = ()

    @abstractmethod
    def anchor(self, value: str, base: Path) -> str:
        """Return `value` with its path, if it has one, made absolute from `base`. Checks nothing."""

    @abstractmethod
    def check(self, value: str) -> None:
        """Raise ValueError if the anchored `value` cannot be used."""

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.with_info_before_validator_function(self._validate, handler(source))

    def _validate(self, value: object, info: core_schema.ValidationInfo) -> object:
        if info.context == ALREADY_CHECKED or is_passed_marker(value):
            return value
        if isinstance(value, os.PathLike):
            value = os.path.join(os.curdir, os.path.expanduser(value))  # Path("digits") means the folder.
        if not isinstance(value, str) or value in self.builtins:
            return value
        if not value:
            raise ValueError("is empty")
        value = self.anchor(value, Path())
        self.check(value)
        return value


@dataclass(frozen=True, kw_only=True)
class Code(PathRule):
    """Text of the form "file.py:Name" or "package.module:Name". Nothing is imported to check it."""

    example: str

    def anchor(self, value: str, base: Path) -> str:
        where, _, name = value.rpartition(":")
        return f"{_absolute(where, base)}:{name}" if where.lower().endswith(".py") else value

    def check(self, value: str) -> None:
        where, _, name = value.rpartition(":")
        if name.isidentifier() and where.endswith(".py"):
            if stat.S_ISDIR(_require(where).st_mode):
                raise ValueError(f"names {where}, which is not a file")
        elif not all(word.isidentifier() for word in (*where.split("."), name)):
            forms = ", ".join(show(form) for form in (*self.builtins, f"file.py:{self.example}"))
            raise ValueError(
                f'is {show(value)}, but must be {forms} or "package.module:{self.example}"'
                + suggestion(value, self.builtins)
            )


@dataclass(frozen=True, kw_only=True)
class Source(PathRule):
    """A file, a folder or code."""

    def anchor(self, value: str, base: Path) -> str:
        if names_code(value):
            return _FUNCTION.anchor(value, base)
        return _absolute(value, base) if value and value not in self.builtins else value

    def check(self, value: str) -> None:
        if names_code(value):
            _FUNCTION.check(value)
        elif value.endswith(".py"):
            raise ValueError(f'names {value}, but not a function in it; write "{os.path.basename(value)}:my_data"')
        else:
            _require(value, also_meant=self.builtins)


@dataclass(frozen=True, kw_only=True)
class FileOrFolder(PathRule):
    def anchor(self, value: str, base: Path) -> str:
        return _absolute(value, base) if value else value

    def check(self, value: str) -> None:
        _require(value)


_FUNCTION = Code(example="my_data")


def names_code(source: str) -> bool:
    """Whether a data source is code. A folder with a colon in its name is told apart by a slash."""
    where, _, name = source.rpartition(":")
    return where.lower().endswith(".py") or all(word.isidentifier() for word in (*where.split("."), name))


def anchor_paths(values: dict[str, Any], keys: dict[str, Key], base: Path, *, prefix: str = "") -> None:
    """Rewrite, in place, every relative path in `values` as one under `base`."""
    for name, value in values.items():
        if not (key := keys.get(prefix + name)):
            continue
        if isinstance(value, dict):
            anchor_paths(value, keys, base, prefix=f"{key.name}.")
        elif isinstance(value, str) and not is_passed_marker(value):
            for rule in key.parts():
                if isinstance(rule, PathRule):
                    values[name] = rule.anchor(value, base)
        elif isinstance(value, list):
            for rule in key.item_parts:
                if isinstance(rule, PathRule):
                    values[name] = [rule.anchor(item, base) if isinstance(item, str) else item for item in value]


def locate(path: Path) -> Path:
    """If `path` does not exist, the one that Windows or macOS would open for it, or else `path` itself.

    They ignore letter case and how an accent is stored, and Windows takes a backslash for a slash.
    """
    if os.path.lexists(path):
        return path
    found = Path()
    for part in Path(str(path).replace("\\", "/")).parts:
        found /= part if os.path.lexists(found / part) else match_name(part, _names_in(found))
        if not os.path.lexists(found):
            return path
    return found


def nearest_file(path: Path, also_meant: Iterable[str] = ()) -> str:
    """The ending of a message about a path that does not exist."""
    if re.search(r"[\t\n\r\x08\f]", str(path)):
        return "; in double quotes a backslash starts an escape, so write the path with /"
    missing = next((part for part in (*reversed(path.parents), path) if not os.path.lexists(part)), path)
    return suggestion(missing.name, [*_names_in(missing.parent), *also_meant])


def _names_in(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except (OSError, ValueError):
        return []


def _absolute(text: str, base: Path) -> str:
    if "\0" in text:
        return text  # No system call takes it; _require says so.
    path = locate(base / os.path.expanduser(text)).absolute()
    if os.pardir not in path.parts:
        return str(path)
    # ".." after a link is the parent of the link's target, so the file system has to be asked. Later links are kept.
    split = len(path.parts) - path.parts[::-1].index(os.pardir)
    return os.path.join(os.path.realpath(Path(*path.parts[:split])), *path.parts[split:])


def _require(path: str, *, also_meant: Iterable[str] = ()) -> os.stat_result:
    try:
        return os.stat(path)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        raise ValueError(f"names {path}, which does not exist{nearest_file(Path(path), also_meant)}") from None
    except OSError as error:
        raise ValueError(f"names {path}, which cannot be reached: {error.strerror}") from None
