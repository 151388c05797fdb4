"""What a stub is told for one client, and what it answers. Both cross between processes as lists of plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

FIRST_LOSS = 10.0  # High, so that selection by loss tries unseen clients first.


@dataclass(frozen=True)
class Link:
    """One client's connection: its mean speed in kB/s, and the seconds that a task is expected to take."""

    mean_speed: float
    est_delay: float


@dataclass(frozen=True, kw_only=True)
class Task:
    """One attempt at one client's work on one version of the global model."""

    number: int  # From 1, in the order in which the run hands tasks out.
    attempt: int  # From 1.
    client: int
    round: int  # In which it was handed out.
    draw: int  # Its random numbers derive from the run's seed, the client and this.
    version: int
    is_asynchronous: bool
    client_half: Any  # The strategy's ClientHalf, from `portable.describe`.
    lr: float | None = None  # This round's, where a schedule makes it differ from train.lr.
    proximal: float = 0.0  # The strategy's.
    instructions: bytes | None = None  # The strategy's for this client alone, as a state file.
    transforms: Any  # The run's UpdateTransforms, likewise.

    rows: bytes  # Of the training set, as int64.
    preferred_label: int | None  # With the bias partition.
    shards: list[int] | None  # With the shard partition.
    link: Link
    delay_s: float  # Virtual.

    # From the client's last task that succeeded.
    loss: float
    global_step: int
    state: bytes | None  # A ClientState.

    def to_message(self) -> list[Any]:
        return list((vars(self) | {"link": [self.link.mean_speed, self.link.est_delay]}).values())

    @classmethod
    def from_message(cls, message: list[Any]) -> Self:
        values = dict(zip(cls.__annotations__, message, strict=True))
        values["link"] = Link(*values["link"])
        return cls(**values)


@dataclass(frozen=True, kw_only=True)
class Trained:
    """The task succeeded. Its update is in the shared memory that came with the task."""

    num_samples: float
    loss: float
    accuracy: float | None
    metrics: Mapping[str, float] = field(default_factory=dict)
    selection_loss: float | None = None  # What selection ranks the client by, if that is not `loss`.
    values: Mapping[str, Any]  # From the report and the strategy's client half, for the strategy.
    delay_s: float | None = None  # If the client reported another than it was told.
    has_loss: bool = True  # False if the client measured none, so that `loss` is an earlier one or FIRST_LOSS.
    global_step: int
    state: bytes | None


@dataclass(frozen=True, kw_only=True)
class Failed:
    """The task gave no update. The cause has been logged."""

    reason: str
    ends_run: bool = False  # The strategy cannot work with the user's code.


TaskResult = Trained | Failed

_RESULTS: tuple[type[TaskResult], ...] = (Trained, Failed)


def result_to_message(result: TaskResult) -> list[Any]:
    return [_RESULTS.index(type(result)), *vars(result).values()]


def result_from_message(message: list[Any]) -> TaskResult:
    kind = _RESULTS[int(message[0])]
    return kind(**dict(zip(kind.__annotations__, message[1:], strict=True)))


class Rejected(Exception):
    """What a client reported cannot be used. The message says why, as in "its loss is nan"."""


class Incompatible(Exception):
    """The strategy would be wrong with the user's client or optimizer. It ends the run, and its message says why."""
