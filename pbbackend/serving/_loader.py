"""Loading, reloading and unloading. A model's old stubs serve until its new ones are ready, so no request fails."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from pbbackend._util.deadline import Deadline
from pbbackend.errors import ConfigError, Error, PoolClosed
from pbbackend.serving import _repository
from pbbackend.serving._catalog import UNLOADED, Absence, Catalog
from pbbackend.serving._control import Control
from pbbackend.serving._errors import brief
from pbbackend.serving._model import Model
from pbbackend.serving._source import Source
from pbbackend.serving._threads import in_thread
from pbbackend.serving.scheduler.ensemble_plan import read_steps
from pbbackend.serving.scheduler.instances import Shared
from pbbackend.serving.scheduler.job import Job

_FINALIZE_S = 30.0


class Loader:
    """Its methods raise ConfigError. One model changes in one way at a time, and a caller that leaves stops nothing."""

    shared: Shared  # Set before the start. It holds the object that stubs call, which needs this one.

    def __init__(
        self, repositories: Sequence[Path], control: Control, catalog: Catalog, on_step: Callable[[Job], object]
    ) -> None:
        self.loading: set[str] = set()
        self.is_closing = False
        self._repositories, self._control, self._catalog, self._on_step = repositories, control, catalog, on_step
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._stamps: dict[str, object] = {}  # Of each loaded model's files.
        self._asked_for: set[str] = set()  # The loaded models that are not there only as an ensemble's steps.
        self._first_loads: dict[str, asyncio.Task[None]] = {}  # During the start.
        self._waits: list[tuple[str, str]] = []  # A model that is loading, and one whose change it waits for.
        self._open: set[Model] = set()  # Loading, loaded, or finishing their requests.
        self._tasks: set[asyncio.Task[Any]] = set()

    async def folders(self) -> dict[str, Path]:
        return await in_thread(lambda: _repository.find_folders(self._repositories))

    async def start(self) -> None:
        folders, control = await self.folders(), self._control
        if not folders and control.mode == "none":
            needs = "it needs NAME/config.pbtxt and NAME/1/model.py, or a finished run"
            raise ConfigError(f"{', '.join(map(str, self._repositories))} holds no model: {needs}")
        names = list(folders if control.mode == "none" or "*" in control.load_models else control.load_models)
        if unknown := [name for name in control.load_models if name != "*" and name not in folders]:
            raise ConfigError(f"the model repository has no model {unknown[0]!r} to load")
        self._asked_for.update(names)
        self._first_loads = {name: self._begin(self._load(name, folders[name])) for name in dict.fromkeys(names)}
        outcomes = await asyncio.gather(*map(asyncio.shield, self._first_loads.values()), return_exceptions=True)
        self._first_loads = {}
        self._refuse_if_closing()
        errors = [outcome for outcome in outcomes if outcome is not None]
        for error in errors:
            if not isinstance(error, ConfigError):
                raise error
        if errors and control.exit_on_error:
            raise ConfigError("; ".join(map(str, errors)))

    async def load(self, name: str, *, waiter: str | None = None, is_step: bool = False) -> None:
        """Does nothing if the model is loaded and no file of it has changed. `waiter` cannot load until this has."""
        if (folder := (await self.folders()).get(name)) is None:
            raise ConfigError(f"the model repository has no model {brief(name)}")
        with self._waiting(waiter, name):
            await asyncio.shield(self._first_loads.get(name) or self._begin(self._load(name, folder)))
        if not is_step:
            self._asked_for.add(name)

    async def wait_for(self, name: str, *, waiter: str) -> None:
        """Until a model that is not served yet has loaded or failed, if it is loading."""
        if name in self.loading and name not in self._catalog.loaded:
            with self._waiting(waiter, name):
                async with self._locks[name]:
                    pass

    async def unload(self, name: str, *, with_steps: bool = False, waiter: str | None = None) -> None:
        """The model takes no request once this has returned. It finishes those that it has, and then finalizes."""
        if name not in self._locks:
            return
        with self._waiting(waiter, name):
            async with self._locks[name]:
                models = self._catalog.loaded.pop(name, {})
                absence = self._catalog.absent.get(name, Absence(list(models), ""))
                self._catalog.absent[name] = absence._replace(reason=UNLOADED)
                self._asked_for.discard(name)
                for model in self._open:
                    if model.name == name:
                        model.refuse("it was unloaded")
                for model in models.values():
                    self._begin(self._retire(model))
        if with_steps:
            for step in _step_names(model.config for model in models.values()):
                if step not in self._asked_for and step not in _step_names(model.config for model in self._catalog):
                    await self.unload(step, with_steps=True, waiter=waiter)

    @contextlib.contextmanager
    def _waiting(self, waiter: str | None, name: str) -> Iterator[None]:
        needed = [name]
        for each in needed:
            needed += [later for earlier, later in self._waits if earlier == each and later not in needed]
        if waiter in needed and waiter in self.loading:
            raise ConfigError(f"model {waiter!r} cannot wait for model {name!r}, which cannot load before it does")
        self._waits.append(wait := (waiter or "", name))
        try:
            yield
        finally:
            self._waits.remove(wait)

    async def _load(self, name: str, folder: Path) -> None:
        async with self._locks[name]:
            sources: list[Source] = []
            self.loading.add(name)
            try:
                stamp = await in_thread(lambda: _repository.stamp(folder))
                sources = await in_thread(lambda: _repository.read_sources(folder, self._control))
                await self._load_steps(name, sources)
                if name not in self._catalog.loaded or stamp != self._stamps[name] or sources[0].is_ensemble:
                    self._replace(name, await self._start_models(sources))
                    self._stamps[name] = stamp
            except ConfigError as error:
                if name not in self._catalog.loaded:
                    self._catalog.absent[name] = Absence([source.version for source in sources], str(error))
                if not (self._first_loads and self._control.exit_on_error) and not self.is_closing:
                    self.shared.log.error("%s", str(error))
                raise
            finally:
                self.loading.discard(name)

    async def _load_steps(self, name: str, sources: Sequence[Source]) -> None:
        steps = _step_names(source.config for source in sources)
        try:
            await _all(self.load(step, waiter=name, is_step=True) for step in steps)
        except ConfigError as error:
            raise ConfigError(f"model {name!r} cannot be served, for one of its steps: {error}") from error

    async def _start_models(self, sources: Sequence[Source]) -> list[Model]:
        """All of them, or none."""
        self._refuse_if_closing()
        models = [Model(source, self.shared) for source in sources]
        self._open.update(models)
        try:
            await _all(self._start_model(model) for model in models)
            self._refuse_if_closing()
        except Exception:
            await _all(map(self._retire, models))
            raise
        return models

    async def _start_model(self, model: Model) -> None:
        self._refuse_if_closing()
        try:
            await model.start(self._catalog.find, self._on_step)
        except (ConfigError, PoolClosed):
            raise
        except (Error, OSError) as error:  # Such as a lack of descriptors, which must not end the other models.
            raise ConfigError(f"{model} cannot be served: {error}") from error

    def _replace(self, name: str, models: Sequence[Model]) -> None:
        old = self._catalog.loaded.get(name, {})
        self._catalog.loaded[name] = new = {model.version: model for model in models}
        self._catalog.absent.pop(name, None)
        for version, model in old.items():
            if version in new:
                model.hand_over(new[version], with_sequences=True)
            elif version == list(old)[-1]:  # Requests that name no version went to it.
                model.hand_over(models[-1], with_sequences=models[-1].version not in old)
            else:
                model.refuse("that version is no longer served")
            self._begin(self._retire(model))

    async def _retire(self, model: Model) -> None:
        await model.wait_until_idle()
        await model.close(timeout_s=_FINALIZE_S)
        self._open.discard(model)

    async def close(self, deadline: Deadline) -> None:
        """Every model stays until all are idle, since one that has a request may need any other."""
        self.is_closing = True
        for model in self._open:
            model.refuse("the server is closing")
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(deadline.left_s):
                while busy := [model for model in self._open if model.jobs.jobs]:
                    await busy[0].wait_until_idle()
        await _all([model.close(timeout_s=deadline.left_s) for model in self._open])
        while self._tasks:
            await asyncio.wait(self._tasks)

    def _refuse_if_closing(self) -> None:
        if self.is_closing:
            raise PoolClosed("the model server was closed while it was loading a model")

    def _begin(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def on_done(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled():
                task.exception()  # Its caller may have left, and a failure to load is in the log already.

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(on_done)
        return task


def _step_names(configs: Iterable[dict[str, Any]]) -> list[str]:
    steps = (step for config in configs if "ensemble_scheduling" in config for step in read_steps(config))
    return list(dict.fromkeys(step.model_name for step in steps))


async def _all(works: Iterable[Awaitable[object]]) -> None:
    """Waits for every one, and then raises the first error."""
    for outcome in await asyncio.gather(*works, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
