"""The trials as figures, and the project's targets beside what this run measured."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from common.tables import Target, print_table, ratio, target
from fedbench.contenders import CONTENDERS
from fedbench.trial import Trial
from fedbench.workloads import WORKLOADS

_NAMES = {
    "small": "Small model",
    "large": "Large model",
    "many": "Many small clients",
    "cnn": "Convolutions",
    "hooked": "Reference engine",
}


@dataclass(frozen=True, kw_only=True)
class Figures:
    """One contender on one workload. Times are medians over the timed trials, and results are means."""

    workload: str
    contender: str
    round_s: float
    round_range_s: tuple[float, float]
    first_round_ends_s: float
    peak_bytes: int | None
    accuracy: float
    loss: float


def _summarise_cell(trials: Sequence[Trial]) -> Figures:
    timed = [trial for trial in trials if trial.peak_bytes is None]
    rounds_s = [trial.round_s for trial in timed]
    return Figures(
        workload=timed[0].workload,
        contender=timed[0].contender,
        round_s=statistics.median(rounds_s),
        round_range_s=(min(rounds_s), max(rounds_s)),
        first_round_ends_s=statistics.median(trial.round_ends_s[0] for trial in timed),
        peak_bytes=max((trial.peak_bytes for trial in trials if trial.peak_bytes is not None), default=None),
        accuracy=statistics.fmean(trial.accuracy for trial in timed),
        loss=statistics.fmean(trial.loss for trial in timed),
    )


def summarise(trials: Sequence[Trial]) -> list[Figures]:
    cells: dict[tuple[str, str], list[Trial]] = {(load, key): [] for load in WORKLOADS for key in CONTENDERS}
    for trial in trials:
        cells[trial.workload, trial.contender].append(trial)
    return [_summarise_cell(cell) for cell in cells.values() if cell]


def judge(figures: Sequence[Figures]) -> list[Target]:
    def best(figure: str, workload: str, *contenders: str) -> float | None:
        found = {each.contender: getattr(each, figure) for each in figures if each.workload == workload}
        values = [value for key in contenders if (value := found.get(key)) is not None]
        return min(values) if len(values) == len(contenders) else None

    targets = []

    def add(name: str, relation: str, bound: float, first: float | None, second: float | None) -> None:
        targets.append(target(name, relation, bound, ratio(first, second)))

    plain = ["plain-1", "plain-2"]
    for workload, whose, keys, relation, bound in (
        ("small", "the one-thread plain loop's", ["plain-1"], "at least", 2.7),
        ("small", "pfl's", ["pfl"], "at least", 1.8),
        ("small", "Flower's", ["flower"], "at least", 2.5),
        ("large", "the faster plain loop's", plain, "over", 1),
        ("large", "pfl's", ["pfl"], "at least", 2),
        ("large", "Flower's", ["flower"], "at least", 4),
        ("many", "the one-thread plain loop's", ["plain-1"], "at least", 8),
        ("many", "pfl's", ["pfl"], "at least", 4),
        ("cnn", "the one-thread plain loop's", ["plain-1"], "at least", 2.5),
        ("cnn", "pfl's", ["pfl"], "at least", 1.3),
        ("hooked", "pfl's", ["pfl"], "at least", 1),
    ):
        name = f"{_NAMES[workload]}, speed of a round over {whose}"
        add(name, relation, bound, best("round_s", workload, *keys), best("round_s", workload, "pb"))
    for workload, what, figure, keys, relation, bound in (
        ("small", "time to the end of round 1 over the plain loop's", "first_round_ends_s", plain, "at most", 1.3),
        ("large", "time to the end of round 1 over the plain loop's", "first_round_ends_s", plain, "at most", 1.3),
        ("small", "peak memory over pfl's", "peak_bytes", ["pfl"], "at most", 0.7),
        ("large", "peak memory over pfl's", "peak_bytes", ["pfl"], "at most", 0.7),
    ):
        name = f"{_NAMES[workload]}, {what}"
        add(name, relation, bound, best(figure, workload, "pb"), best(figure, workload, *keys))
    name = "Time of a round with 100,000 clients over that with 100"
    add(name, "at most", 1.1, best("round_s", "crowd", "pb"), best("round_s", "small", "pb"))
    for what, figure, bound in ("time of a round", "round_s", 10), ("peak memory", "peak_bytes", 1.2):
        name = f"Ten times the clients in a round, {what}"
        add(name, "at most", bound, best(figure, "tenfold", "pb"), best(figure, "thousand", "pb"))
    return targets


def print_figures(figures: Sequence[Figures]) -> None:
    header = ["", "a round, ms", "range, ms", "round 1 ends, s", "peak memory, MB", "accuracy", "loss"]
    for workload in WORKLOADS.values():
        rows = [
            [
                CONTENDERS[each.contender].label,
                f"{each.round_s * 1000:,.0f}",
                " to ".join(f"{seconds * 1000:,.0f}" for seconds in each.round_range_s),
                f"{each.first_round_ends_s:.2f}",
                "" if each.peak_bytes is None else f"{each.peak_bytes / 1e6:,.0f}",
                f"{each.accuracy:.4f}",
                f"{each.loss:.4f}",
            ]
            for each in figures
            if each.workload == workload.key
        ]
        if rows:
            print_table(workload.title, header, rows)
