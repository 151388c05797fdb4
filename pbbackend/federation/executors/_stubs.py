"""The executor that runs clients in a pool of stubs on this machine."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from pbbackend._util import gpus
from pbbackend._util.machine import usable_cpus
from pbbackend.config import Config
from pbbackend.federation.executors._base import Executor, PoolSettings, Version, Wait, arenas_of, runner_args
from pbbackend.ipc import Arena
from pbbackend.log import LogHub


class StubExecutor(Executor):
    """Starts the fork server at once, so that it imports torch while the parent reads the data."""

    def __init__(
        self, config: Config, given: Mapping[str, Any], *, hub: LogHub, out: Path, should_stop: Callable[[], bool]
    ) -> None:
        args = runner_args(config, given)
        super().__init__(should_stop)
        self.workers = config.runtime.stubs or min(
            gpus.count(config.runtime.device) or usable_cpus(), config.clients.per_round
        )
        args |= {"out": out, "data": self.data, "initial": self.initial}
        self._pool = PoolSettings.of(config, given).launch(
            "pbbackend.training.runner:Runner", stubs=self.workers, hub=hub, args=args
        )

    def start(self) -> None:
        self._wait(self._pool.started())

    def build(self) -> Wait:
        layout = super().build()
        for _ in range(self.workers - 1):
            self._pool.begin("warm_up")  # Not waited for: any error here is raised by "build" too.
        return layout

    def _submit(
        self, method: str, args: list[Any], version: Version | None, slot: Arena | None, timeout_s: float | None
    ) -> Wait:
        return partial(self._wait, self._pool.begin(method, [*arenas_of(version, slot), *args], timeout_s=timeout_s))

    def has_workers(self) -> bool:
        return self._pool.has_stubs()

    def close(self, *, at_once: bool) -> None:
        """Nobody waits any more for a call that is left, such as an asynchronous client's when the run ends early."""
        try:
            health = self._pool.health()
            has_calls = health.queued or any(stub.state == "busy" for stub in health.stubs)
            self._pool.abort() if at_once or has_calls else self._pool.close()
        finally:
            super().close(at_once=at_once)
