"""What a stub is told about some clients, and what it answers for each. Both cross between processes as plain lists."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeAlias

FIRST_LOSS = 10.0  # High, so that selection by loss tries unseen clients first.


@dataclass(frozen=True)
class Link:
    """One client's connection: its mean speed in kB/s, and the seconds that a task is expected to take."""

    mean_speed: float
    est_delay: float


class Task(NamedTuple):
    """One client's work on one version of the global model."""

    number: int  # From 1, in the order in which the run hands tasks out.
    client: int
    rows: bytes  # Of the training set, as int64.
    proximal: float  # The strategy's.
    instructions: bytes | None  # The strategy's for this client alone, as a state file.

    preferred_label: int | None  # With the bias partition.
    shards: list[int] | None  # With the shard partition.
    mean_speed: float
    est_delay: float
    delay_s: float  # Virtual.

    # From the client's last task that succeeded.
    loss: float
    global_step: int
    state: bytes | None  # A ClientState.


class EngineChoice(NamedTuple):
    """The fused engine with cohorts of up to that many clients, or else the reference, for that reason."""

    cohort_size: int | None = None
    reason: str = ""

    def describe(self) -> str:
        if self.cohort_size is None:
            return f"the reference engine trains the clients, because {self.reason}"
        how = "one by one" if self.cohort_size == 1 else f"in stacks of up to {self.cohort_size}"
        return f"the fused engine trains the clients {how}, because it has traced all that the model does"


# How many tasks a cohort has, or two trees whose sums are added.
CohortTree: TypeAlias = "int | list[CohortTree]"


@dataclass(frozen=True, kw_only=True)
class Assignment:
    """One attempt at some tasks, which one stub does in one call."""

    tasks: list[Task]
    cohorts: CohortTree
    is_fused: bool  # The engine.
    weighting: str | None  # "samples" or "uniform" to get the updates' weighted sum, and None to get each update.
    attempt: int  # From 1.
    round: int  # In which they were handed out.
    draw: int  # A task's random numbers derive from the run's seed, the client and this.
    version: int
    is_asynchronous: bool
    lr: float  # This round's.
    client_half: Any  # The strategy's ClientHalf, from `portable.describe`. None if it does nothing.
    transforms: Any  # The run's UpdateTransforms, likewise.

    def to_message(self) -> list[Any]:
        return list((vars(self) | {"tasks": list(map(list, self.tasks))}).values())

    @classmethod
    def from_message(cls, message: list[Any]) -> Self:
        values = dict(zip(cls.__annotations__, message, strict=True))
        values["tasks"] = list(map(Task._make, values["tasks"]))
        return cls(**values)


class Trained(NamedTuple):
    """The task succeeded. Its update is in the shared memory that came with the assignment."""

    num_samples: float
    loss: float
    selection_loss: float | None  # What selection ranks the client by, if that is not `loss`.
    global_step: int
    state: bytes | None
    metrics: Mapping[str, float]
    values: Mapping[str, Any]  # From the report and the strategy's client half, for the strategy.
    accuracy: float | None = None
    delay_s: float | None = None  # If the client reported another than it was told.
    has_loss: bool = True  # False if the client measured none, so that `loss` is an earlier one or FIRST_LOSS.
    rates: tuple[float, float] | None = (
        None  # Of a user's client: the scheduled one, and the sum of those that it used.
    )
    dropped: Sequence[str] | None = None  # Of a user's client in round 1: the keys of `train` that no optimizer had.


class Failed(NamedTuple):
    """The task gave no update. The cause has been logged."""

    reason: str
    ends_run: bool = False  # The strategy cannot work with the user's code.


TaskResult = Trained | Failed


def result_from_message(message: list[Any]) -> TaskResult:
    """The message is `list(result)`."""
    return Failed._make(message) if len(message) == len(Failed._fields) else Trained._make(message)


def weight_of(result: TaskResult, weighting: str) -> float:
    """Of its update in an assignment's sum."""
    return 0.0 if isinstance(result, Failed) else float(result.num_samples) if weighting == "samples" else 1.0


class Rejected(Exception):
    """What a client reported cannot be used. The message says why, as in "its loss is nan"."""


class Incompatible(Exception):
    """The strategy would be wrong with the user's client or optimizer. It ends the run, and its message says why."""
