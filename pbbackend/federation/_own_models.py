"""Scores each client's model: the global one, with that client's local tensors if the run has any."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

import numpy as np

from pbbackend.federation._evaluation import ScoreReader, start_scoring
from pbbackend.federation.executors import Executor, Version
from pbbackend.training.evaluator import Score

_CLIENTS_PER_WORKER = 4  # Scored at once. Each has its state in memory meanwhile.


class Clients(Protocol):
    """A ClientStore, or the files that a run left."""

    @property
    def total(self) -> int: ...

    def with_state(self) -> list[int]: ...

    def state_of(self, client: int) -> bytes | None: ...


class OwnModels:
    """Each measure comes with its spread over clients, as `name_std`, `name_min` and `name_max`."""

    def __init__(self, executor: Executor, clients: Clients | None, reader: ScoreReader, *, retries: int) -> None:
        """`clients` is None without local tensors."""
        self._executor = executor
        self._clients = clients
        self._reader = reader
        self._retries = retries

    def on_own_sets(self, version: Version, own_rows: Sequence[range]) -> dict[str, float]:
        """The measures are of all test samples together, each scored by its owner. `own_rows` are by client."""
        scores = list(self._scores(version, ((client, rows, client) for client, rows in enumerate(own_rows) if rows)))
        by_client = [self._reader.read_where_possible(score) for score in scores]
        return self._reader.read(Score.total(scores)) | _spreads(by_client, [1] * len(by_client))

    def on_shared_set(self, version: Version, rows: range) -> dict[str, float]:
        """The measures are means over all clients. Those that have not trained have one model, which is scored once."""
        assert self._clients is not None
        clients: list[int | None] = [*self._clients.with_state()]
        counts = [1] * len(clients)
        if untrained := self._clients.total - len(clients):
            clients, counts = [*clients, None], [*counts, untrained]
        by_client = list(map(self._reader.read, self._scores(version, ((client, rows, None) for client in clients))))
        means = {}
        for name in dict.fromkeys(name for measures in by_client for name in measures):
            pairs = [(each[name], count) for each, count in zip(by_client, counts, strict=True) if name in each]
            means[name] = sum(value * count for value, count in pairs) / sum(count for _, count in pairs)
        return means | _spreads(by_client, counts)

    def _scores(self, version: Version, wanted: Iterable[tuple[int | None, range, int | None]]) -> Iterator[Score]:
        """Each of `wanted` is whose model, which rows, and whose test set."""
        started: deque[Callable[[], Score]] = deque()
        for client, rows, owner in wanted:
            state = None if client is None or self._clients is None else self._clients.state_of(client)
            started.append(start_scoring(self._executor, version, rows, self._retries, state=state, owner=owner))
            if len(started) >= _CLIENTS_PER_WORKER * self._executor.workers:
                yield started.popleft()()
        while started:
            yield started.popleft()()


def _spreads(by_client: Sequence[dict[str, float]], counts: Sequence[int]) -> dict[str, float]:
    """Of the finite values. Each element of `by_client` stands for that count of clients."""
    spreads: dict[str, float] = {}
    for name in dict.fromkeys(name for measures in by_client for name in measures):
        found = zip((each.get(name, math.nan) for each in by_client), counts, strict=True)
        if pairs := [(value, count) for value, count in found if math.isfinite(value)]:
            values, weights = np.array(pairs).T
            variance = np.average((values - np.average(values, weights=weights)) ** 2, weights=weights)
            spreads |= {f"{name}_std": variance**0.5, f"{name}_min": values.min(), f"{name}_max": values.max()}
    return {name: float(value) for name, value in spreads.items()}
