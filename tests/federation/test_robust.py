"""The strategies that withstand poison, against their formulas, and what any strategy can do about buffers."""

import numpy as np
import pytest
import torch

from pbbackend.errors import BadType, ConfigError
from pbbackend.federation import Config, Federation, Strategy
from pbbackend.training import Client
from support.federation import column, outcome, table
from support.federation_parts import BatchNormNet
from support.least_squares import START, descend
from support.manual import ROOT
from support.strategies import OwnMedian

FIVE = {"clients.total": 5, "clients.per_round": 5, "train.rounds": 1}


def krum(ends, byzantine=1, keep=1):
    def score(end):
        squares = sorted(np.sum((end - other) ** 2) for other in ends if other is not end)
        return sum(squares[: max(len(ends) - byzantine - 2, 1)])

    return np.mean(sorted(ends, key=score)[:keep], axis=0)


def trimmed(ends, trim):
    cut = int(trim * len(ends))
    return [np.mean(sorted(values)[cut : len(ends) - cut]) for values in zip(*ends, strict=True)]


@pytest.mark.parametrize(
    ("name", "options", "formula"),
    [
        ("median", {}, lambda ends: np.median(ends, axis=0)),
        ("trimmed_mean", {}, lambda ends: trimmed(ends, 0.2)),
        ("trimmed_mean", {"trim": 0.34}, lambda ends: trimmed(ends, 0.34)),
        ("krum", {}, krum),
        ("krum", {"byzantine": 0, "keep": 2}, lambda ends: krum(ends, 0, 2)),
    ],
)
def test_a_robust_strategy_follows_its_formula_for_any_number_of_updates(solve, name, options, formula):
    out, weights = solve(name, options, {"clients.per_round": 6, "clients.dropout": 0.15, "train.rounds": 8})
    w, used = START, [row for row in table(out, "clients") if row["outcome"] == "used"]
    for round in range(1, 9):
        w = np.array(formula([descend(row["client"], w) for row in used if row["round"] == round]))
    assert w == weights
    assert {5, 6} <= set(column(out, "history", "reports"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"strategy.name": "trimmed_mean"}, "trim is 0.2, which trims none of 3 updates"),
        ({"strategy.name": "krum"}, "Krum needs 5 updates"),
        (FIVE | {"strategy.name": "krum", "strategy.keep": 5}, "Krum needs 6 updates"),
    ],
)
def test_a_defence_that_a_round_is_too_small_for_is_refused(run, settings, message):
    with pytest.raises(ConfigError, match=message):
        run(settings)


def test_the_median_survives_the_example_that_fedavg_does_not(tmp_path):
    def accuracy(name):
        overrides = [f"strategy.name={name}", "train.rounds=6", "train.epochs=2", "runtime.executor=inline"]
        return Federation(Config.load(ROOT / "examples/poisoning.toml", overrides), out=tmp_path / name).run().accuracy

    assert accuracy("fedavg") < 0.3 < 0.7 < accuracy("median")


class SetsItsMean(Client):
    def train(self, reg=None):
        self.model[2].running_mean += (1, 2, 6, 7, 1000)[self.client_id]


class AsksForTheMean(OwnMedian):
    buffers_rule = "mean"


class Smallest(Strategy):
    def start(self, weights, config):
        self.means = []

    def add(self, update, weight):
        assert self.named_parameters(update.delta)["1.weight"].shape == (16, 64)
        self.means.append(self.named_buffers(update.buffers)["2.running_mean"])
        super().add(update, weight)

    def apply_buffers(self, buffers, delta):
        self.named_buffers(buffers)["2.running_mean"].copy_(torch.stack(self.means).amin(dim=0))


@pytest.mark.parametrize(
    ("strategy", "mean"),
    [("median", 6), ("trimmed_mean", 5), ("krum", 6), (OwnMedian, 6), (AsksForTheMean, 203.2), (Smallest, 1)],
)
def test_buffers_follow_the_strategy(run, strategy, mean):
    named, given = ({"strategy.name": strategy}, {}) if isinstance(strategy, str) else ({}, {"strategy": strategy})
    weights = run(FIVE | named, model=BatchNormNet, client=SetsItsMean, **given).load_weights()
    assert weights["2.running_mean"].tolist() == pytest.approx([mean] * 16)


def test_buffers_that_wait_for_a_version_survive_a_resume(run):
    class Buffered(OwnMedian):
        buffer = 4

    parts = {"model": BatchNormNet, "strategy": Buffered}
    resumed = run({"train.rounds": 5}, out=run(**parts).out, resume=True, **parts)
    assert outcome(resumed.out) == outcome(run({"train.rounds": 5}, **parts).out)


@pytest.mark.parametrize("method", ["apply", "step"])
def test_new_weights_that_are_returned_instead_of_set_are_an_error(run, method):
    strategy = type("Returning", (Strategy,), {method: lambda self, weights, *_: weights + 1})
    with pytest.raises(BadType, match=f"Returning.{method} returned new weights"):
        run(strategy=strategy)
