"""The strategy, the selection and the server's callbacks, from what the config names and what Python passed."""

import inspect
from collections.abc import Callable
from typing import Any

from pbbackend._util import user_code
from pbbackend._util.addresses import hide_in_text
from pbbackend.config import Config
from pbbackend.errors import ConfigError
from pbbackend.federation import selections, strategies
from pbbackend.federation._chooser import ByFunction
from pbbackend.federation._selection import Selection
from pbbackend.federation._server_part import overrides
from pbbackend.federation._strategy import Strategy
from pbbackend.training import EarlyStopping
from pbbackend.training.callbacks import Callbacks


def make_strategy(config: Config, given: object, *, began_in_format_1: bool) -> Strategy:
    built_in = {name.lower(): getattr(strategies, name) for name in strategies.__all__}
    name = config.strategy.name
    chosen = given or built_in.get(name.replace("_", "")) or user_code.load(name)
    options = config.strategy.options()
    if isinstance(chosen, Strategy) and not began_in_format_1:
        _check_options_of(chosen, config)
    strategy = chosen if isinstance(chosen, Strategy) or not callable(chosen) else _with_options(chosen, options)
    if not isinstance(strategy, Strategy):
        raise ConfigError(f"the strategy must be a pbbackend.federation.Strategy, not {type(strategy).__name__}")
    if strategy.buffer is not None and not (isinstance(strategy.buffer, int) and strategy.buffer >= 1):
        raise ConfigError(f"the strategy's buffer is {strategy.buffer!r}, but must be None or a whole number from 1 up")
    if strategy.buffer is not None and config.train.deadline_s is not None:
        raise ConfigError(
            f"train.deadline_s is set, but {type(strategy).__name__} is asynchronous and waits for nobody"
        )
    if strategy.buffers_rule not in (None, "mean", "median"):
        raise ConfigError(f'the strategy\'s buffers_rule is {strategy.buffers_rule!r}, but must be "mean" or "median"')
    strategy._sum, strategy._total_weight = None, 0.0  # An earlier run may have left updates in the sum.
    return strategy


def _with_options(make: Callable[..., Any], options: dict[str, Any]) -> Any:
    """A class that leaves `weighting` to Strategy need not take it as a keyword."""
    if isinstance(make, type) and "weighting" in options and getattr(make, "weighting", None) == Strategy.weighting:
        keywords = inspect.signature(make).parameters.values()
        if not any(each.name == "weighting" or each.kind is each.VAR_KEYWORD for each in keywords):
            strategy = make(**{option: value for option, value in options.items() if option != "weighting"})
            strategy.weighting = options["weighting"]
            return strategy
    return make(**options)


def _check_options_of(strategy: Strategy, config: Config) -> None:
    """An object is already made, so an option can only agree with it."""
    for option, value in config.strategy.options().items():
        fallback = strategy.proximal if option in ("mu", "rho") else None
        if getattr(strategy, option, fallback) != value:
            key = f"strategy.{option}" if option not in config.strategy.args else f"strategy.args.{option}"
            raise ConfigError(
                f"{key} is {hide_in_text(repr(value))}, but strategy= is an object that was made otherwise: "
                "unset the key, or pass the class"
            )


def make_selection(config: Config, given: object, strategy: Strategy) -> Selection:
    name = config.clients.selection
    if overrides(strategy, Strategy, "choose_clients"):
        if given is not None or name not in ("random", "strategy"):
            other = f'clients.selection is "{name}"' if given is None else "selection= was passed"
            raise ConfigError(f"{other}, but the strategy {type(strategy).__name__} chooses the clients itself")
        return ByFunction(strategy.choose_clients)
    if given is None and name == "strategy":
        raise ConfigError(f'clients.selection is "strategy", but {type(strategy).__name__} has no choose_clients')
    built_in = {each.lower(): getattr(selections, each) for each in selections.__all__} | {"random": Selection}
    chosen = given if given is not None else built_in.get(name.replace("_", "")) or user_code.load(name)
    selection = chosen() if isinstance(chosen, type) else chosen
    if isinstance(selection, Selection):
        kind = type(selection).__name__
        if selection.profiling not in (None, "apply", "discard"):
            raise ConfigError(f'{kind}.profiling is {selection.profiling!r}, but must be None, "apply" or "discard"')
        if selection.profiling and strategy.buffer is not None:
            raise ConfigError(f"the selection {kind} profiles clients, which needs synchronous rounds")
        return selection
    if not callable(selection):
        raise ConfigError(
            "the selection must be a function or a pbbackend.federation.Selection, not " + type(selection).__name__
        )
    return ByFunction(selection)


def make_callbacks(config: Config, given: list[Any], *, has_validation: bool) -> Callbacks:
    """With a validation part, patience is BestModel's job."""
    callbacks = [*map(user_code.load, config.train.callbacks), *given]
    train = config.train
    if train.patience is not None and not has_validation:
        callbacks.append(EarlyStopping(train.select_by, patience=train.patience, name="train.patience"))
    elif train.select_by != "loss" and not has_validation:
        raise ConfigError("train.select_by is set, but there is nothing to select on: set data.validation_share = 0.1")
    return Callbacks(callbacks)
