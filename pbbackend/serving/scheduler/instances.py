"""The instances of one version of one model: a pool with one stub for each."""

import asyncio
import sys
from collections.abc import Sequence

from pbbackend._util.machine import usable_cpus
from pbbackend.errors import ConfigError, PoolClosed, PoolFull, StubError
from pbbackend.ipc import Arena
from pbbackend.log import Logger, LogHub, context
from pbbackend.pool import Health
from pbbackend.pool.managed import ManagedPool
from pbbackend.serving._log_settings import LogSettings
from pbbackend.serving._messages import InferRequest, InferResult, unpack_result
from pbbackend.serving._source import Config, Source
from pbbackend.serving._stub_calls import call_stub, cause_of
from pbbackend.serving.limits import Limits

_WORKER_MODULE = "pbbackend.serving.triton.worker"
_READY_WAIT_S = 2.0


class Instances:
    def __init__(
        self,
        source: Source,
        *,
        limits: Limits,
        log_settings: LogSettings,
        metrics: Arena,
        hub: LogHub | None,
        log: Logger,
    ) -> None:
        self._name, self._title = source.name, str(source)
        self._timeout_s = limits.timeout_s
        self._log_settings = log_settings
        self._log = log
        self._has_is_ready = False
        self._last_is_ready = True
        self._ready_check: asyncio.Task[None] | None = None
        count = len(source.instance_args)
        self._pool = ManagedPool(
            f"{_WORKER_MODULE}:Worker",
            stubs=count,
            hub=hub,
            args=(source, metrics, log_settings),
            threads=max(usable_cpus() // count, 1),
            preload=[_WORKER_MODULE, *(["torch"] if source.needs_torch else [])],
            max_restarts=sys.maxsize,  # Or a few bad requests in a row would end the model for everyone.
            max_queue=limits.max_queue,
        )

    def launch(self) -> None:
        self._pool.launch()

    def wait_until_loaded(self) -> Config:
        """Returns the config, with what `auto_complete_config` added. Raises ConfigError if the model cannot load."""
        try:
            self._pool.started().result()
            description: tuple[Config, bool] = self._pool.call("describe")
        except StubError as error:
            raise ConfigError(f"{self._title} cannot be served: {cause_of(error)}") from error
        config, self._has_is_ready = description
        return config

    def close(self, *, timeout_s: float | None) -> None:
        self._pool.close(timeout_s=timeout_s)

    def health(self) -> Health:
        return self._pool.health()

    async def execute(self, batch: Sequence[InferRequest]) -> list[InferResult]:
        """Runs the requests in one call of the model's `execute`, and returns a result for each, in order.

        Batches wait for a free instance in the order of their calls. Raises RequestError if the whole batch is lost:
        the queue is full, the time ran out or the stub died. Cancelling withdraws a batch that is still waiting.
        """
        packed = [request.pack() for request in batch]
        with context(model=self._name):
            results = await call_stub(
                self._pool, "execute", packed, self._log_settings, title=self._title, timeout_s=self._timeout_s
            )
        return list(map(unpack_result, results))

    async def is_ready(self) -> bool:
        """The model's own `is_ready` is called only if an instance is idle. Otherwise its last answer is used."""
        health = self._pool.health()
        if self._has_is_ready and any(stub.state == "idle" for stub in health.stubs):
            if self._ready_check is None or self._ready_check.done():
                self._ready_check = asyncio.create_task(self._call_is_ready())
            await asyncio.wait([self._ready_check], timeout=_READY_WAIT_S)
        return health.ready > 0 and self._last_is_ready

    async def _call_is_ready(self) -> None:
        try:
            self._last_is_ready = await self._pool.acall("is_ready", timeout_s=self._timeout_s)
        except (PoolFull, PoolClosed):
            pass
        except StubError as error:
            if error.stub:
                self._last_is_ready = False
                self._log.warning("%s: is_ready() failed: %s", self._title, cause_of(error))
