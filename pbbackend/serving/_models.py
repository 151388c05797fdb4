"""A server's models, which is all that a front end sees of the server."""

import asyncio
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pbbackend._util.deadline import Deadline
from pbbackend.errors import ConfigError, PoolClosed
from pbbackend.log import LogHub, get_logger
from pbbackend.pool.managed import Stub
from pbbackend.serving._catalog import UNLOADED, Catalog
from pbbackend.serving._control import Control
from pbbackend.serving._errors import ErrorCode, RequestError, brief
from pbbackend.serving._loader import Loader
from pbbackend.serving._log_settings import LogSettings
from pbbackend.serving._metric_table import MetricTable
from pbbackend.serving._model import Model as Model
from pbbackend.serving._services import Services
from pbbackend.serving.limits import Limits
from pbbackend.serving.scheduler.deadlocks import Deadlocks
from pbbackend.serving.scheduler.instance import Instance
from pbbackend.serving.scheduler.instances import Shared

_DEFAULTS = Control()


class ModelSet(Catalog):
    """It belongs to the event loop that runs `start`. Whatever `start` does, `close` must follow."""

    def __init__(
        self,
        repositories: Sequence[Path],
        *,
        control: Control = _DEFAULTS,
        limits: Limits,
        log_settings: LogSettings,
        hub: LogHub | None,
    ) -> None:
        super().__init__()
        self.log_settings = log_settings
        self.metric_table = MetricTable.create()
        self._control = control
        deadlocks = Deadlocks()
        by_stub: dict[Stub, Instance] = {}
        self._loader = Loader(repositories, control, self, deadlocks.check)
        self._loader.shared = Shared(
            limits=limits,
            log_settings=log_settings,
            metrics=self.metric_table.arena,
            hub=hub,
            log=(get_logger if hub is None else hub.get_logger)("pbbackend.serving"),
            services=Services(self, by_stub, deadlocks),
            by_stub=by_stub,
        )

    async def start(self) -> None:
        """Raises one ConfigError for all the models that cannot load, or PoolClosed if `close` came first."""
        await self._loader.start()

    async def close(self, *, timeout_s: float | None = 30.0) -> None:
        """Refuses new requests, finishes the others and lets the models finalize. `timeout_s` ends all of that."""
        await self._loader.close(Deadline(timeout_s))

    async def load(self, name: str, parameters: Mapping[str, Any] | None = None, *, waiter: str | None = None) -> None:
        """Loads or reloads a folder of the repository. Raises RequestError, and then what was served still is."""
        self._require_control()
        for key in parameters or ():
            raise RequestError(f"the parameter {brief(key)} is not supported: a model is loaded only from its folder")
        try:
            await self._loader.load(name, waiter=waiter)
        except ConfigError as error:
            raise RequestError(str(error)) from None
        except PoolClosed as error:
            raise RequestError(str(error), ErrorCode.UNAVAILABLE) from None

    async def unload(self, name: str, unload_dependents: bool = False, *, waiter: str | None = None) -> None:
        """With `unload_dependents`, an ensemble takes with it the steps that were loaded for it alone."""
        self._require_control()
        try:
            await self._loader.unload(name, with_steps=unload_dependents, waiter=waiter)
        except ConfigError as error:
            raise RequestError(str(error)) from None

    async def find_for(self, waiter: str | None, name: str, version: str) -> Model:
        """Like `find`. A `waiter` is a model that is initializing, and so may be loading beside the other."""
        if waiter is not None:
            try:
                await self._loader.wait_for(name, waiter=waiter)
            except ConfigError as error:
                raise RequestError(str(error), ErrorCode.UNAVAILABLE) from None
        return self.find(name, version)

    def _require_control(self) -> None:
        if self._control.mode != "explicit":
            message = "models can be loaded and unloaded only with --model-control-mode=explicit"
            raise RequestError(message, ErrorCode.UNAVAILABLE)

    async def unready(self) -> list[str]:
        """Why the server is not ready. Empty if it is."""
        if self._loader.is_closing:
            return ["the server is closing"]
        if not self._control.strict_readiness:
            return []
        failed = [
            f"model {name!r} could not be loaded" for name, each in self.absent.items() if each.reason != UNLOADED
        ]
        return failed + [f"{model} is not ready: {why}" for model, why in await self._readiness() if why is not None]

    async def _readiness(self) -> list[tuple[Model, str | None]]:
        models = list(self)
        return list(zip(models, await asyncio.gather(*(model.why_unready() for model in models)), strict=True))

    async def index(self, ready_only: bool = False) -> list[dict[str, str]]:
        """Every model of the repository, in Triton's JSON form."""
        try:
            names = set(await self._loader.folders())
        except ConfigError as error:
            raise RequestError(str(error), ErrorCode.INTERNAL) from None
        entries = [
            {"name": model.name, "version": model.version}
            | ({"state": "READY"} if why is None else {"state": "UNAVAILABLE", "reason": why})
            for model, why in await self._readiness()
        ]
        for name in names - {entry["name"] for entry in entries}:
            if name in self._loader.loading:
                entries.append({"name": name, "state": "LOADING"})
            elif (absence := self.absent.get(name)) is not None:
                state = {"name": name, "state": "UNAVAILABLE", "reason": absence.reason}
                entries += [state | {"version": version} for version in absence.versions] or [state]
            else:
                entries.append({"name": name})
        entries.sort(key=lambda entry: entry["name"])
        return [entry for entry in entries if not ready_only or entry.get("state") == "READY"]

    def statistics(self, name: str | None = None, version: str | None = None) -> list[dict[str, Any]]:
        """Triton's `model_stats`: of one version, of every version of one model, or of all."""
        models = sorted(self, key=lambda model: model.name)
        if name:
            found = self.find(name, version)
            models = [found] if version else list(self.loaded[name].values())
        return [{"name": model.name, "version": model.version} | model.jobs.statistics.describe() for model in models]
