"""Runs the example experiments and draws their plots."""

import argparse
import csv
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from numpy.typing import NDArray

from pbbackend.config import Config
from pbbackend.federation import Federation

Column = NDArray[np.float64]
History = Mapping[str, Column]

GOAL = 0.8
_AXES = {"round": "round", "virtual_s": "virtual seconds"}
_COLORS = ("#1f6fb2", "#d9730d", "#2e8b57", "#8e5bb5")


@dataclass(frozen=True)
class Experiment:
    title: str
    variants: Mapping[str, Sequence[str]]  # Each curve's overrides of the config.
    against: Sequence[str] = ("round",)  # Columns of history.csv, a panel each.


# By the name of the config, which is also that of the plot.
EXPERIMENTS = {
    "label_shards": Experiment(
        "FedAvg on IID clients and on label shards",
        {"IID": ["data.partition=iid"], "2 shards a client": []},
    ),
    "client_drift": Experiment(
        "Strategies on Dirichlet(0.1) labels",
        {
            "FedAvg": ["strategy.name=fedavg"],
            "FedProx, mu 0.1": ["strategy.name=fedprox", "strategy.mu=0.1"],
            "SCAFFOLD": [],
            "FedProx, mu 1": ["strategy.name=fedprox", "strategy.mu=1"],
        },
    ),
    "slow_links": Experiment(
        "Synchronous and buffered training on slow links",
        {"FedAvg": ["strategy.name=fedavg"], "FedBuff": []},
        against=("virtual_s", "round"),
    ),
}


def run(name: str, overrides: Sequence[str], seed: int) -> History:
    """Runs inline, because starting workers would take longer than it saves. The result is the same."""
    path = Path(__file__).with_name(f"{name}.toml")
    config = Config.load(path, [*overrides, f"seed={seed}", "runtime.executor=inline"])
    with tempfile.TemporaryDirectory() as folder:
        result = Federation(config, out=Path(folder, "run")).run()
        rows = list(csv.DictReader((result.out / "history.csv").read_text().splitlines()))
    return {column: np.array([float(row[column]) for row in rows]) for column in ("accuracy", *_AXES)}


def on_one_axis(histories: Sequence[History], against: str) -> tuple[Column, Column]:
    """The points that every seed has reached, and each seed's latest accuracy at them."""
    points = np.unique(np.concatenate([history[against] for history in histories]))
    first, last = max(each[against][0] for each in histories), min(each[against][-1] for each in histories)
    points = points[(first <= points) & (points <= last)]
    latest = [each["accuracy"][np.searchsorted(each[against], points, "right") - 1] for each in histories]
    return points, np.array(latest)


def draw(experiment: Experiment, curves: Mapping[str, Sequence[History]], path: Path) -> None:
    figure = Figure(figsize=(4.5 + 2 * len(experiment.against), 3.4), layout="constrained")
    panels = figure.subplots(1, len(experiment.against), sharey=True, squeeze=False)[0]
    for panel, against in zip(panels, experiment.against, strict=True):
        for (label, histories), color in zip(curves.items(), _COLORS, strict=False):
            points, accuracies = on_one_axis(histories, against)
            panel.plot(points, accuracies.mean(axis=0), color=color, label=label)
            panel.fill_between(points, accuracies.min(axis=0), accuracies.max(axis=0), color=color, alpha=0.12, lw=0)
        panel.set(xlabel=_AXES[against], xlim=(0, None), ylim=(0, 1))
        panel.grid(axis="y", color="#e5e5e5")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("test accuracy")
    panels[0].yaxis.set_major_formatter(PercentFormatter(1))
    panels[0].legend(loc="lower right", frameon=False)
    figure.suptitle(experiment.title, fontweight="bold")
    figure.savefig(path, dpi=100)


def describe(histories: Sequence[History], against: Sequence[str]) -> str:
    final = np.array([history["accuracy"][-1] for history in histories])
    parts = [f"ends at {final.mean():.1%} ({final.min():.1%} to {final.max():.1%})"]
    for column in against:
        reached = np.array([each[column][each["accuracy"] >= GOAL].min(initial=np.inf) for each in histories])
        spread = f"{np.median(reached):.0f} ({reached.min():.0f} to {reached.max():.0f})"
        parts.append(f"{_AXES[column]} at {GOAL:.0%}: {spread.replace('inf', 'never')}")
    return "; ".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(EXPERIMENTS), help="one experiment, and not all")
    parser.add_argument("--seeds", type=int, default=5, metavar="N", help="runs of each curve (default: 5)")
    parser.add_argument("--out", type=Path, default=Path("runs/plots"), metavar="DIR", help="(default: runs/plots)")
    options = parser.parse_args()
    if options.seeds < 1:
        parser.error("--seeds must be at least 1")
    options.out.mkdir(parents=True, exist_ok=True)
    for name in [options.only] if options.only else EXPERIMENTS:
        experiment, curves = EXPERIMENTS[name], {}
        print(experiment.title, flush=True)
        for label, overrides in experiment.variants.items():
            curves[label] = [run(name, overrides, seed) for seed in range(1, options.seeds + 1)]
            print(f"  {label}: {describe(curves[label], experiment.against)}", flush=True)
        draw(experiment, curves, options.out / f"{name}.png")
        print(f"  {options.out / name}.png", flush=True)


if __name__ == "__main__":
    main()
