"""Telling what happened: history.csv, clients.csv, the log and the trackers."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from pbbackend.errors import RunError
from pbbackend.federation._tasks import Outcome, Task
from pbbackend.log import LogHub
from pbbackend.tracking import TBWriter, runs

HISTORY = ("round", "wall_s", "virtual_s", "accuracy", "loss", "train_loss", "reports", "failed", "version")
CLIENTS = ("task", "round", "client", "start_s", "finish_s", "staleness", "outcome", "samples", "loss", "accuracy")


class _Table:
    """Its cells are numbers and our own words, so they need no quoting."""

    def __init__(self, path: Path, columns: Sequence[str], keep_bytes: int | None) -> None:
        self._file = path.open("ab")
        if keep_bytes is not None and path.stat().st_size < keep_bytes:
            self._file.close()
            raise RunError(f"{path} is shorter than it was at the checkpoint, so the run cannot be resumed")
        self._file.truncate(keep_bytes or 0)
        if keep_bytes is None:
            self.append(columns)

    def append(self, cells: Sequence[object]) -> None:
        self._file.write(",".join("" if cell is None else str(cell) for cell in cells).encode() + b"\n")

    def flush(self, *, durable: bool = False) -> int:
        self._file.flush()
        if durable:
            os.fsync(self._file.fileno())
        return os.fstat(self._file.fileno()).st_size

    def close(self) -> None:
        self._file.close()


class Journal:
    def __init__(self, folder: Path, hub: LogHub, *, asynchronous: bool, sizes: Mapping[str, int]) -> None:
        """`sizes` is empty, or what `sync` returned for the checkpoint that the run resumes from."""
        self.log = hub.get_logger("pbbackend.federation")
        self._route = hub.route
        self._asynchronous = asynchronous
        self._writer = TBWriter()
        with contextlib.ExitStack() as undo:
            self._tables = {
                name: undo.enter_context(contextlib.closing(_Table(folder / f"{name}.csv", columns, sizes.get(name))))
                for name, columns in (("history", HISTORY), ("clients", CLIENTS))
            }
            undo.pop_all()

    def scope(self, round: int) -> contextlib.AbstractContextManager[object]:
        """Inside it, writers send to this run, as the server."""
        return runs.scope(round=round, route=self._route)

    def resumed(self, round: int) -> None:
        runs.resumed(self._route, round=round)

    def task(self, round: int, task: Task, verdict: str, staleness: int, outcome: Outcome | None = None) -> None:
        reply = (outcome and outcome.reply) or {}
        measured = reply.get("num_samples"), reply.get("loss"), reply.get("accuracy")
        self._tables["clients"].append(
            [task.number, round, task.client, task.start_s, task.finish_s, staleness, verdict, *measured]
        )
        if outcome is None:
            self.log.info("client %d is %s", task.client, verdict, extra={"client": task.client, "round": round})
            return
        if reply:
            # An asynchronous client can report twice in a round, and a curve takes one value a step.
            step = task.number if self._asynchronous else round
            identity = {"client": task.client, "task": task.number, "attempt": outcome.attempt}
            with runs.scope(round=task.round, route=self._route, **identity):
                for name in "loss", "accuracy":
                    if reply[name] is not None:
                        self._writer.add_scalar(f"client/{name}", reply[name], step)
        runs.settle(self._route, round=round, task=task.number, attempt=outcome.attempt if reply else None)

    def round(self, row: Mapping[str, float | None], *, of: int) -> None:
        round = int(row["round"] or 0)
        self._tables["history"].append([row.get(column) for column in HISTORY])
        for table in self._tables.values():
            table.flush()
        measured = {name: value for name in ("accuracy", "loss", "train_loss") if (value := row.get(name)) is not None}
        for name, value in measured.items():
            self._writer.add_scalar(f"server/{name}", value, round)
        text = ", ".join(f"{name} {value:.4f}" for name, value in measured.items()) or "no updates"
        self.log.info("round %d of %d: %s", round, of, text, extra={"round": round})

    def sync(self) -> dict[str, int]:
        return {name: table.flush(durable=True) for name, table in self._tables.items()}

    def close(self) -> None:
        for table in self._tables.values():
            table.close()
