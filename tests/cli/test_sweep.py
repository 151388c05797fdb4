"""pbbackend sweep."""

import csv
import json
import signal
import statistics
import sys

import pytest

from pbbackend._runfolder.summary import Summary, write_summary
from pbbackend._runfolder.sweep import best_of, table_as_csv, tabulate
from pbbackend.cli._sweep import _choice
from pbbackend.errors import ConfigError
from pbbackend.federation import Result
from pbbackend.federation.sweep import Plan
from pbbackend.federation.sweep._queue import RunQueue
from support.federation import ON_STUBS, Runs, is_running, outcome, said, write_config
from support.logs import until

PARTS = """
import os, pathlib, threading
import numpy as np
from pbbackend.data import load
from pbbackend.federation.strategies import FedAvg
from pbbackend.training import Client

HERE = pathlib.Path(__file__).parent
made = []  # What one run leaves here, the next must not find.

def data():
    with (HERE / "loads").open("a") as file:
        file.write("loaded\\n")
    return load("digits")

class Counting(FedAvg):
    def start(self, weights, config):
        made.append(self)
        weights *= len(made)

class Troubled(Client):
    def train(self, reg=None):
        print("training with seed", self.config.seed)
        if self.config.train.lr == 0.3:
            raise ValueError("too fast")
        if self.config.seed == 6 and self.round == 3 and (HERE / "hang").exists():
            (HERE / f"hanging-{os.getpid()}").touch()
            threading.Event().wait()
        if self.config.seed == 6 and self.config.train.lr == 0.1 and self.round == 3 and (HERE / "crash").exists():
            (HERE / "crash").unlink()
            os._exit(0)
        super().train(reg)
"""


def settings_in(folder):
    folder.mkdir(exist_ok=True)
    (parts := folder / "parts.py").write_text(PARTS)
    named = {"data.source": "data", "strategy.name": "Counting", "clients.class": "Troubled"}
    settings = {"seed": 5, "data.validation_share": 0.1, "checkpoint.every": 1, "model.args": {"hidden": 8}}
    return settings | {key: f"{parts}:{name}" for key, name in named.items()}


def start(box, *words, preloaded="torch"):
    command = sys.executable, "-m", "pbbackend", "sweep", "run.json", "--out", "out"
    return box.command(*command, *words, preloaded=preloaded)


def test_a_killed_sweep_carries_on_past_failures_and_its_runs_are_as_they_would_be_alone(box):
    write_config(box / "run.json", settings_in(box.folder) | ON_STUBS)
    words = "--vary", "train.lr=0.3,0.01,0.1", "--seeds", "2"
    (box / "hang").touch()
    sweep = start(box, *words, preloaded=None)
    until(lambda: len(list(box.folder.glob("hanging-*"))) == 2)  # Two runs go at once.
    assert "cannot start a sweep" in start(box, *words).finish(1).stderr
    sweep.kill()
    pids = [int(path.name.partition("-")[2]) for path in box.folder.glob("hanging-*")]
    until(lambda: not any(map(is_running, pids)))
    assert (box / "loads").read_text() == "loaded\n"
    assert "in which train.epochs was 1, and is now 2" in start(box, *words, "--set=train.epochs=2").finish(1).stderr

    finished = (box / "out/train.lr=0.1,seed=5/summary.json").stat().st_mtime_ns
    (box / "hang").rename(box / "crash")
    done = start(box, *words).finish(1)
    assert not (box / "crash").exists()
    assert (box / "out/train.lr=0.1,seed=5/summary.json").stat().st_mtime_ns == finished
    assert "resuming after round 2" in said(box / "out/train.lr=0.01,seed=6", "INFO")
    assert {each for each in said(box / "out/train.lr=0.01,seed=6", "INFO") if "with seed" in each} == {
        "training with seed 6"
    }
    assert done.stderr.count("too fast") == 2
    assert "2 of 6 runs failed" in done.stderr

    with (box / "out/sweep.csv").open() as file:
        failed, *rows = csv.DictReader(file)
    assert (failed["runs"], failed["unfinished"], failed["accuracy_mean"]) == ("0", "2", "")
    for row in rows:
        alone = []
        for seed in 5, 6:
            folder, changes = box / f"{row['train.lr']}-{seed}", {"seed": seed, "train.lr": float(row["train.lr"])}
            alone.append(Runs(folder)(settings_in(folder) | changes))
            assert outcome(box / f"out/train.lr={row['train.lr']},seed={seed}") == outcome(alone[-1].out)
        mean, std = (each([run.accuracy for run in alone]) for each in (statistics.mean, statistics.stdev))
        assert (float(row["accuracy_mean"]), float(row["accuracy_std"])) == (mean, std)
        assert f"{mean:.4f} +- {std:.4f}" in done.stdout
    best = min(rows, key=lambda row: float(row["val_loss_mean"]))
    assert [row for row in rows if row["selected"] == "1"] == [best]
    assert f"Best by val_loss: train.lr={best['train.lr']}\n" in done.stdout


def test_ctrl_c_stops_the_runs_that_are_going_and_starts_no_other(box):
    write_config(box / "run.json", {"train.rounds": 10**6, "runtime.stubs": 1})
    sweep = start(box, "--seeds=3")
    until(lambda: list(box.folder.glob("out/seed=1/checkpoints/round-*")))
    sweep.send_signal(signal.SIGINT)
    assert "3 of 3 runs did not finish" in sweep.finish(130).stderr
    assert not Result.open(box / "out/seed=1").finished
    assert [path.name for path in box.folder.glob("out/seed=*")] == ["seed=1"]


@pytest.fixture
def plan(tmp_path):
    (tmp_path / "run.toml").write_text("seed = 3")
    return lambda *vary, seeds=None, sets=(): Plan.of(tmp_path / "run.toml", overrides=sets, vary=vary, seeds=seeds)


def test_values_may_be_lists_quoted_or_unset_and_each_gets_a_folder_of_its_own(plan):
    texts = ["a,b", "a/b", "a b", "../" * 90, "http://me:plum@host", "it's"]
    made = plan("data.size_range=[1, 5],[2,9], ", f"Model.Args.Text={json.dumps(texts[:-1])[1:-1]},it's", "seed=9,4")
    found = [(run.config.seed, run.config.data.size_range, run.config.model.args["Text"]) for run in made.runs]
    assert found == [(seed, size, text) for seed in (9, 4) for size in ((1, 5), (2, 9), None) for text in texts]
    names = {run.name for run in made.runs}
    assert len(names) == len(found)
    assert not [name for name in names if "/" in name or len(name) > 200]
    assert "plum" not in repr(made.grid)
    assert [run.config.clients.per_round for run in plan("clients.total=4,40").runs] == [4, 10]


@pytest.mark.parametrize(
    ("vary", "options", "message"),
    [
        (["train.lr"], {}, "must have the form"),
        (["train.lrr=1,2"], {}, "did you mean train.lr"),
        (["train.lr=0.1,fast"], {}, "train.lr=fast"),
        (["train.lr=0.1,0.10"], {}, "the same setting twice"),
        (["seed=1,1"], {}, "the same setting twice"),
        (["train.lr=1", "TRAIN.LR=2"], {}, "given twice"),
        (["train.lr=1,2"], {"sets": ["train.lr=3"]}, "given twice"),
        (["train.lr=1,2"], {"sets": ["flower.client=app:client"]}, "has its own training loop"),
        (["seed=1,2"], {"seeds": 2}, "remove one"),
        (["train.lr=1,2"], {"seeds": 10**9}, "the limit is 10,000"),
    ],
)
def test_a_wrong_grid_is_refused_before_any_run(plan, vary, options, message):
    with pytest.raises(ConfigError, match=message):
        plan(*vary, **options)


def test_an_option_goes_only_to_the_strategies_and_compressions_that_take_it(plan):
    made = plan("strategy.name=fedavg,fedprox,fedadam", "strategy.mu=0.1,1", sets=["strategy.server_lr=0.5"])
    assert [run.config.strategy.options() for run in made.runs] == [{}, {"mu": 0.1}, {"mu": 1}, {"server_lr": 0.5}]
    assert [setting.values[1] for setting in made.grid.settings] == ["", "0.1", "1", ""]
    made = plan("compression.share=0.1,0.2", "compression.name=,topk")
    assert [run.config.compression.share for run in made.runs] == [None, 0.1, 0.2]
    with pytest.raises(ConfigError, match=r"strategy\.mu is set"):
        plan("strategy.name=fedavg,fedadam", "strategy.mu=0.1,1")


def test_a_sweep_may_gain_values_seeds_and_rounds_but_no_other_key(plan, tmp_path):
    earlier = plan("clients.total=4").grid
    plan("clients.total=5", seeds=3, sets=["train.rounds=31", "runtime.stubs=1"]).check_continues(earlier, tmp_path)
    with pytest.raises(ConfigError, match=r"varies clients\.total"):
        plan("train.lr=1").check_continues(earlier, tmp_path)


@pytest.mark.parametrize(
    ("data", "finished", "elapsed_s", "expected"),
    [
        ("aa", [], 0, [(0, 2), (1, 2)]),
        ("ababa", [], 1, [(0, 1), (2, 1), (4, 1), (1, 1), (3, 1)]),
        ("aaaaa", [], 60, [(0, 1), (1, 1), (2, 1), (3, 1), (4, 4)]),
        ("aaaa", [], 60, [(0, 1), (1, 1), (2, 1), (3, 1)]),
        ("aaa", [1, 2], 0, [(1, 1), (2, 1), (0, 4)]),
    ],
)
def test_runs_go_by_their_data_and_the_last_share_out_four_cpus(data, finished, elapsed_s, expected):
    queue = RunQueue(data, finished, workers=4)
    assert [queue.take(elapsed_s) for _ in data] == expected
    assert not queue.has_next(0)


def test_a_diverged_seed_shows_in_the_mean_and_the_test_score_selects_nothing(plan, tmp_path):
    grid = plan("train.lr=1,2", seeds=2).grid
    rest = {"rounds": 1, "weights_sha256": "", "virtual_s": 1, "wall_s": 1, "finished": True, "reason": ""}
    for name, loss in zip([run for each in grid.settings for run in each.runs], [1, 3, 0.5, None], strict=True):
        (tmp_path / name).mkdir()
        write_summary(tmp_path / name, Summary(accuracy=None, loss=loss, **rest))
    rows = tabulate(tmp_path, grid)
    table = csv.DictReader(table_as_csv(rows, grid).decode().splitlines())
    assert [(row["loss_mean"], row["loss_std"]) for row in table] == [("2.0", str(2**0.5)), ("nan", "")]
    assert best_of(rows, grid) is None
    assert "set data.validation_share" in _choice(rows, grid)
    for flower in plan("flower.client=a:one,a:two"), plan("clients.total=2,3", sets=["flower.client=a:one"]):
        assert "Flower clients have no validation part" in _choice(rows, flower.grid)
    rows[0].measures["val_loss"] = rows[0].measures["loss"]
    assert best_of(rows, grid) is rows[0]
    rows[0].measures["epsilon"] = rows[0].measures["loss"]
    assert best_of(rows, grid) is None
