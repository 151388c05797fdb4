"""The strategy section, whose keys depend on the strategy that it names."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from pbbackend._util.wording import show
from pbbackend.config._schema import Section
from pbbackend.config._values import BelowOne, Count, NotNegative, Positive, Table
from pbbackend.config.paths import Code

_WEIGHTED = {"weighting": "samples"}
_ADAPTIVE = _WEIGHTED | {"server_lr": 0.01, "beta1": 0.9, "beta2": 0.99, "tau": 1e-3}
# The options of each built-in strategy, with the defaults of its class, which cannot be imported without torch.
OPTIONS: dict[str, Mapping[str, object]] = {
    "fedavg": _WEIGHTED,
    "fedprox": _WEIGHTED | {"mu": 0.01},
    "fedavgm": _WEIGHTED | {"server_lr": 1.0, "beta": 0.9},
    "fedadam": _ADAPTIVE,
    "fedyogi": _ADAPTIVE,
    "scaffold": {"server_lr": 1.0},
    "fedasync": {"alpha": 0.6, "rho": 0.005, "staleness": "polynomial"},
    "fedbuff": {"server_lr": 1.0, "buffer": 10},
    "median": {},
    "trimmed_mean": {"trim": 0.2},
    "krum": {"byzantine": 1, "keep": 1},
}
ASYNCHRONOUS = ("fedasync", "fedbuff")


class StrategySection(Section):
    """An option that is None is left to the strategy, which holds its paper's default."""

    name: Annotated[str, Code(example="MyStrategy", builtins=tuple(OPTIONS))] = "fedavg"
    weighting: Literal["samples", "accuracy", "magnitude", "uniform"] | None = None
    mu: NotNegative | None = None
    server_lr: Positive | None = None
    beta: BelowOne | None = None
    beta1: BelowOne | None = None
    beta2: BelowOne | None = None
    tau: Positive | None = None
    alpha: Annotated[float, Field(gt=0, le=1)] | None = None
    rho: NotNegative | None = None
    staleness: Literal["constant", "polynomial", "hinge"] | None = None
    buffer: Count | None = None
    trim: Annotated[float, Field(ge=0, lt=0.5)] | None = None
    byzantine: Annotated[int, Field(ge=0)] | None = None
    keep: Count | None = None
    args: Table = Table()

    def options(self) -> dict[str, Any]:
        """The keyword arguments for the strategy's class: the options that are set, and `args`."""
        return {**self._set_options(), **self.args}

    def with_defaults(self, *, is_private: bool) -> Self:
        uniform = {"weighting": "uniform"} if is_private and self.name in OPTIONS else {}
        return self.model_copy(update={**OPTIONS.get(self.name, {}), **uniform, **self._set_options()})

    def _set_options(self) -> dict[str, Any]:
        return self.model_dump(exclude={"name", "args"}, exclude_none=True)

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        taken = OPTIONS.get(self.name)
        for option in self._set_options():
            if taken is not None and option not in taken:
                takers = ", ".join(name for name, options in OPTIONS.items() if option in options)
                raise ValueError(
                    f"strategy.{option} is set, but strategy.name is {show(self.name)}, which does not take it; "
                    f"it is for {takers}"
                )
            if taken is None and option in self.args:
                raise ValueError(f"strategy.{option} and strategy.args.{option} are both set; remove one")
        if taken is not None and self.args:
            raise ValueError(
                f"strategy.args is for a strategy of your own, but strategy.name is {show(self.name)}, "
                f"which takes {', '.join(f'strategy.{option}' for option in taken) or 'no options'}"
            )
        return self
