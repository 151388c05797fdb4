"""Asks a run's selection for clients, seeded, and checks its answer."""

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Iterable, Set
from typing import Any

from pbbackend._util import seeds
from pbbackend._util.wording import shorten
from pbbackend.config import Config
from pbbackend.errors import RunError
from pbbackend.federation._client_store import ClientStore
from pbbackend.federation._clock import Population
from pbbackend.federation._global_model import GlobalModel
from pbbackend.federation._selection import Candidates, Selection
from pbbackend.federation._server_part import overrides
from pbbackend.federation._strategy import Update


class ByFunction(Selection):
    def __init__(self, choose: Callable[[int, Candidates], Iterable[int]]) -> None:
        self._choose = choose

    def choose_clients(self, count: int, candidates: Candidates) -> Iterable[int]:
        return self._choose(count, candidates)

    def state_dict(self) -> dict[str, Any]:
        return {}


class Chooser:
    def __init__(
        self,
        config: Config,
        selection: Selection,
        *,
        model: GlobalModel,
        clients: ClientStore,
        population: Population,
        outputs: int,
    ) -> None:
        self.selection = selection
        self._seed = config.seed
        self._total = config.clients.total
        self._model = model
        self._clients = clients
        self._population = population
        self._outputs = outputs
        self.observes = overrides(selection, Selection, "observe")

    def _seeded(self, purpose: str, number: int) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self.selection._is_pure else seeds.seeded(self._seed, purpose, number)

    def choose(self, count: int, *, round: int, draw: int, busy: Set[int] = frozenset()) -> list[int]:
        losses, weights = self._clients.losses.view(), self._model.weights.parameters
        losses.flags.writeable = False
        is_pure = self.selection._is_pure
        candidates = Candidates(
            round=round,
            total=self._total,
            busy=busy if is_pure else frozenset(busy),
            losses=losses,
            weights=weights if is_pure else weights.clone(),
            outputs=self._outputs,
            rng=seeds.generator(self._seed, "select", draw),
            _population=self._population,
        )
        with self._seeded("selection.choose", draw):
            answer = self.selection.choose_clients(count, candidates)
            if not isinstance(answer, Iterable):
                raise RunError(f"the selection for round {round} returned {type(answer).__name__}, not client ids")
            chosen = list(answer)
        if fault := self._fault_of(chosen, count, busy):
            raise RunError(f"the selection for round {round} {fault}")
        return list(map(int, chosen))

    def _fault_of(self, chosen: list[Any], count: int, busy: Set[int]) -> str | None:
        seen: set[int] = set()
        for each in chosen:
            try:
                client = operator.index(each)
            except TypeError:
                client = -1
            if not 0 <= client < self._total:
                return f"chose {shorten(repr(each))}, but clients are numbered from 0 to {self._total - 1}"
            if client in busy:
                return f"chose client {client}, which is still at work: leave out candidates.busy"
            if client in seen:
                return f"chose client {client} twice"
            seen.add(client)
        if self._model.strategy.buffer is not None and len(chosen) != count:
            return f"chose {len(chosen)} clients, but an asynchronous run needs the {count} that it asks for"
        return None

    def observe(self, update: Update, *, task: int) -> None:
        if self.observes:
            with self._seeded("selection.observe", task):
                self.selection.observe(update if self.selection._is_pure else _copy_of(update))


def _copy_of(update: Update) -> Update:
    return dataclasses.replace(
        update, start=update.start.clone(), delta=update.delta.clone(), buffers=update.buffers.clone()
    )
