"""The strategy, the selection and the server's callbacks, from what the config names and what Python passed."""

from typing import Any

from pbbackend._util import user_code
from pbbackend.config import Config
from pbbackend.errors import ConfigError
from pbbackend.federation import selections, strategies
from pbbackend.federation._chooser import ByFunction
from pbbackend.federation._selection import Selection
from pbbackend.federation._server_part import overrides
from pbbackend.federation._strategy import Strategy
from pbbackend.training import EarlyStopping
from pbbackend.training.callbacks import Callbacks


def make_strategy(config: Config, given: object) -> Strategy:
    built_in = {name.lower(): getattr(strategies, name) for name in strategies.__all__}
    name = config.strategy.name
    chosen = given or built_in.get(name.replace("_", "")) or user_code.load(name)
    strategy = chosen if isinstance(chosen, Strategy) or not callable(chosen) else chosen(**config.strategy.options())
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


def make_selection(config: Config, given: object, strategy: Strategy) -> Selection:
    name = config.clients.selection
    if overrides(strategy, Strategy, "choose_clients"):
        if given is not None or name != "random":
            other = f'clients.selection is "{name}"' if given is None else "selection= was passed"
            raise ConfigError(f"{other}, but the strategy {type(strategy).__name__} chooses the clients itself")
        return ByFunction(strategy.choose_clients)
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


def make_callbacks(config: Config, given: list[Any]) -> Callbacks:
    callbacks = [*map(user_code.load, config.train.callbacks), *given]
    if config.train.patience is not None:
        callbacks.append(EarlyStopping(patience=config.train.patience, name="train.patience"))
    return Callbacks(callbacks)
