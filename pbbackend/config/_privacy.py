"""The privacy section, and the other settings under which its guarantee would not hold."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from pbbackend._util.wording import show
from pbbackend.config._schema import Section
from pbbackend.config._sections import ClientsSection, TrainSection
from pbbackend.config._strategy import OPTIONS, StrategySection
from pbbackend.config._values import Positive

_DELTA = 1e-5
_LEAST_NOISE = 0.01  # Epsilon is in the thousands there, and the accountant's series fail well below it.


class PrivacySection(Section):
    clip: Positive | None = None
    noise_multiplier: Annotated[float, Field(ge=0, le=1e6)] | None = None
    delta: Annotated[float, Field(gt=0, lt=1)] | None = None
    seed: Annotated[int, Field(ge=0)] | None = None

    @property
    def is_on(self) -> bool:
        return self.clip is not None

    @model_validator(mode="before")
    @classmethod
    def _fill_default(cls, given: object) -> object:
        if isinstance(given, dict) and given.get("clip") is not None and given.get("delta") is None:
            return given | {"delta": _DELTA}
        return given

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        given = [key for key, value in self if value is not None]
        if given and (missing := [f"privacy.{key}" for key in ("clip", "noise_multiplier") if key not in given]):
            raise ValueError(f"privacy.{given[0]} is set, which needs {' and '.join(missing)}")
        if self.noise_multiplier and self.noise_multiplier < _LEAST_NOISE:
            raise ValueError(
                f"privacy.noise_multiplier is {self.noise_multiplier:g}, but must be at least {_LEAST_NOISE}, "
                "or 0 to clip without noise"
            )
        return self


def check_private(clients: ClientsSection, train: TrainSection, strategy: StrategySection) -> None:
    """Raises ValueError for a setting that would let more than the noisy mean shape the model."""
    if clients.selection != "random":
        raise ValueError(f'clients.selection is {show(clients.selection)}, but [privacy] needs "random"')
    if strategy.weighting not in (None, "uniform"):
        raise ValueError(f'strategy.weighting is {show(strategy.weighting)}, but [privacy] needs "uniform"')
    of_the_mean = [name for name, options in OPTIONS.items() if "weighting" in options]
    if strategy.name in OPTIONS and strategy.name not in of_the_mean:
        raise ValueError(
            f"strategy.name is {show(strategy.name)}, which needs single updates, but [privacy] gives a strategy only "
            f"each round's noisy mean: use {', '.join(of_the_mean)} or your own"
        )
    if train.select_by != "loss":
        raise ValueError("train.select_by is set, but with [privacy] the last model is saved: scores have no noise")
    for key in "target_accuracy", "patience":
        if getattr(train, key) is not None:
            raise ValueError(
                f"train.{key} is set, but with [privacy] no score may decide when the run ends, since scores have no "
                "noise: set train.rounds alone"
            )
