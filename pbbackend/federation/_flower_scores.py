"""Scores a run as Flower does: clients evaluate the global model on their own data, and count by their examples."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Set
from typing import Any

from pbbackend._runfolder.tables import HISTORY
from pbbackend._util import seeds
from pbbackend.config import Config
from pbbackend.errors import ConfigError, RunError, StubDied, StubError
from pbbackend.federation._client_store import ClientStore
from pbbackend.federation._spread import spread
from pbbackend.federation.executors import Executor, Version
from pbbackend.log import Logger

_CLIENTS_PER_WORKER = 4  # Asked at once. Each has its state in memory meanwhile.
_FIRST_STATE_FILE = 1 << 60  # Tasks name the files of clients' states, and no run has so many tasks.


class FlowerScores:
    def __init__(self, config: Config, executor: Executor, clients: ClientStore, log: Logger) -> None:
        self._config = config
        self._executor = executor
        self._clients = clients
        self._log = log
        self._has_told = False

    def evaluate(self, version: Version, round: int, busy: Set[int]) -> dict[str, float]:
        """Each measure comes with its spread over clients. A `busy` client's state is left to the task that it has."""
        reported: dict[str, list[tuple[float, float]]] = {}
        for client, (examples, metrics, state) in self._replies(version, round):
            if client not in busy and state != self._clients.state_of(client):
                self._clients.keep_state(client, _FIRST_STATE_FILE + round * self._config.clients.total + client, state)
            for name, value in metrics.items() if examples else ():
                reported.setdefault(name, []).append((value, examples))
        scores: dict[str, float] = {}
        for name, pairs in reported.items():
            # A loss that has diverged must show. Another measure may be undefined, as AUC is for one class.
            if pairs := [pair for pair in pairs if math.isfinite(pair[0]) or name == "loss"]:
                mean = sum(value * examples for value, examples in pairs) / sum(examples for _, examples in pairs)
                scores |= spread(name, (value for value, _ in pairs)) | {name: mean}
        self._check(scores)
        measures = {name: scores.pop(name) for name in ("accuracy", "loss") if name in scores}
        return measures | dict(HISTORY.with_free_names(scores))

    def _check(self, scores: dict[str, float]) -> None:
        train = self._config.train
        if not 0 <= scores.get("accuracy_min", 0) <= scores.get("accuracy_max", 0) <= 1:
            self._tell("there is no accuracy, because the clients' is not a share from 0 to 1: it is in own_accuracy")
            scores |= {f"own_{name}": scores.pop(name) for name in spread("accuracy", [0])}
        for key, value, name in (
            ("target_accuracy", train.target_accuracy, "accuracy"),
            ("patience", train.patience, "loss"),
        ):
            if value is not None and name not in scores:
                raise ConfigError(f'train.{key} is set, but the Flower clients\' evaluation gives no "{name}"')
        if not scores and self._config.flower.fraction_evaluate:
            self._tell("there are no scores, because the Flower clients do not evaluate")

    def _tell(self, message: str) -> None:
        if not self._has_told:
            self._has_told = True
            self._log.warning("%s", message)

    def _chosen(self, round: int) -> list[int]:
        total, fraction = self._config.clients.total, self._config.flower.fraction_evaluate
        count = max(int(total * fraction + 1e-9), 1) if fraction else 0
        return sorted(
            seeds.generator(self._config.seed, "evaluators", round).choice(total, count, replace=False).tolist()
        )

    def _replies(self, version: Version, round: int) -> Iterator[tuple[int, list[Any]]]:
        """Of the clients that have an evaluate, in order."""

        def start(client: int) -> Callable[[], Any]:
            state, timeout_s = self._clients.state_of(client), self._config.clients.timeout_s
            return self._executor.ask_to_evaluate(version, client, round, state, timeout_s=timeout_s)

        waiting, started = deque(self._chosen(round)), deque[tuple[int, Callable[[], Any]]]()
        while waiting or started:
            while waiting and len(started) < _CLIENTS_PER_WORKER * self._executor.workers:
                started.append((waiting[0], start(waiting.popleft())))
            client, wait = started.popleft()
            for retries_left in range(self._config.clients.retries, -1, -1):
                try:
                    reply = wait()
                    break
                except StubError as error:
                    if not retries_left or not isinstance(error, StubDied):
                        raise RunError(f"client {client} cannot evaluate in round {round}: {error}") from error
                    wait = start(client)
            if reply:
                yield client, reply
