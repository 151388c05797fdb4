"""For a federation: labelling points with their round and task, and recording how the run went."""

import contextlib
import operator
from collections.abc import Iterator, Mapping

import msgpack

from pbbackend.errors import BadValue
from pbbackend.log import points
from pbbackend.log.fields import pack_fields
from pbbackend.log.routing import Route, process_route
from pbbackend.tracking._lines import END_STATES, RunState
from pbbackend.tracking._receiver import Receiver
from pbbackend.tracking._sending import Scope, current_scope, scalar_fields
from pbbackend.tracking._threads import replay

__all__ = ["Receiver", "RunState", "TaskPoints", "ended", "replay", "resumed", "scope", "settle"]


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
    _send_mark(route, _settle_mark(**_labels(round=round, task=task, attempt=attempt)))


def _settle_mark(round: int, task: int, attempt: int | None = None) -> dict[str, object]:
    mark: dict[str, object] = {"round": round, "task": task, "attempt": attempt, "type": "settle"}
    if attempt is None:
        del mark["attempt"]
    return mark


class TaskPoints:
    """Sends a task's last scalars and settles it, for a fraction of what a scope and a writer cost for each task."""

    def __init__(self, route: Route) -> None:
        self._route = route
        self._pack = msgpack.Packer(unicode_errors="surrogatepass").pack

    def send(self, labels: Mapping[str, int], scalars: Mapping[str, float], *, step: int, ended_in: int) -> None:
        """`labels` has the arguments of `scope`, and the tags must be valid."""
        for tag, value in scalars.items():
            points.send(self._route, self._pack(scalar_fields(labels, tag, float(value), step)))
        points.send(self._route, self._pack(_settle_mark(ended_in, labels["task"], labels["attempt"])))


def resumed(route: Route, *, round: int) -> None:
    """Records that the run starts again from the end of `round`, and will repeat what came after it."""
    _send_mark(route, {**_labels(round=round), "type": "resume"})


def ended(route: Route, *, state: str) -> None:
    """Records that the run has "finished", "stopped" or "failed". Call it just before the hub closes."""
    if state not in END_STATES:
        raise BadValue(f"state is {state!r}, but must be one of {', '.join(END_STATES)}")
    _send_mark(route, {"state": str(state), "type": "end"})


def _send_mark(route: Route, mark: Mapping[str, object]) -> None:
    if points.are_taken(route):
        points.send(route, pack_fields(mark))
