"""Tests the main claim of each built-in strategy's paper on Fashion-MNIST, and says whether it shows.

A method and its baseline each take the best of the same client rates on seed 0, and are then compared on other seeds.
A claim that does not show is a result, and not a failure of this script.
"""

import contextlib
import csv
import functools
import multiprocessing
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from paperbench.claims import CLAIMS, Measure, Score, configs_of, score_of, verdict

from common import show_progress
from common.command import Parser, count, existing_folder, invocation, positive_number
from common.tables import print_table
from pbbackend.data import load
from pbbackend.errors import RunError
from pbbackend.federation import Config, Federation

_RATES = (0.01, 0.03, 0.1, 0.3)
_TUNING_SEED = 0

_load_once = functools.cache(load)


class Arm(NamedTuple):
    """A method or a baseline. Claims with the same baseline share its runs."""

    config: Config
    measure: Measure

    def at(self, *, rate: float, seed: int) -> "Arm":
        return self._replace(config=Config.from_dict(self.config.to_dict(), [f"train.lr={rate}", f"seed={seed}"]))


def _run(under: Path, arm: Arm) -> Score:
    out = Path(tempfile.mkdtemp(dir=under))
    try:
        Federation(arm.config, out=out, data=_load_once(arm.config.data.source)).run()
    except RunError as error:
        if not re.search(r"(?i)\b(nan|inf|infinity)\b", str(error)):  # Diverging is a result.
            raise
    with (out / "history.csv").open() as file:
        history = list(csv.DictReader(file))
    shutil.rmtree(out)
    return score_of(history, arm.config, arm.measure)


def _compare(
    arms: Sequence[Arm], rates: Sequence[float], seeds: range, run_all: Callable[[list[Arm]], Iterable[Score]]
) -> dict[Arm, tuple[float, list[Score]]]:
    """Each arm's best rate, and its score at that rate on each seed."""
    scores: dict[Arm, Score] = {}

    def run(what: str, trials: list[Arm]) -> None:
        for number, (trial, score) in enumerate(zip(trials, run_all(trials), strict=True), 1):
            show_progress(f"{what}: {number} of {len(trials)}")
            scores[trial] = score

    def rank(arm: Arm, rate: float) -> tuple[float, float]:
        score = scores[arm.at(rate=rate, seed=_TUNING_SEED)]
        return score.cost(arm.measure), -score.best_accuracy

    best = dict.fromkeys(arms, rates[0])
    if len(rates) > 1:
        run("choosing rates", [arm.at(rate=rate, seed=_TUNING_SEED) for arm in best for rate in rates])
        best = {arm: min(rates, key=functools.partial(rank, arm)) for arm in best}
    run("comparing", [arm.at(rate=rate, seed=seed) for arm, rate in best.items() for seed in seeds])
    return {arm: (rate, [scores[arm.at(rate=rate, seed=seed)] for seed in seeds]) for arm, rate in best.items()}


def _heading(arm: Arm) -> str:
    if arm.measure == "accuracy":
        return "Accuracy, %"
    return f"{'Rounds' if arm.measure == 'round' else 'Virtual s'} to {arm.config.train.target_accuracy:.0%}"


def _cell(arm: Arm, rate: float, scores: Sequence[Score]) -> str:
    def text(value: float | None) -> str:
        if arm.measure == "accuracy":
            return "diverged" if value is None else f"{100 * value:.1f}"
        return "missed" if value is None else f"{value:.0f}"

    return f"{', '.join(text(score.value) for score in scores)} (lr {rate:g})"


def main() -> None:
    parser = Parser(__doc__)
    parser.add_names("--strategies", CLAIMS)
    parser.add_argument("--data", type=existing_folder, metavar="FOLDER", help="Fashion-MNIST (default: Debian's)")
    parser.add_argument("--seeds", type=count(), default=3, metavar="N", help="compare on seeds 1 to N")
    parser.add_argument("--rates", type=positive_number, nargs="+", default=_RATES, metavar="LR", help="to choose from")
    parser.add_argument("--rounds", type=count(100_000), metavar="N", help="in place of each config's")
    parser.add_argument("--jobs", type=count(), default=len(os.sched_getaffinity(0)), metavar="N", help="runs at once")
    parser.add_json()
    options = parser.parse_args()
    overrides = ["runtime.executor=inline", "checkpoint.every=1000000", "log.level=WARNING"]
    overrides += [f"data.source={options.data}"] if options.data else []
    overrides += [f"train.rounds={options.rounds}"] if options.rounds else []
    with invocation("torch") as run, contextlib.ExitStack() as stack:
        pairs = {
            name: [Arm(config, CLAIMS[name].measure) for config in configs_of(name, overrides)]
            for name in options.strategies
        }
        map_runs: Callable[..., Iterable[Score]] = map
        if options.jobs > 1:
            pool = ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork"))
            stack.callback(pool.shutdown, cancel_futures=True)
            map_runs = pool.map
        run_all = functools.partial(map_runs, functools.partial(_run, run.folder))
        arms = [arm for pair in pairs.values() for arm in pair]
        results = _compare(arms, options.rates, range(1, options.seeds + 1), run_all)
        rows, figures = [], {}
        for name, (method, baseline) in pairs.items():
            claim, ours, theirs = CLAIMS[name], results[method], results[baseline]
            shows = verdict(ours[1], theirs[1], claim.measure)
            cells = _cell(method, *ours), f"{claim.baseline}: {_cell(baseline, *theirs)}"
            rows.append([f"`{name}`", claim.text, _heading(method), *cells, shows])
            figures[name] = {"measure": claim.measure, "method": ours, "baseline": theirs, "shows": shows}
        header = ["Strategy", "Claim", "Measure", "By seed", "Baseline", "Shows"]
        print_table("The papers' claims", header, rows, text_columns=len(header))
        run.finish("A claim shows if the method beats its baseline on every seed.", options.json, claims=figures)


if __name__ == "__main__":
    main()
