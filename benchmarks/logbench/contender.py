"""What the benchmark asks of a way to log, and the line that it must write."""

import functools
import importlib.util
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal

from logbench.messages import PLACE, Message, Style, Values

TIMEOUT_S = 120.0

Wrap = Callable[[Iterable[Any]], Iterable[Any]]  # Wraps what a loop iterates over, to act between its calls.


class Contender:
    """One way to log. It is made in the host process, which then forks the writers."""

    key: ClassVar[str]
    label: ClassVar[str]
    role: ClassVar[Literal["ours", "peer", "baseline"]] = "peer"
    module: ClassVar[str] = "logging"  # What it needs installed.
    is_safe_to_import: ClassVar[bool] = True  # Into the process from which every trial is forked.
    style: ClassVar[Style] = "percent"
    takes_extra: ClassVar[bool] = True
    any_time: ClassVar[str] = "0000-00-00T00:00:00.000000Z"  # Each zero stands for any digit.

    def __init__(self, path: Path, message: Message) -> None:
        """`path` is in a folder of its own. The output is every file there."""
        self.path = path
        self.message = message

    @classmethod
    def is_installed(cls) -> bool:
        return importlib.util.find_spec(cls.module) is not None

    @classmethod
    def why_not(cls, message: Message) -> str | None:
        """The reason, if it cannot be measured with this message."""
        return "it takes no fields with a call" if message.extra and not cls.takes_extra else None

    def files(self) -> list[Path]:
        return sorted(self.path.parent.iterdir())

    # In the host.

    def start(self) -> None:
        """Called once the writers are forked."""

    def wait_until_written(self, records: int) -> None:
        """Called once every log call has returned. Waits until the file holds that many records in all."""

    def close(self) -> None:
        pass

    # In a writer.

    def connect(self, worker: str) -> Any:
        """Returns the logger."""
        raise NotImplementedError

    @functools.cached_property
    def _loop(self) -> Callable[[Any, Values], None]:
        return self.message.compile(self.message.call(self.style))

    def prepare(self, log: Any, values: Values, wrap: Wrap = iter) -> Callable[[], None]:
        """Returns the call that logs a record for each of the values. Only that call and `flush` are timed."""
        return functools.partial(self._loop, log, wrap(values))

    def flush(self) -> None:
        """Writes what this writer still holds in a buffer of its own."""

    # For the check.

    @classmethod
    def expected_line(cls, worker: str, pid: int, text: str, fields: Mapping[str, Any]) -> str:
        return f"{cls.any_time} INFO {worker} {PLACE} {pairs_text(fields)}{text}\n"

    @classmethod
    def normalise(cls, lines: bytes, file: Path) -> bytes:
        """Rewrites what the contender is unable to write in the common form."""
        return lines


def pairs_text(fields: Mapping[str, object]) -> str:
    pairs = " ".join(f"{key}={value}" for key, value in fields.items())
    return f"[{pairs}] " if pairs else ""


def percent_format(head: str, message: Message, *, is_bound_as_text: bool = True) -> str:
    """A format for `logging` that gives the common line. `head` makes the time, the level and the worker."""
    places = {key: f"%({key})s" for key in (*message.bound, *message.extra)}
    fields = places | message.bound if is_bound_as_text else places
    return f"{head} %(filename)s:%(lineno)d {pairs_text(fields)}%(message)s"


@functools.lru_cache(maxsize=2)
def _second_text(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))


def time_text(seconds: float) -> str:
    """Quicker than the peers' own ways, because it renders each second once."""
    return f"{_second_text(int(seconds))}.{int(seconds % 1 * 1e6):06d}Z"
