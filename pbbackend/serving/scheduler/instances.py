"""The instances of one version of one model: a pool with one stub for each."""

import asyncio
import contextvars
import math
import sys
from dataclasses import dataclass

from pbbackend._util.machine import usable_cpus
from pbbackend.errors import ConfigError, StubDied, StubError
from pbbackend.ipc import Arena
from pbbackend.log import Logger, LogHub
from pbbackend.log.fields import replace_fields
from pbbackend.pool.managed import ManagedPool, Stub
from pbbackend.serving._log_settings import LogSettings
from pbbackend.serving._source import Config, Source
from pbbackend.serving._statistics import Statistics
from pbbackend.serving._stub_calls import cause_of
from pbbackend.serving._threads import in_thread
from pbbackend.serving.limits import Limits
from pbbackend.serving.scheduler.alarm import Alarm
from pbbackend.serving.scheduler.base import InstanceScheduler
from pbbackend.serving.scheduler.instance import Instance

_WORKER_MODULE = "pbbackend.serving.triton.worker"
_READY_WAIT_S = 2.0


@dataclass(frozen=True, kw_only=True)
class Shared:
    """What all of a server's models have in common."""

    limits: Limits
    log_settings: LogSettings
    metrics: Arena
    hub: LogHub | None
    log: Logger
    services: object  # Stubs call its methods.
    by_stub: dict[Stub, Instance]


class Instances:
    scheduler: InstanceScheduler  # Set after `start`, since the model can add to the config that chooses it.

    def __init__(self, source: Source, statistics: Statistics, shared: Shared) -> None:
        count = len(source.instance_args)
        self.title = str(source)
        self.slots: list[Instance | None] = [None] * count  # None while a stub starts.
        self.statistics = statistics
        self.timeout_s = shared.limits.timeout_s
        self.log_settings = shared.log_settings
        self.alarm = Alarm(self._kill_overdue)
        self.log_context = contextvars.Context()  # The record of a stub's death has the fields of its call.
        self.log_context.run(replace_fields, {"model": source.name})
        self._shared = shared
        self._has_is_ready = False
        self._is_ready: asyncio.Future[bool | str] | None = None  # The last call of the model's `is_ready`.
        self.pool = ManagedPool(
            f"{_WORKER_MODULE}:Worker",
            stubs=count,
            hub=shared.hub,
            args=(tuple(source), shared.metrics, shared.log_settings),
            parent=shared.services,
            threads=max(usable_cpus() // count, 1),
            preload=[_WORKER_MODULE, *(["torch"] if source.needs_torch else [])],
            max_restarts=sys.maxsize,  # Or a few bad requests in a row would end the model for everyone.
        )

    async def start(self) -> Config:
        """Returns the config, with what `auto_complete_config` added. Raises ConfigError if the model cannot load."""
        self.pool.launch()
        self.pool.attach(asyncio.get_running_loop(), on_ready=self._on_ready, on_death=self._on_death)
        try:
            await asyncio.wrap_future(self.pool.started())
            description: tuple[Config, bool] = await self.pool.arun("describe", [], timeout_s=self.timeout_s)
        except StubError as error:
            raise ConfigError(cause_of(error)) from error
        config, self._has_is_ready = description
        return config

    async def close(self, *, timeout_s: float | None) -> None:
        await in_thread(lambda: self.pool.close(timeout_s=timeout_s))
        self.alarm.cancel()

    def free_instance(self) -> Instance | None:
        for instance in self.slots:
            if instance is not None and instance.is_free:
                return instance
        return None

    async def why_unready(self) -> str | None:
        """The model's own `is_ready` is called only if an instance is idle. Otherwise its last answer is used."""
        asked, instance = self._is_ready, self.free_instance()
        if self._has_is_ready and instance is not None and (asked is None or asked.done()):
            asked = self._is_ready = instance.ask_is_ready()
            asked.add_done_callback(self._log_failure)
        if asked is not None and not asked.done():
            await asyncio.wait([asked], timeout=_READY_WAIT_S)
        if not any(self.slots):
            return "it has no stub that has started"
        if asked is None:
            return None
        if not asked.done():
            return "its is_ready() does not return"
        return None if asked.result() is True else "its is_ready() " + ("failed" if asked.result() else "is false")

    def _log_failure(self, asked: asyncio.Future[bool | str]) -> None:
        if isinstance(cause := asked.result(), str):
            self._shared.log.warning("%s: is_ready() failed: %s", self.title, cause)

    def _on_ready(self, stub: Stub) -> None:
        instance = self._shared.by_stub[stub] = Instance(stub, self)
        self.slots[instance.index] = instance
        if hasattr(self, "scheduler"):
            self.scheduler.on_free(instance)

    def _on_death(self, stub: Stub, error: StubDied) -> None:
        instance = self._shared.by_stub.pop(stub)
        if self.slots[instance.index] is instance:
            self.slots[instance.index] = None
        if hasattr(self, "scheduler"):
            instance.on_death(error)

    def _kill_overdue(self, now: float) -> None:
        for instance in filter(None, self.slots):
            if instance.due_at <= now:
                instance.due_at = math.inf
                self.pool.kill(instance.stub, f"{instance.method}() passed its deadline of {self.timeout_s:g} s")
            self.alarm.set(instance.due_at)
