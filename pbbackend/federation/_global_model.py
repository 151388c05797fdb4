"""The global model: its current weights, and how updates become the next version."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from pbbackend._runfolder.checkpoints import ModelState
from pbbackend._util import seeds
from pbbackend.errors import BadType
from pbbackend.federation._buffers import BufferChanges
from pbbackend.federation._server_part import overrides
from pbbackend.federation._strategy import Strategy, Update, call_in_place
from pbbackend.federation._versions import Versions
from pbbackend.federation.privacy import Privacy
from pbbackend.ipc import Arena
from pbbackend.training.exchange import Download, Exchange, Initial, Weights

_UPDATE_METHODS = "weight", "add", "add_to_mean"


def checked_instructions(instructions: object, method: str) -> dict[str, Any]:
    if not isinstance(instructions, Mapping):
        raise BadType(f"the strategy's {method} must return a dict, not {type(instructions).__name__}")
    return dict(instructions)


class GlobalModel:
    def __init__(self, arena: Arena, exchange: Exchange, strategy: Strategy, *, seed: int) -> None:
        """`arena` holds the Initial."""
        initial = Initial.from_message(arena.view())
        self.weights = weights = Weights(*(vector.clone() for vector in initial.weights))
        self.fixed = initial.fixed  # In the shared memory that stubs read.
        self.keeps_initial = initial.is_read_by_stubs
        self.exchange = exchange
        self.strategy = strategy
        self._seed = seed
        self.on_version: Callable[[], None] = lambda: None
        self.privacy: Privacy | None = None
        self.pending = 0  # Updates added since the last version.
        self._borrows_sum = False
        self._buffer_changes = BufferChanges(weights.buffers)
        self.versions = Versions(self.download, spare=None if self.keeps_initial else arena)

    @property
    def version(self) -> int:
        return self.versions.current

    def seeded(self, purpose: str, number: int) -> contextlib.AbstractContextManager[None]:
        """Seeds the global generators around a call into the strategy, unless that is pure."""
        return contextlib.nullcontext() if self.strategy._is_pure else seeds.seeded(self._seed, purpose, number)

    def download(self) -> Download:
        """The current version, as clients get it."""
        with self.seeded("strategy.client_instructions", self.version):
            instructions = self.strategy.client_instructions()
        return Download(self.weights, checked_instructions(instructions, "client_instructions"))

    @property
    def download_may_change_strategy(self) -> bool:
        return overrides(self.strategy, Strategy, "client_instructions") and not self.strategy._is_pure

    def tensors(self) -> dict[str, Any]:
        """The model's state_dict, mostly as views. Local tensors are as they were built."""
        return self.exchange.state_dict(self.weights, self.fixed)

    def add(self, update: Update, weight: float) -> None:
        before = self.strategy._total_weight
        self.strategy.add(update, weight)
        follows_sum = self.strategy.buffers_rule is None and self._buffer_changes.kept is not None
        if follows_sum and self.strategy._total_weight != before + weight:  # `add` reweighted it, or left it out.
            weight = self.strategy._total_weight - before
        rule = self.strategy.buffers_rule or ("mean" if self.strategy._total_weight else "median")
        self._buffer_changes.add(update.buffers, weight, for_median=rule == "median")
        self.pending += 1

    @property
    def weighting_of_sums(self) -> str | None:
        """How stubs may weight the updates that they add up. None if the strategy must see each one."""
        strategy = self.strategy
        sees_updates = any(overrides(strategy, Strategy, name) or name in vars(strategy) for name in _UPDATE_METHODS)
        is_plain_mean = strategy.weighting in ("samples", "uniform") and strategy.buffers_rule != "median"
        return strategy.weighting if is_plain_mean and not sees_updates else None

    def take_sum(self, total: Weights, weight: float, *, count: int) -> None:
        """In place of `add` for each of a round's updates. `total` is used, and changed, until the end of `step`."""
        self._borrows_sum = self.strategy._is_pure
        self.strategy._sum = total.parameters if self._borrows_sum else total.parameters.clone()
        self._buffer_changes.sum.copy_(total.buffers)
        self.strategy._total_weight = self._buffer_changes.total_weight = weight
        self.pending = count

    def step(self) -> None:
        if self.privacy:
            self.privacy.add_noise(self.weights, self._buffer_changes, count=self.pending, version=self.version)
        with self.seeded("strategy.step", self.version):
            call_in_place(self.strategy, "step", self.weights.parameters)
            call_in_place(self.strategy, "apply_buffers", self.weights.buffers, self._buffer_changes.take(self.pending))
        if self.privacy:
            self.privacy.keep_valid(self.weights.buffers)
        self.exchange.estimate_singular_vectors(self.weights, self.fixed)
        if self._borrows_sum:
            self.strategy._sum, self._borrows_sum = None, False
        self.pending = 0
        self.versions.advance()
        self.on_version()

    def state_dict(self) -> ModelState:
        # Whether a resume could get other instructions by asking the strategy for this version's again.
        may_differ = self.download_may_change_strategy or bool(self.pending and self.versions.instruction_bytes)
        return {
            "parameters": self.weights.parameters,
            "buffers": self.weights.buffers,
            "strategy": self.strategy.state_dict(),
            "version": self.version,
            "pending": self.pending,
            "buffers_sum": self._buffer_changes.sum,
            "total_weight": self._buffer_changes.total_weight,
            "buffer_changes": self._buffer_changes.kept,
            "readers": dict(self.versions.readers),
            "held": self.versions.held(with_current=may_differ),
        }

    def load_state_dict(self, state: ModelState) -> None:
        self.weights.parameters.copy_(state["parameters"])  # In place: the strategy may have kept them in `start`.
        self.weights.buffers.copy_(state["buffers"])
        self.strategy.load_state_dict(state["strategy"])
        self.pending = state["pending"]
        changes = self._buffer_changes
        changes.sum, changes.total_weight = state["buffers_sum"], state["total_weight"]
        changes.kept = state.get("buffer_changes")
        self.versions.restore(state["version"], state["readers"], state["held"])

    def close(self) -> None:
        self.versions.close()
