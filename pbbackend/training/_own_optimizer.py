"""Gives a user's optimizer the config's settings, and checks that it has taken them."""

import contextlib
import inspect
import threading
from collections.abc import Callable, Container, Iterator, Mapping
from functools import partial
from typing import Any

from torch import nn, optim
from torch.optim.optimizer import register_optimizer_step_pre_hook

from pbbackend.config import Config
from pbbackend.errors import BadValue, ConfigError

_ADAMS = {"adam": optim.Adam, "adamw": optim.AdamW}


def with_settings(make: Callable[..., Any], settings: Mapping[str, float]) -> Callable[..., Any]:
    """Binds those that it has a keyword for, unless it has bound them itself."""
    if not settings:
        return make
    keywords, bound = inspect.signature(make).parameters, make.keywords if isinstance(make, partial) else {}
    takes_any = any(each.kind is each.VAR_KEYWORD for each in keywords.values())
    taken = {name: value for name, value in settings.items() if name not in bound and (takes_any or name in keywords)}
    return partial(make, **taken)


def check_settings(
    make: Callable[..., Any], model: nn.Module, settings: Mapping[str, float], *, lr: float, lr_varies: bool
) -> None:
    """Raises ConfigError for a setting that would have no effect. An optimizer without `param_groups` is trusted."""

    def values_of(name: str, lr: float) -> list[Any] | None:
        groups = getattr(make(model.parameters(), lr=lr), "param_groups", None)
        return None if groups is None else [group.get(name) for group in groups]

    for name, value in settings.items():
        found = values_of(name, lr)
        if value not in ([getattr(make, "keywords", {}).get(name)] if found is None else found):
            raise ConfigError(
                f"train.{name} is {value:g}, but the optimizer does not use it: unset it, or take the keyword {name}"
            )
    if lr_varies and (rates := values_of("lr", lr)) is not None and rates == values_of("lr", lr / 2):
        raise ConfigError("train.lr_schedule or train.warmup_rounds is set, but the optimizer ignores its keyword lr")


def check_steps_model(optimizer: Any, configured: nn.Module | None, model: nn.Module) -> None:
    """Raises BadValue if a client has replaced its model, but kept the optimizer of the `configured` one."""
    if configured is None or configured is model or not hasattr(optimizer, "param_groups"):
        return
    stepped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    if stepped.isdisjoint(map(id, model.parameters())) and not stepped.isdisjoint(map(id, configured.parameters())):
        raise BadValue(
            "the client's optimizer belongs to the model that self.model replaced, so nothing would train: "
            "pass the new model to super().configure, or make a new optimizer"
        )


class SettingsWatch:
    """Finds the settings of `train` that none of the optimizers has which a user's client steps."""

    def __init__(self, config: Config, *, has_own_optimizer: bool) -> None:
        train = config.train
        self._values = {name: value for name in ("momentum", "weight_decay") if (value := getattr(train, name))}
        self._kind = None if has_own_optimizer else _ADAMS.get(train.optimizer)
        self._thread = threading.get_ident()
        self.dropped: list[str] | None = None  # Until a step. A loop that steps by hand may read the config itself.

    def watching(self) -> contextlib.AbstractContextManager[object]:
        return register_optimizer_step_pre_hook(self._note) if self._values or self._kind else contextlib.nullcontext()

    def _note(self, optimizer: Any, *_: object) -> None:
        if threading.get_ident() != self._thread:
            return
        unused = ["optimizer"] if self._kind and not isinstance(optimizer, self._kind) else []
        for name, value in self._values.items():
            found = [group.get(name) for group in optimizer.param_groups]
            found += [group["betas"][0] for group in optimizer.param_groups if name == "momentum" and "betas" in group]
            unused += [] if value in found else [name]
        self.dropped = unused if self.dropped is None else [name for name in self.dropped if name in unused]


@contextlib.contextmanager
def noting_rates(rates: set[float], parameter_ids: Container[int]) -> Iterator[None]:
    """Adds to `rates` each rate at which one of torch's optimizers steps those parameters, on this thread."""
    thread = threading.get_ident()

    def note(optimizer: Any, *_: object) -> None:
        for group in optimizer.param_groups if threading.get_ident() == thread else ():
            if group.get("lr") is not None and any(id(each) in parameter_ids for each in group["params"]):
                rates.add(float(group["lr"]))

    with register_optimizer_step_pre_hook(note):
        yield
