"""What a run asks of a Flower client: its initial parameters, training, and evaluation."""

import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from pbbackend._runfolder.client_states import ClientState
from pbbackend._util import seeds
from pbbackend.config import Config
from pbbackend.errors import BadType, ConfigError
from pbbackend.log import Logger, context
from pbbackend.training._client import Client, Report
from pbbackend.training._samples import Samples
from pbbackend.training.flower import _arrays
from pbbackend.training.flower._app import App, Arrays, flattened
from pbbackend.training.metrics import reported_numbers
from pbbackend.training.task import Incompatible, Rejected

# The metrics that stand for a loss and an accuracy, by preference. They are those of Flower's own examples.
_TRAIN_LOSS = ("train_loss", "loss")
_TRAIN_ACCURACY = ("accuracy", "val_accuracy")
_LOSS = ("loss", "eval_loss", "test_loss")
_ACCURACY = ("accuracy", "eval_acc", "eval_accuracy", "test_accuracy")

ConfigFunction = Callable[[int], Mapping[str, Any]]


class Flower:
    """A run's Flower app, with its settings."""

    def __init__(
        self, given: Any, config: Config, *, on_fit: ConfigFunction | None, on_evaluate: ConfigFunction | None
    ) -> None:
        self.app = App(given, config)
        self._seed = config.seed
        section = config.flower
        self._configs = {"fit": (section.fit_config, on_fit), "evaluate": (section.evaluate_config, on_evaluate)}

    def config_for(self, method: str, round: int) -> dict[str, Any]:
        """The same for every client of the round, even if the function draws at random."""
        table, function = self._configs[method]
        if function is None:
            return flattened(table)
        with seeds.seeded(self._seed, f"flower.{method}_config", round):
            made = function(round)
        if not isinstance(made, Mapping):
            raise BadType(f"on_{method}_config_fn returned {type(made).__name__}, not a dict")
        if both := sorted(made.keys() & flattened(table).keys()):
            raise ConfigError(f"flower.{method}_config and on_{method}_config_fn both set {both[0]}: remove one")
        return flattened(table) | dict(made)

    def model(self, made: Any) -> nn.Module:
        """`made` is what the run's model function returned, or None for client 0's own parameters.

        Every worker asks that client, from one seed, so what a client_fn caches at its first call is the same in all.
        """
        for method in self._configs:
            self.config_for(method, 1)  # So that a fault in one is found before the run begins.
        own = self._own_parameters()
        if made is None:  # Again, since a call that fills a cache may draw more numbers than one that finds it filled.
            seeds.reseed(self._seed, "flower.parameters")
            own = self._own_parameters()
        if made is None and not own:
            raise ConfigError(
                "the Flower client has no get_parameters: set model= or model.name to its torch module's class, or to "
                "a function that returns its initial arrays"
            )
        model = _arrays.as_module(own if made is None else made)
        if own:
            _arrays.check_same_shapes(own, _arrays.arrays_of(model))
        return model

    def _own_parameters(self) -> Arrays:
        if not self.app.has_client_fn:
            return {}
        reply = self.app.call("get_parameters", 0, round=0, arrays={}, config={}, state={})
        return {} if reply is None else reply.arrays

    def evaluate(self, model: nn.Module, kept: ClientState, *, client: int, round: int, log: Logger) -> list[Any]:
        """Returns the client's count of examples, its measures, and its state. Empty if it has no evaluate."""
        arrays, config = _arrays.arrays_of(model), self.config_for("evaluate", round)
        seeds.reseed(self._seed, "flower.evaluate", round, client)
        with context(client=client, round=round):
            reply = self.app.call("evaluate", client, round=round, arrays=arrays, config=config, state=kept.state or {})
        if reply is None:
            return []
        if not (isinstance(reply.examples, numbers.Real) and 0 <= float(reply.examples) < math.inf):
            raise Rejected(f"it evaluated on {reply.examples!r} examples")
        metrics = reported_numbers(reply.metrics, source="the client's evaluation", log=log)
        measures = {"loss": _take(metrics, _LOSS), "accuracy": _take(metrics, _ACCURACY)}
        metrics |= {name: value for name, value in measures.items() if value is not None}
        kept.state = reply.state if reply.state or kept.state else kept.state
        return [float(reply.examples), metrics, kept.to_bytes()]


class FlowerClient(Client):
    """One call of the Flower client's `fit`. It has its own data, model and optimizer, and `state` is its context's."""

    def set_data(self, data: Samples) -> None:
        pass

    def configure(self, model: nn.Module) -> None:
        self.model = model

    def run(self) -> None:
        components, stepper = self._engine_setup.components, self._engine_setup.stepper
        assert components is not None
        if stepper is not None and stepper.corrects:
            raise Incompatible("its term in the gradients cannot reach a Flower client's own loop")
        flower = components.flower
        sent, config = _arrays.arrays_of(self.model), flower.config_for("fit", self.round) | dict(self.instructions)
        reply = flower.app.call("train", self.client_id, round=self.round, arrays=sent, config=config, state=self.state)
        if reply is None:
            raise Incompatible("the Flower client has neither a fit method nor a train function")
        self.state = reply.state
        self.metrics = {name: value for name, value in reply.metrics.items() if isinstance(value, int | float)}
        others = {name: value for name, value in reply.metrics.items() if name not in self.metrics}
        loss, accuracy = _take(self.metrics, _TRAIN_LOSS), _take(self.metrics, _TRAIN_ACCURACY)
        if loss is None and "high_loss" in self.config.clients.selection.rpartition(":")[2]:
            raise Incompatible(f'clients.selection needs a loss, but the Flower client reports no "{_TRAIN_LOSS[0]}"')
        if accuracy is None and self.config.strategy.weighting == "accuracy":
            raise Incompatible('strategy.weighting needs an accuracy, but the Flower client reports no "accuracy"')
        weights = _arrays.as_weights(reply.arrays, sent, by_name=not flower.app.has_client_fn)
        self.loss = self.loss if loss is None else loss
        self._report = Report(self.client_id, reply.examples, weights, self.loss, self.delay, accuracy, values=others)

    def get_report(self) -> Report:
        return self._report


def _take(metrics: dict[str, float], names: tuple[str, ...]) -> float | None:
    return next((metrics.pop(name) for name in names if name in metrics), None)
