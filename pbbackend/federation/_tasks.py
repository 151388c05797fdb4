"""Puts clients' tasks on the virtual clock."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from pbbackend._runfolder import state_files
from pbbackend._util import client_seeds
from pbbackend.config import Config
from pbbackend.data.split import Split
from pbbackend.federation._clock import Links
from pbbackend.federation._global_model import GlobalModel, checked_instructions
from pbbackend.federation._server_part import overrides
from pbbackend.federation._strategy import Strategy
from pbbackend.federation._traffic import bytes_in
from pbbackend.training.task import Trained


class ScheduledTask(NamedTuple):
    """A task on the virtual clock. These sort in the order in which asynchronous updates apply."""

    finish_s: float
    client: int
    number: int
    round: int  # In which it was handed out.
    draw: int  # Its random numbers derive from the run's seed, the client and this.
    version: int
    start_s: float
    delay_s: float  # As it was drawn. What the client reports may move `finish_s`.
    plan: str  # "runs"; or "dropped" or "late", which are known beforehand and so cost no training.
    download_bytes: int
    proximal: float  # The strategy's, when it was handed out.
    instructions: bytes | None  # The strategy's for this client alone, as a state file.

    @property
    def runs(self) -> bool:
        return self.plan == "runs"


class Tasks:
    def __init__(self, config: Config, *, model: GlobalModel, split: Split, links: Links) -> None:
        self.count = 0
        self._config = config
        self._model = model
        self._split = split
        self._links = links
        self._model_bytes = model.exchange.model_bytes
        self._has_instructions = overrides(model.strategy, Strategy, "instructions_for")

    def hand_out(self, clients: Sequence[int], *, round: int, draw: int, now_s: float) -> list[ScheduledTask]:
        """They take no time until `with_drawn_delays`. Draw 0 profiles the clients, and none is dropped or late."""
        model, version, tasks = self._model, self._model.version, []
        if clients:
            model.versions.shared(version)  # A client that will not report downloads it too.
        download_bytes = self._model_bytes + model.versions.instruction_bytes
        dropout = self._config.clients.dropout if draw else 0.0
        generators = client_seeds.generators(self._config.seed, "dropout", draw, clients if dropout else ())
        for client in clients:
            self.count += 1
            is_dropped = dropout and next(generators).random() < dropout
            plan, proximal = "dropped" if is_dropped else "runs", float(model.strategy.proximal)
            task = ScheduledTask(
                now_s, client, self.count, round, draw, version, now_s, 0.0, plan, download_bytes, proximal, None
            )
            if self._has_instructions and (own := self._instructions(client, round)):
                task = task._replace(download_bytes=download_bytes + bytes_in(own), instructions=state_files.dumps(own))
            tasks.append(task)
        return tasks

    def with_drawn_delays(self, tasks: Sequence[ScheduledTask]) -> list[ScheduledTask]:
        """Takes what one `hand_out` returned."""
        if not tasks:
            return []
        clients, draw, timed = [task.client for task in tasks], tasks[0].draw, []
        deadline_s = (self._config.train.deadline_s if draw else None) or math.inf
        for task, delay_s in zip(
            tasks, self._links.draw_delays(clients, self._split.sizes(clients), draw), strict=True
        ):
            if instruction_bytes := task.download_bytes - self._model_bytes:
                delay_s += self._links.extra_s(task.client, draw, down_bytes=instruction_bytes)
            plan = "late" if delay_s > deadline_s and task.runs else task.plan
            timed.append(task._replace(finish_s=task.start_s + delay_s, delay_s=delay_s, plan=plan))
        return timed

    def true_delay_s(self, task: ScheduledTask, result: Trained) -> float | None:
        """None if the drawn delay stands. The size of the values for the strategy is known only now."""
        values_s = self._links.extra_s(task.client, task.draw, up_bytes=bytes_in(result.values))
        return (result.delay_s or task.delay_s) + values_s if values_s else result.delay_s

    def _instructions(self, client: int, round: int) -> dict[str, Any]:
        with self._model.seeded("strategy.instructions_for", self.count):
            instructions = self._model.strategy.instructions_for(client, round)
        return checked_instructions(instructions, "instructions_for") if instructions else {}
