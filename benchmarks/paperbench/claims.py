"""What each strategy's paper claims, how that is measured, and against what."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pbbackend.config import Config

CONFIGS = Path(__file__).parents[2] / "examples/papers"
_LAST_SHARE = 0.2  # Of the rounds, over which accuracy is averaged. On skewed data it swings from round to round.

Measure = Literal["accuracy", "round", "virtual_s"]  # The last two are columns of history.csv, read at the target.


@dataclass(frozen=True)
class Claim:
    text: str
    measure: Measure
    baseline: str = "FedAvg"
    baseline_overrides: tuple[str, ...] = ()  # Beside the strategy, which is FedAvg.


CLAIMS = {
    "fedavg": Claim("Fewer rounds than one step a round", "round", "FedSGD", ("train.batch_size=60000",)),
    "fedprox": Claim(
        "More accurate with 90% stragglers",
        "accuracy",
        "FedAvg without them",
        ("clients.class=", "clients.dropout=0.9"),
    ),
    "fedavgm": Claim("More accurate on skewed labels", "accuracy"),
    "fedadam": Claim("More accurate on small, skewed clients", "accuracy"),
    "fedyogi": Claim("More accurate on small, skewed clients", "accuracy"),
    "scaffold": Claim("Fewer rounds with one label a client", "round"),
    "fedasync": Claim("Fewer updates, though they are stale", "round"),
    "fedbuff": Claim("Sooner in virtual time", "virtual_s"),
    "median": Claim("Survives 20% opposite updates", "accuracy"),
    "trimmed_mean": Claim("Survives 20% opposite updates", "accuracy"),
    "krum": Claim("Survives 30% noise", "accuracy"),
}


def configs_of(name: str, overrides: Sequence[str]) -> tuple[Config, Config]:
    """The method's and its baseline's."""
    method = Config.load(CONFIGS / f"{name}.toml", overrides)
    return method, Config.from_dict(method.to_dict() | {"strategy": {}}, CLAIMS[name].baseline_overrides)


@dataclass(frozen=True)
class Score:
    value: float | None  # None if the run failed, or missed its target.
    best_accuracy: float

    def cost(self, measure: Measure) -> float:
        """Less is better."""
        return math.inf if self.value is None else -self.value if measure == "accuracy" else self.value


def score_of(history: Sequence[Mapping[str, str]], config: Config, measure: Measure) -> Score:
    evaluated = [row for row in history if row["accuracy"]]
    best = max((float(row["accuracy"]) for row in evaluated), default=0.0)
    if measure != "accuracy":
        reached = (row for row in evaluated if float(row["accuracy"]) >= (config.train.target_accuracy or math.inf))
        return Score(next((float(row[measure]) for row in reached), None), best)
    rounds = config.train.rounds
    last = [float(row["accuracy"]) for row in evaluated if int(row["round"]) > (1 - _LAST_SHARE) * rounds]
    return Score(statistics.fmean(last) if len(history) == rounds else None, best)


def verdict(method: Sequence[Score], baseline: Sequence[Score], measure: Measure) -> str:
    """Each has a score for each seed."""
    wins = sum(ours.cost(measure) < theirs.cost(measure) for ours, theirs in zip(method, baseline, strict=True))
    return f"{'yes' if wins == len(method) else 'no'}, {wins} of {len(method)}"
