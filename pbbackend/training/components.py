"""The pieces of training that a config names or Python passes: model, client, loss, optimizer, callbacks."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pbbackend._util import seeds, user_code
from pbbackend.config import Config
from pbbackend.config.paths import FROM_FLOWER
from pbbackend.errors import ConfigError
from pbbackend.training import _devices, _models
from pbbackend.training._leftovers import Leftovers
from pbbackend.training._own_copy import build_own_copy
from pbbackend.training._own_optimizer import check_settings, with_settings
from pbbackend.training._sgd import PlainSgd
from pbbackend.training.batch import Collate, Loss
from pbbackend.training.callbacks import Callbacks
from pbbackend.training.metrics import Metrics

if TYPE_CHECKING:
    from pbbackend.training.flower import Flower

_MODELS: dict[str, Callable[..., nn.Module]] = {"2nn": _models.two_layer, "cnn": _models.convolutional}


def _mse(output: Tensor, target: Tensor) -> Tensor:
    if not target.is_floating_point() and output.numel() != target.numel():
        target = functional.one_hot(target, output.shape[-1])
    return functional.mse_loss(output, target.reshape(output.shape).to(output.dtype))


class Components:
    """`given` holds what was passed in Python, which takes the place of what the config names."""

    def __init__(self, config: Config, given: Mapping[str, Any], *, device: torch.device = _devices.CPU) -> None:
        self._device = device
        self._placed_loss: Loss | None = None
        self._config = config
        self._given = given
        # Such a run goes on dropping the settings and delays that it dropped then, and so keeps its bits.
        self.began_in_format_1: bool = given.get("began_in_format_1", False)
        self.has_flower = "flower" in given or config.flower.client is not None

    def _choose(self, component: str, named: str | None, builtins: Mapping[str, Any]) -> Any:
        if component in self._given or named is None:
            return self._given.get(component)
        return builtins[named] if named in builtins else user_code.load(named)

    def model(self, shape: Sequence[int], outputs: int) -> nn.Module:
        """The same initial weights wherever it is called."""
        builtins = {name: partial(make, shape, outputs) for name, make in _MODELS.items()}
        flower = self.flower if self.has_flower else None
        make = self._choose("model", self._config.model.name, builtins | {FROM_FLOWER: lambda: None})
        build = partial(self._build, make)
        model = build_own_copy(build) if self._given.get("in_users_process") else build()
        model = model if flower is None else flower.model(model)
        if not isinstance(model, nn.Module):
            raise ConfigError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
        return model

    def _build(self, make: Callable[..., Any]) -> Any:
        seeds.reseed(self._config.seed, "model")
        try:
            return make(**self._config.to_dict()["model"]["args"])
        except TypeError as error:
            if error.__traceback__ is None or error.__traceback__.tb_next is not None:
                raise  # From inside the model's own code, whose line says more.
            args = self._config.without_secrets().to_dict()["model"]["args"]
            raise ConfigError(f"model.args is {args}, which the model does not take: {error}") from None

    @cached_property
    def flower(self) -> "Flower":
        from pbbackend.training.flower import Flower

        seeds.reseed(self._config.seed, "flower.import")  # Many build their model, or split their data, at import.
        section = self._config.flower
        return Flower(
            self._choose("flower", section.client, {}),
            self._config,
            on_fit=self._choose("on_fit_config_fn", section.on_fit_config_fn, {}),
            on_evaluate=self._choose("on_evaluate_config_fn", section.on_evaluate_config_fn, {}),
        )

    def client_class(self) -> Any:
        if self.has_flower:
            from pbbackend.training.flower import FlowerClient

            return FlowerClient
        return self._choose("client", self._config.clients.class_, {})

    def collate(self) -> Collate | None:
        collate: Collate | None = self._choose("collate", self._config.data.collate, {})
        if collate is not None and not callable(collate):
            raise ConfigError(f"collate must be a function of a list of samples, not {type(collate).__name__}")
        return collate

    @contextlib.contextmanager
    def borrowed_collate(self) -> Iterator[Collate | None]:
        """For the server, whose batch must leave no tensor in it for inline clients."""
        leftovers = Leftovers(collate := self.collate(), shares_process=True)
        try:
            yield collate
        finally:
            leftovers.remove()

    def has_own_optimizer(self) -> bool:
        return "optimizer" in self._given or ":" in self._config.train.optimizer

    def loss(self) -> Loss:
        loss = self._choose("loss", self._config.train.loss, {"cross_entropy": functional.cross_entropy, "mse": _mse})
        if isinstance(loss, type):
            return _devices.loss_on(self._device, loss())
        if self._placed_loss is None:
            self._placed_loss = _devices.loss_on(self._device, loss)
        return self._placed_loss

    @cached_property
    def metrics(self) -> Metrics:
        return Metrics(self._given.get("metrics", ()))

    @cached_property
    def _optimizer_settings(self) -> dict[str, float]:
        names = () if self.began_in_format_1 else ("momentum", "weight_decay")
        return {name: value for name in names if (value := getattr(self._config.train, name))}

    @cached_property
    def _own_optimizer(self) -> Callable[..., Any]:
        return with_settings(self._choose("optimizer", self._config.train.optimizer, {}), self._optimizer_settings)

    def optimizer(self, parameters: Iterable[nn.Parameter], *, lr: float, is_private: bool) -> Any:
        """`is_private` says that no user code will see the optimizer, so it need not be one of torch's."""
        train = self._config.train
        if self.has_own_optimizer():
            return self._own_optimizer(parameters, lr=lr)
        if train.optimizer == "sgd":
            sgd = PlainSgd if is_private else torch.optim.SGD
            return sgd(parameters, lr=lr, momentum=train.momentum, weight_decay=train.weight_decay)
        adam = torch.optim.Adam if train.optimizer == "adam" else torch.optim.AdamW
        return adam(parameters, lr=lr, weight_decay=train.weight_decay)

    def check_optimizer(self, model: nn.Module) -> None:
        """Makes one, and raises ConfigError for a setting that it would drop."""
        train, settings = self._config.train, self._optimizer_settings
        self.optimizer(model.parameters(), lr=train.lr, is_private=True)
        if self.has_own_optimizer():
            check_settings(self._own_optimizer, model, settings, lr=train.lr, lr_varies=train.lr_varies)
        elif "momentum" in settings and train.optimizer != "sgd":
            raise ConfigError(
                f'train.momentum is {train.momentum:g}, but train.optimizer is "{train.optimizer}", which has none'
            )

    def client_callbacks(self) -> Callbacks:
        """New ones each time, so that nothing passes from one client to the next."""
        named = map(user_code.load, self._config.clients.callbacks)
        return Callbacks(copy.deepcopy([*named, *self._given.get("client_callbacks", ())]))
