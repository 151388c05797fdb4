"""The worker that a federation runs in each stub, or inline: it trains one client at a time, and evaluates."""

import contextlib
import logging
import math
import numbers
import os
from collections import deque
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from pbbackend._util import portable, seeds
from pbbackend._util.raised import Raised
from pbbackend.config import Config
from pbbackend.errors import ConfigError
from pbbackend.ipc import Arena
from pbbackend.log import Record, context
from pbbackend.log.routing import Forward, Route, make_logger, process_route
from pbbackend.tracking.runs import scope
from pbbackend.training import _storage
from pbbackend.training._client import Client, Report, measure
from pbbackend.training._correction import Correction, Corrector
from pbbackend.training._layout import Rejected, Weights
from pbbackend.training._links import Link
from pbbackend.training._pristine import PristineModel
from pbbackend.training._samples import Samples
from pbbackend.training.components import Components

_MAPPED_ARENAS = 32
_TRIAL_ROWS = 32


def _device(choice: str) -> torch.device:
    if choice == "cpu" or (choice == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise ConfigError(f'runtime.device is "cuda", but torch {torch.__version__} finds no GPU: use "cpu" or "auto"')
    stub = os.environ.get("PBBACKEND_STUB", "stub-0")
    return torch.device("cuda", int(stub.rpartition("-")[2]) % torch.cuda.device_count())


class Runner:
    _failure: BaseException | None = None

    def initialize(self, args: Mapping[str, Any]) -> None:
        """A failure is kept for the first call, so that it is told once and not by each stub as it dies."""
        try:
            config = Config.from_checked_dict(args["config"])
            given = {name: portable.restore(value) for name, value in args["given"].items()}
            self.set_up(config, given, data=args["data"], out=args["out"], route=process_route)
        except (Exception, SystemExit) as error:
            self._failure = error

    def set_up(self, config: Config, given: Mapping[str, Any], *, data: Arena, out: Path, route: Route) -> None:
        """The data arena need not be filled until the first call."""
        self._config = config
        self._parts = Components(config, given)
        self._data_arena = data
        self.out = out
        self._route = route
        self._log = make_logger(route, "pbbackend.client")
        self._mapped: deque[Arena] = deque(maxlen=_MAPPED_ARENAS)
        self._device = _device(config.runtime.device)
        self._client_class = self._parts.client_class() or Client
        if not (isinstance(self._client_class, type) and issubclass(self._client_class, Client)):
            raise ConfigError(f"the client must be a subclass of pbbackend.training.Client, not {self._client_class!r}")
        self._parts.loss()
        self._parts.client_callbacks()

    @cached_property
    def _data(self) -> dict[str, Any]:
        data = self._data_arena.view()
        return {name: torch.from_numpy(item) if hasattr(item, "dtype") else item for name, item in data.items()}

    @cached_property
    def _model(self) -> PristineModel:
        if self._failure is not None:
            raise self._failure
        return PristineModel(self._parts.model(self._data["train_x"].shape[1:], self._data["outputs"]).to(self._device))

    def _samples(self, part: str, rows: torch.Tensor) -> Samples:
        data = self._data
        return Samples(data[f"{part}_x"], data[f"{part}_y"], rows=rows, scale=data["scale"], device=self._device)

    def _view(self, arena: Arena) -> Any:
        if arena not in self._mapped:  # Keeping it saves mapping its pages again when it next arrives.
            self._mapped.append(arena)
        return arena.view()

    def build(self, slot: Arena) -> dict[str, Any]:
        """Puts the initial weights into the slot, and returns their layout. Must be the first call."""
        model = self._model
        slot.reserve(model.layout.empty())
        weights = Weights(*self._view(slot))
        model.layout.gather(model.tensors, weights)
        self._parts.optimizer(model.holding(weights).parameters(), unseen=True)
        trial = self._samples("test", torch.arange(min(_TRIAL_ROWS, len(self._data["test_y"]))))
        try:
            measure(model.holding(weights), self._parts.loss(), trial)
        except Exception as error:
            shape = " x ".join(map(str, self._data["test_x"].shape[1:]))
            raise ConfigError(f"the model and its loss fail on test samples of {shape}: {Raised.of(error)}") from error
        self._parts.client_callbacks().warn_of_idle(self._log, in_clients=True)
        return model.layout.entries

    def warm_up(self) -> None:
        self._model.drop_gradients()

    def evaluate(self, version: Arena, start: int, stop: int) -> tuple[float, float | None]:
        model = self._model.holding(Weights(*self._view(version)["weights"]))
        seeds.reseed(self._config.seed, "evaluate", start)
        return measure(model, self._parts.loss(), self._samples("test", torch.arange(start, stop)))

    def train(self, version: Arena, slot: Arena, order: Mapping[str, Any]) -> dict[str, Any] | str:
        """Leaves the update in the slot, and returns what goes with it; or logs and returns why there is none."""
        model = self._model  # Failing to build it is not this client's failure.
        client, round, attempt = order["client"], order["round"], order["attempt"]
        fields = {"client": client, "round": round} | ({"attempt": attempt} if attempt > 1 else {})
        task = scope(round=round, client=client, task=order["task"], attempt=attempt, route=self._route)
        with context(**fields), task:
            try:
                return self._train(order, self._view(version), Weights(*self._view(slot)))
            except Rejected as error:
                self._log.error("client %d is left out of round %d: %s", client, round, str(error))
                return str(error)
            except (Exception, SystemExit) as error:
                raised = Raised.of(error)
                message = f"client {client} failed in round {round}: {raised.type_name}: {raised.text}"
                record = Record(raised.file, raised.line, logging.ERROR, message, logger=self._log.name, fields=fields)
                record.exception = raised.traceback
                Forward(self._route).emit([record])
                return str(raised)
            finally:
                model.drop_gradients()

    def _train(self, order: Mapping[str, Any], version: Mapping[str, Any], update: Weights) -> dict[str, Any]:
        start = Weights(*version["weights"])
        model = self._model.holding(start)
        saved = _storage.loads(order["state"]) if order["state"] else {}
        seeds.reseed(self._config.seed, "train", order["draw"], order["client"])
        client = self._make_client(order, saved)
        if order["asynchronous"]:
            client.async_configure(model, order["version"])
        else:
            client.configure(model)

        correction: Correction | None = portable.restore(order["correction"])
        corrector = None if correction is None else Corrector(correction, self._model)
        if correction is not None:
            correction.begin(start.parameters, version["broadcast"], saved.setdefault("correction", {}))
        with contextlib.nullcontext() if corrector is None else corrector.applied(getattr(client, "optimizer", None)):
            client.run()
        report = client.get_report()

        reply = _checked(report)
        self._model.layout.write_update(dict(report.weights), start, update)
        if correction is not None and corrector is not None:
            reply["extras"] = correction.end(update.parameters, steps=corrector.steps, lr=self._config.train.lr)
        saved |= {"state": client.state, "callbacks": client._callbacks.state_dict()}
        reply["state"] = _storage.dumps(saved) if any(saved.values()) else None
        reply["global_step"] = int(client.global_step)
        return reply

    def _make_client(self, order: Mapping[str, Any], saved: Mapping[str, Any]) -> Client:
        client: Client = self._client_class(order["client"])
        client.config, client.round, client.log = self._config, order["round"], self._log
        client.loss, client.global_step = order["loss"], order["global_step"]
        client.state = saved.get("state", client.state)
        client._parts, client._out, client._callbacks = self._parts, self.out, self._parts.client_callbacks()
        client._callbacks.load_state_dict(saved.get("callbacks", {}))
        client.set_link(Link(*order["link"]))
        client.set_delay(order["delay"])
        if order["preferred"] is not None:
            client.set_bias(order["preferred"], self._config.data.primary)
        if order["shards"] is not None:
            client.set_shard(order["shards"])
        client.set_data(self._samples("train", torch.frombuffer(bytearray(order["rows"]), dtype=torch.int64)))
        return client


def _checked(report: object) -> dict[str, Any]:
    if not isinstance(report, Report):
        raise Rejected(f"get_report() returned {type(report).__name__}, not a Report")
    values: dict[str, Any] = {"extras": {}}
    for name in "num_samples", "loss", "accuracy":
        value = getattr(report, name)
        value = value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value
        is_number = isinstance(value, numbers.Real) and math.isfinite(value)
        if name == "num_samples" and not (is_number and value > 0):
            raise Rejected(f"its num_samples is {value!r}, but must be above 0")
        if not is_number and not (name == "accuracy" and value is None):
            raise Rejected(f"its {name} is {value!r}")
        values[name] = value if value is None else int(value) if isinstance(value, numbers.Integral) else float(value)
    return values
