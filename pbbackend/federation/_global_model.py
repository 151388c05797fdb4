"""The global model: its current weights, and the versions that clients in flight have downloaded."""

import contextlib
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from pbbackend._runfolder.checkpoints import ModelState
from pbbackend._util import seeds
from pbbackend.federation._strategy import Strategy, Update
from pbbackend.federation.executors import Version
from pbbackend.ipc import Arena
from pbbackend.training.exchange import Download, Weights


class ArenaPool:
    """Arenas are used again and again, so their pages are faulted in once."""

    def __init__(self) -> None:
        self._all: list[Arena] = []
        self._free: list[Arena] = []

    def take(self) -> tuple[Arena, bool]:
        """An arena, and whether it is new."""
        if self._free:
            return self._free.pop(), False
        self._all.append(Arena())
        return self._all[-1], True

    def give_back(self, arena: Arena) -> None:
        self._free.append(arena)

    def close(self) -> None:
        for arena in self._all:
            arena.close()


class GlobalModel:
    def __init__(self, initial: Arena, strategy: Strategy, *, seed: int) -> None:
        self.weights = weights = Weights(*initial.get())
        self.strategy = strategy
        self._seed = seed
        self.version = 0
        self.on_version: Callable[[], None] = lambda: None
        self.pending = 0  # Updates added since the last version.
        self._buffers_sum = torch.zeros_like(weights.buffers)
        self._total_weight = 0.0
        self._arenas = ArenaPool()
        self._arenas.give_back(initial)  # Its pages have been faulted in already.
        self._published: dict[int, Arena] = {}
        self._readers: Counter[int] = Counter()

    def seeded(self, purpose: str, number: int) -> contextlib.AbstractContextManager[None]:
        """Seeds the global generators around a call into the strategy, unless that is pure."""
        return contextlib.nullcontext() if self.strategy._is_pure else seeds.seeded(self._seed, purpose, number)

    def published(self, version: int) -> Version:
        """The current version is published when it is first asked for. An older one must be held."""
        if version not in self._published:
            assert version == self.version
            self._publish(version, Download(self.weights, self.strategy.client_instructions()).to_message())
        return Version(version, self._published[version])

    def _publish(self, version: int, content: Mapping[str, Any]) -> None:
        self._published[version], _ = self._arenas.take()
        self._published[version].put(content)

    def hold(self) -> int:
        """Keeps the current version published until `release`, and returns its number."""
        self.published(self.version)
        self._readers[self.version] += 1
        return self.version

    def release(self, version: int) -> None:
        self._readers[version] -= 1
        self._free_if_unused(version)

    def _free_if_unused(self, version: int) -> None:
        if self._readers[version] <= 0:
            self._readers.pop(version, None)
            if version != self.version and version in self._published:
                self._arenas.give_back(self._published.pop(version))

    def parameters_of(self, version: int) -> Tensor:
        return Download.from_message(self._published[version].view()).weights.parameters

    def add(self, update: Update, weight: float) -> None:
        self.strategy.add(update, weight)
        # Buffers' values are averaged, not their changes: a stale change could take a variance below zero.
        buffers, current = update.buffers, self.weights.buffers
        self._buffers_sum.add_(torch.where(buffers == current, 0.0, buffers - current), alpha=weight)
        self._total_weight += weight
        self.pending += 1

    def step(self) -> None:
        with self.seeded("strategy.step", self.version):
            self.strategy.step(self.weights.parameters)
        self.weights.buffers.add_(self._buffers_sum.div_(self._total_weight), alpha=self.strategy.buffers_share)
        self._buffers_sum.zero_()
        self._total_weight, self.pending = 0.0, 0
        self.version += 1
        self._free_if_unused(self.version - 1)
        self.on_version()

    def state_dict(self) -> ModelState:
        return {
            "parameters": self.weights.parameters,
            "buffers": self.weights.buffers,
            "strategy": self.strategy.state_dict(),
            "version": self.version,
            "pending": self.pending,
            "buffers_sum": self._buffers_sum,
            "total_weight": self._total_weight,
            "readers": dict(self._readers),
            "held": {version: self._published[version].view() for version in self._readers},
        }

    def load_state_dict(self, state: ModelState) -> None:
        self.weights.parameters.copy_(state["parameters"])  # In place: the strategy may have kept them in `start`.
        self.weights.buffers.copy_(state["buffers"])
        self.strategy.load_state_dict(state["strategy"])
        self.version, self.pending = state["version"], state["pending"]
        self._buffers_sum, self._total_weight = state["buffers_sum"], state["total_weight"]
        self._readers = Counter(state["readers"])
        for version, content in state["held"].items():
            self._publish(version, content)

    def close(self) -> None:
        self._arenas.close()
