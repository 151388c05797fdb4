"""For a federation: labelling points with their round and task, and making the receivers of a run folder."""

import contextlib
import operator
from collections.abc import Iterator
from pathlib import Path

from pbbackend.log import points
from pbbackend.log.fields import pack_fields
from pbbackend.log.routing import Route, process_route
from pbbackend.tracking._mlflow import MLflowReceiver
from pbbackend.tracking._receiver import Receiver
from pbbackend.tracking._sending import Scope, current_scope
from pbbackend.tracking._tensorboard import TensorBoardReceiver
from pbbackend.tracking._threads import replay
from pbbackend.tracking._wandb import WandBReceiver

__all__ = ["Receiver", "receivers_for", "replay", "resumed", "scope", "settle"]


def _labels(**numbers: int | None) -> dict[str, int]:
    return {name: operator.index(number) for name, number in numbers.items() if number is not None}


@contextlib.contextmanager
def scope(
    *, round: int, client: int | None = None, task: int | None = None, attempt: int = 1, route: Route | None = None
) -> Iterator[None]:
    """Labels the points written inside the block, and sends them by `route` in place of the process's own.

    `task` numbers the run's dispatches, the same way each time. Receivers get a task's points only after `settle`.
    """
    labels = _labels(client=client, round=round, task=task, attempt=None if task is None else attempt)
    token = current_scope.set(Scope(route or process_route, labels))
    try:
        yield
    finally:
        current_scope.reset(token)


def settle(route: Route, *, round: int, task: int, attempt: int | None) -> None:
    """Records which attempt at the task was used, and in which round. None means that every attempt failed."""
    _send_mark(route, "settle", _labels(round=round, task=task, attempt=attempt))


def resumed(route: Route, *, round: int) -> None:
    """Records that the run starts again from the end of `round`, and will repeat what came after it."""
    _send_mark(route, "resume", _labels(round=round))


def _send_mark(route: Route, kind: str, labels: dict[str, int]) -> None:
    if points.are_taken(route):
        points.send(route, pack_fields({**labels, "type": kind}))


def receivers_for(
    folder: Path, *, tensorboard: bool, mlflow: str | None, wandb: str | None, name: str
) -> list[Receiver]:
    """`mlflow` is a tracking URI, and `wandb` a project. Creates nothing. Raises ConfigError for a missing extra."""
    receivers: list[Receiver] = []
    if tensorboard:
        receivers.append(TensorBoardReceiver(folder / "tensorboard"))
    if mlflow is not None:
        receivers.append(MLflowReceiver(mlflow, name=name))
    if wandb is not None:
        receivers.append(WandBReceiver(wandb, name=name))
    return receivers
