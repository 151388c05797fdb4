"""What every receiver is, and what it is given to work with."""

import hashlib
import importlib
import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from pbbackend.errors import BadType, BadValue, ConfigError
from pbbackend.tracking._cursor import Cursor
from pbbackend.tracking._lines import TYPES, Point

_MAX_NAME_BYTES = 160  # A tracker may make a file of the name, with more before and after it.
_UNSAFE = re.compile(r"[^\w\-. /]")


@dataclass(frozen=True, kw_only=True)
class Job:
    path: Path  # Of the metrics file.
    identity: str
    cursor: Cursor
    progress: Callable[[], None]  # To call before each request. It raises once the hub has stopped waiting.
    report_once: Callable[[str], None]


class Session(Protocol):
    """A receiver at work on one file. It is used on one thread."""

    def send(self, points: Sequence[Point]) -> None:
        """After an exception, or a death, the same points come again."""

    def close(self, *, is_complete: bool) -> None: ...


class Receiver(ABC):
    """Only settings: a hub opens it, and closes it again."""

    _types = TYPES
    _is_local = False  # Never slow or out of reach, so a flush may wait for it.
    _timeout_s = math.inf  # Silence for this long is an outage.

    @abstractmethod
    def _cursor_path(self, metrics: Path, identity: str) -> Path: ...

    @abstractmethod
    def _open(self, job: Job) -> Session: ...


def require(module: str, *, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        # By path: pbbackend is not on PyPI, where its name could be anyone's.
        raise ConfigError(
            f"the {extra} extra is missing ({error}): in pbbackend's source folder, run pip install '.[{extra}]'"
        ) from None


def check_name(what: str, value: object) -> str:
    if not isinstance(value, str):
        raise BadType(f"{what} must be text, not {type(value).__name__}")
    if not value.strip():
        raise BadValue(f"{what} is empty")
    return value


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=4).hexdigest()


def cursor_beside(metrics: Path, identity: str, tracker: str, destination: str) -> Path:
    folder = metrics.with_name(f"{metrics.name.removesuffix('.jsonl')}.cursors")
    return folder / f"{tracker}-{_digest(destination)}-{identity}.json"


def safe_name(tag: str) -> str:
    """A name that MLflow and W&B accept, and harmless as a path. If it had to change, a digest keeps it apart."""
    short = _UNSAFE.sub("_", tag).encode()[:_MAX_NAME_BYTES].decode(errors="ignore")
    name = "/".join(re.sub(r"^\.+|^$", "_", part.strip()) for part in short.split("/"))
    return name if name == tag else f"{name}-{_digest(tag)}"


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
