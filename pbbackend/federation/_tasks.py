"""Puts clients' tasks on the virtual clock."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pbbackend._runfolder import state_files
from pbbackend._util import seeds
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

    def schedule(self, clients: Sequence[int], *, round: int, draw: int, now_s: float) -> list[ScheduledTask]:
        """Draw 0 profiles the clients, and then none is dropped or late."""
        model, version, tasks = self._model, self._model.version, []
        if clients:
            model.versions.shared(version)  # A client that will not report downloads it too.
        download_bytes = self._model_bytes + model.versions.instruction_bytes
        can_miss = draw and (self._config.clients.dropout or self._config.train.deadline_s is not None)
        for client, delay_s in zip(
            clients, self._links.draw_delays(clients, self._split.sizes(clients), draw), strict=True
        ):
            self.count += 1
            proximal = float(model.strategy.proximal)
            own = self._instructions(client, round) if self._has_instructions else None
            from_strategy = (
                (download_bytes + bytes_in(own), proximal, state_files.dumps(own))
                if own
                else (download_bytes, proximal, None)
            )
            if instruction_bytes := from_strategy[0] - self._model_bytes:
                delay_s += self._links.extra_s(client, draw, down_bytes=instruction_bytes)
            plan = self._plan(client, draw, delay_s) if can_miss else "runs"
            tasks.append(
                ScheduledTask(
                    now_s + delay_s, client, self.count, round, draw, version, now_s, delay_s, plan, *from_strategy
                )
            )
        return tasks

    def true_delay_s(self, task: ScheduledTask, result: Trained) -> float | None:
        """None if the drawn delay stands. The size of the values for the strategy is known only now."""
        values_s = self._links.extra_s(task.client, task.draw, up_bytes=bytes_in(result.values))
        return (result.delay_s or task.delay_s) + values_s if values_s else result.delay_s

    def _plan(self, client: int, draw: int, delay_s: float) -> str:
        config, dropout = self._config, self._config.clients.dropout
        if dropout and seeds.generator(config.seed, "dropout", draw, client).random() < dropout:
            return "dropped"
        return "late" if config.train.deadline_s is not None and delay_s > config.train.deadline_s else "runs"

    def _instructions(self, client: int, round: int) -> dict[str, Any]:
        with self._model.seeded("strategy.instructions_for", self.count):
            instructions = self._model.strategy.instructions_for(client, round)
        return checked_instructions(instructions, "instructions_for") if instructions else {}
