"""The parts of a run under which the guarantee would not hold. The config refuses the settings itself."""

import json
from collections.abc import Mapping
from typing import Any

from pbbackend._runfolder.model_file import ModelInfo
from pbbackend.errors import ConfigError
from pbbackend.federation._server_part import overrides
from pbbackend.federation._strategy import Strategy
from pbbackend.training import EarlyStopping
from pbbackend.training.callbacks import Callbacks

# Each of these would see an update before the noise, or who was sampled.
_SEES_CLIENTS = ("add", "add_to_mean", "weight", "instructions_for", "choose_clients")


def check_strategy(strategy: Strategy, given: Mapping[str, Any]) -> None:
    name = type(strategy).__name__
    if "selection" in given:
        raise ConfigError("selection= was passed, but [privacy] must sample the clients itself")
    if strategy.buffer is not None:
        raise ConfigError(f"the strategy {name} is asynchronous, but [privacy] needs synchronous rounds")
    for method in _SEES_CLIENTS:
        if overrides(strategy, Strategy, method) or method in vars(strategy):
            raise ConfigError(
                f"the strategy {name} has its own {method}, but [privacy] gives a strategy only each round's noisy "
                "mean: override apply instead"
            )
    if strategy.buffers_rule == "median":
        raise ConfigError(f'the strategy {name} has buffers_rule = "median", but [privacy] needs "mean"')
    was_chosen = strategy is given.get("strategy") and "weighting" in vars(strategy)
    if strategy.weighting != "uniform" and (was_chosen or strategy.weighting != Strategy.weighting):
        raise ConfigError(
            f'the strategy {name} has weighting = "{strategy.weighting}", but [privacy] needs weighting="uniform"'
        )


def check_callbacks(callbacks: Callbacks) -> None:
    for callback in callbacks:
        if isinstance(callback, EarlyStopping):
            raise ConfigError(stop_refusal(f"the callback {callback.name} would stop the run"))


def stop_refusal(what: str) -> str:
    return f"{what}, but with [privacy] only train.rounds may end it: what a callback sees has no noise"


def check_data(info: ModelInfo, trained: ModelInfo | None) -> None:
    """What was fitted for the first weights, which `trained` describes, is as public as they are."""
    for field in "x_scaling", "y_scaling", *([] if info.input_dtype == "uint8" else ["columns"]):
        fitted = getattr(info, field)
        if fitted is not None and json.dumps(fitted) != json.dumps(getattr(trained, field, None)):
            raise ConfigError(
                "the data is standardized or encoded by statistics of all clients' rows, which [privacy] would not "
                "cover: set model.weights to a run on public rows, or give arrays that you have scaled by constants"
            )
