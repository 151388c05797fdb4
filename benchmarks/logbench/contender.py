"""What the benchmark asks of a way to log, and the line that it must write."""

import functools
import importlib.util
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, ClassVar, Literal

from logbench import messages
from logbench.messages import Message, Values

TIMEOUT_S = 120.0
ANY_TIME = "0000-00-00T00:00:00.000000Z"

Wrap = Callable[[Iterable[Any]], Iterable[Any]]  # Wraps what a loop iterates over, to act between its calls.


class Contender:
    """One way to log. It is made in the host process, which then forks the writers."""

    key: ClassVar[str]
    label: ClassVar[str]
    role: ClassVar[Literal["ours", "peer", "baseline"]] = "peer"
    module: ClassVar[str] = "logging"  # What it needs installed.
    uses_braces: ClassVar[bool] = False

    def __init__(self, path: Path, message: Message) -> None:
        self.path = path
        self.message = message

    @classmethod
    def is_installed(cls) -> bool:
        return importlib.util.find_spec(cls.module) is not None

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

    def prepare(self, log: Any, values: Values, wrap: Wrap = iter) -> Callable[[], None]:
        """Returns the call that logs a record for each of the values. Only that call is timed."""
        template = self.message.brace_template if self.uses_braces else self.message.percent_template
        return functools.partial(self.message.loop, log, template, wrap(values))

    # For the check.

    @classmethod
    def expected_line(cls, message: Message, worker: str, pid: int, text: str) -> str:
        return f"{ANY_TIME} INFO {worker} {place(message)} {message.fields_text}{text}\n"

    @classmethod
    def normalise(cls, message: Message, lines: bytes) -> bytes:
        """Rewrites what the contender is unable to write in the common form."""
        return lines


def place(message: Message) -> str:
    return f"{Path(messages.__file__).name}:{message.line}"


@functools.lru_cache(maxsize=2)
def _second_text(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))


def time_text(seconds: float) -> str:
    """Quicker than the peers' own ways, because it renders each second once."""
    return f"{_second_text(int(seconds))}.{int(seconds % 1 * 1e6):06d}Z"
