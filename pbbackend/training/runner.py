"""The worker that a federation runs in each stub, or inline. Its arguments and results are arenas and plain data."""

import contextlib
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from pbbackend._runfolder.client_states import ClientState
from pbbackend._util import portable, seeds
from pbbackend._util.raised import Raised
from pbbackend.config import Config
from pbbackend.errors import ConfigError
from pbbackend.ipc import Arena
from pbbackend.log.routing import Route, make_logger, process_route
from pbbackend.training import _devices, evaluator
from pbbackend.training._client import Client
from pbbackend.training._leftovers import Leftovers
from pbbackend.training._reusable_model import ReusableModel
from pbbackend.training._shared_data import SharedData
from pbbackend.training.components import Components
from pbbackend.training.engines import Engines, Job, Workspace
from pbbackend.training.exchange import Download, Weights
from pbbackend.training.metrics import MetricFailed
from pbbackend.training.task import Assignment, EngineChoice

_MAPPED_ARENAS = 32
_TRIAL_ROWS = 32


class Runner:
    _failure: BaseException | None = None
    _leftovers: Sequence[Leftovers] = ()
    lazy_sets: Any = None  # Set by an executor in the parent's process, which need not copy them.
    shares_process = False  # With the parent.

    def initialize(self, args: Mapping[str, Any]) -> None:
        """A failure is kept for the first call, so that it is reported once and not by every stub."""
        try:
            config = Config.from_checked_dict(args["config"])
            _devices.choose(config.runtime.device)  # Before users' modules are imported, which may use "cuda".
            given = portable.restore(args["given"])
            self.set_up(config, given, data=args["data"], initial=args["initial"], out=args["out"], route=process_route)
        except (Exception, SystemExit) as error:
            self._failure = error
            return
        if config.clients.timeout_s is not None:
            # Or a stub that replaces another would build the model in its first client's time. One that starts before
            # the data is there gets a call for that, and a call also reports a model that cannot be built.
            with contextlib.suppress(Exception, SystemExit):
                self.warm_up()

    def set_up(
        self, config: Config, given: Mapping[str, Any], *, data: Arena, initial: Arena, out: Path, route: Route
    ) -> None:
        """Loads users' code. `data` must be filled by the first call, and `initial` by the first with a version."""
        self.out = out
        self._config = config
        self._device = _devices.choose(config.runtime.device)
        self._components = Components(config, given, device=self._device)
        self._data_arena = data
        self._initial = initial
        self._route = route
        self._mapped: deque[Arena] = deque(maxlen=_MAPPED_ARENAS)
        client_class = self._components.client_class() or Client
        if not (isinstance(client_class, type) and issubclass(client_class, Client)):
            raise ConfigError(
                f"the client must be a subclass of pbbackend.training.Client, not {client_class!r}. "
                "Flower's go in flower= or flower.client"
            )
        self._components.loss()
        self._metrics = self._components.metrics
        callbacks = self._components.client_callbacks()
        if not self._components.began_in_format_1:
            callbacks.check_side(in_clients=True)

    @cached_property
    def _workspace(self) -> Workspace:
        if self._failure is not None:
            raise self._failure
        collate, log = self._components.collate(), make_logger(self._route, "pbbackend.client")
        data = SharedData(self._data_arena.view(), collate=collate, lazy=self.lazy_sets)
        model = self._components.model(data.input_shape, data.outputs).to(self._device)
        section, loss = self._config.model, self._components.loss()
        reusable = ReusableModel(
            model, local=section.local, unfrozen=section.unfrozen, beside=[loss], device=self._device
        )
        leftovers = partial(Leftovers, shares_process=self.shares_process, model=model, log=log)
        data.in_collate = leftovers(collate)
        on_client_class = leftovers(None if self._components.began_in_format_1 else self._components.client_class())
        self._leftovers = data.in_collate, on_client_class
        data.fit_types_to(model, self._device)
        data.seed_with_samples([*model.modules(), loss])
        return Workspace(
            config=self._config,
            components=self._components,
            model=reusable,
            data=data,
            device=self._device,
            route=self._route,
            log=log,
            on_client_class=on_client_class,
            shares_process=self.shares_process,
        )

    @cached_property
    def _engines(self) -> Engines:
        return Engines(self._workspace)

    def _view(self, arena: Arena) -> Any:
        if arena not in self._mapped:  # Keeping it saves mapping its pages again when it next arrives.
            self._mapped.append(arena)
        return arena.view()

    def build(self, slot: Arena) -> list[Any]:
        """Puts the Initial into the slot, tries the model, and returns its Exchange and the EngineChoice.

        A third item says whether it takes float64. It must be the first call.
        """
        workspace = self._workspace
        model = workspace.model
        weights = model.publish(slot, self._try_forward)
        self._components.check_optimizer(model.reset_to(weights))
        try:
            trial = self._score(model.reset_to(weights), 0, 0 if self._components.has_flower else _TRIAL_ROWS)
        except MetricFailed as error:
            raise ConfigError(str(error)) from error
        except Exception as error:
            shape = f" of {' x '.join(map(str, sides))}" if (sides := workspace.data.input_shape) else ""
            raise ConfigError(f"the model and its loss fail on test samples{shape}: {Raised.of(error)}") from error
        evaluator.check_trial(trial, self._metrics, self._config, has_own_client=bool(self._components.client_class()))
        self._components.client_callbacks().warn_of_unused(workspace.log, in_clients=True)
        if self._config.privacy.is_on:
            model.find_changing_buffers(weights, self._try_forward)
        wants_reference = self._config.runtime.engine == "reference"
        engine = (
            EngineChoice(reason='runtime.engine is "reference"') if wants_reference else self._engines.choose(weights)
        )
        return [model.exchange.to_message(), engine, workspace.data.floats_as == torch.float64]

    def _try_forward(self, model: torch.nn.Module) -> None:
        samples = self._workspace.data.test_samples(0, _TRIAL_ROWS, self._device)
        next(samples._batches_to_score(max(self._config.train.batch_size, 2))).output_of(model)

    def warm_up(self) -> None:
        """Builds the model, so that the first task need not."""
        self._workspace.model.drop_gradients()

    @contextlib.contextmanager
    def without_leftovers(self) -> Iterator[None]:
        """Around a call in the user's process. What the server or the user's program changes between calls stays."""
        for each in self._leftovers:
            each.record()
        try:
            yield
        finally:
            for each in self._leftovers:
                each.remove()

    def evaluate(self, version: Arena, start: int, stop: int, state: bytes | None, owner: int | None) -> list[Any]:
        """Returns the Score on those rows, as `SharedData.scored_samples` counts them.

        `state` is the ClientState whose local tensors the model gets.
        """
        self._workspace.model.attach(self._initial)
        weights = Download.from_message(self._view(version)).weights
        model = self._workspace.model.reset_to(weights, ClientState.from_bytes(state).local)
        seeds.reseed(self._config.seed, "evaluate", start, *([] if owner is None else [owner]))
        return list(self._score(model, start, stop, owner))

    def ask_to_evaluate(self, version: Arena, client: int, round: int, state: bytes | None) -> list[Any]:
        """Returns what `Flower.evaluate` does."""
        workspace, kept = self._workspace, ClientState.from_bytes(state)
        workspace.model.attach(self._initial)
        model = workspace.model.reset_to(Download.from_message(self._view(version)).weights, kept.local)
        return self._components.flower.evaluate(model, kept, client=client, round=round, log=workspace.log)

    def _score(self, model: torch.nn.Module, start: int, stop: int, owner: int | None = None) -> evaluator.Score:
        samples = self._workspace.data.scored_samples(start, stop, owner, self._device)
        batches = samples._batches_to_score(self._config.train.batch_size)
        return evaluator.evaluate(model, self._components.loss(), batches, self._metrics)

    def train(self, version: Arena, slot: Arena, assignment: list[Any]) -> list[list[Any]]:
        """Takes an Assignment, leaves its updates in the slot, and returns a TaskResult for each task."""
        self._workspace.model.attach(self._initial)  # Failing to build the model is no client's failure.
        download = Download.from_message(self._view(version))
        job = Job(Assignment.from_message(assignment), download, download.weights.to(self._device), self.out)
        return list(map(list, self._engines.train(job, Weights(*self._view(slot)))))
