"""A setting is used or refused by name, and config.json says what ran."""

import json
import math
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.utils.data import default_collate

from pbbackend.data import load
from pbbackend.errors import ConfigError
from pbbackend.federation import Config, Federation, Strategy
from pbbackend.federation.strategies import FedAdam, FedAvg
from pbbackend.training import Client
from support.federation import REFERENCE, small_config
from support.least_squares import LR, SIZES, START, STEPS, chosen, descend

BOTH = {"train.momentum": 0.9, "train.weight_decay": 0.01}
PAIRS = [(torch.tensor([row, 1.0]), row % 2) for row in range(10)]
WITH_VALIDATION = load(PAIRS, validation_share=0.2)


def test_a_passed_optimizer_gets_momentum_and_weight_decay(run):
    def reads_them_itself(parameters, lr):
        return torch.optim.SGD(parameters, lr=lr, momentum=0.9, weight_decay=0.01)

    named = run(BOTH | REFERENCE).weights_sha256
    for optimizer in torch.optim.SGD, lambda parameters, **all: torch.optim.SGD(parameters, **all), reads_them_itself:
        assert run(BOTH, optimizer=optimizer).weights_sha256 == named
    assert named != run(REFERENCE).weights_sha256


def test_a_passed_strategy_class_gets_the_weighting(run):
    class Mine(Strategy):
        pass

    uneven = {"data.size": None, "data.size_range": [10, 40], "strategy.weighting": "uniform"}
    named = run(uneven).weights_sha256
    assert run(uneven, strategy=Mine).weights_sha256 == named
    assert run(uneven, strategy=FedAvg(weighting="uniform")).weights_sha256 == named
    assert run(uneven | {"strategy.weighting": None}).weights_sha256 != named


def fixed_rate(parameters, **_):
    return torch.optim.SGD(parameters, lr=0.05)


@pytest.mark.parametrize(
    ("settings", "given", "message"),
    [
        (BOTH | {"train.optimizer": "adam"}, {}, 'train.momentum is 0.9, but train.optimizer is "adam"'),
        (BOTH, {"optimizer": torch.optim.Adam}, "train.momentum is 0.9, but the optimizer does not use it"),
        (BOTH, {"optimizer": partial(torch.optim.SGD, momentum=0.5)}, "train.momentum is 0.9"),
        ({"train.weight_decay": 0.1}, {"optimizer": fixed_rate}, "train.weight_decay is 0.1"),
        ({"train.lr_schedule": "cosine"}, {"optimizer": fixed_rate}, "the optimizer ignores its keyword lr"),
        ({"strategy.weighting": "uniform"}, {"strategy": FedAvg()}, "strategy.weighting is 'uniform', but strategy="),
        ({"clients.selection": "strategy"}, {}, "FedAvg has no choose_clients"),
        ({"train.lr_decay": 0.5}, {}, 'train.lr_decay is set, but train.lr_schedule is "constant"'),
        ({"train.lr_schedule": "exponential"}, {}, "needs train.lr_decay"),
        ({"train.lr_schedule": "cosine", "train.warmup_rounds": 3}, {}, "leaves no round for train.lr_schedule"),
        ({"train.lr_schedule": "builtins:str"}, {}, "train.lr_schedule gives '1' for round 1"),
        ({"clients.test_partition": 0.3}, {}, "clients.test_partition is 0.3, but only clients.do_test"),
        ({"clients.test_partition": 0.3, "clients.do_test": True}, {"data": ([PAIRS] * 6,) * 2}, "test set of its own"),
        ({"data.test_share": 0.3}, {}, "data.test_share is 0.3, but the data has its own test part"),
        ({"data.test_share": 0.3}, {"data": (PAIRS, PAIRS), "collate": default_collate}, "data.test_share is 0.3"),
        ({"data.validation_share": 0.3}, {"data": WITH_VALIDATION}, "the data has its own validation part"),
        ({"tracking.images": True}, {"data": PAIRS}, "tracking.images is true, but the inputs are not images"),
        ({"flower.fraction_evaluate": 0, "flower.evaluate_config": {"a": 1}}, {}, "so no client evaluates"),
    ],
)
def test_a_setting_that_would_have_no_effect_is_refused(run, tmp_path, settings, given, message):
    with pytest.raises(ConfigError, match=message):
        run(settings, **given)
    assert list(tmp_path.iterdir()) == []


def making(make, *, only=range(6)):
    class Making(Client):
        def configure(self, model):
            super().configure(model)
            if self.client_id in only:
                self.optimizer = make(model.parameters(), lr=self.config.train.lr)

    return Making


def test_a_clients_own_optimizer_must_have_the_settings(run):
    for key, value in (BOTH | {"train.optimizer": "adam"}).items():
        with pytest.raises(ConfigError, match=f"{key} is .*, but the optimizer that the client makes does not use it"):
            run({key: value}, client=making(torch.optim.SGD))
    with_both = making(partial(torch.optim.SGD, momentum=0.9, weight_decay=0.01))
    assert run(BOTH, client=with_both).weights_sha256 == run(BOTH | REFERENCE).weights_sha256
    assert run(BOTH | {"clients.per_round": 6}, client=making(torch.optim.SGD, only=[0, 5])).finished


def test_a_share_is_taken_where_it_has_an_effect(run):
    shares = {"data.test_share": 0.3, "data.validation_share": 0.3, "data.size": 2, "train.rounds": 1}
    for given in {}, {"collate": default_collate}:
        assert "val_loss" in run(shares, data=PAIRS, **given).metrics


def test_the_saved_config_names_passed_parts_and_runs_only_with_them(run, tmp_path):
    def parts():
        return {"strategy": FedAdam(server_lr=0.5), "optimizer": torch.optim.Adam, "selection": lambda *_: [1, 2]}

    out = run({"train.optimizer": "adamw"}, **parts()).out
    saved = json.loads((out / "config.json").read_text())
    assert saved["strategy"]["name"].startswith("<passed FedAdam(server_lr=0.5, ")
    assert (saved["train"]["optimizer"], saved["model"]["name"]) == ("<passed Adam>", "2nn")
    longer = Config.load(out / "config.json", ["train.rounds=4"])
    with pytest.raises(ConfigError, match=r"train.optimizer is <passed Adam>.* pass optimizer= again"):
        Federation(longer, out=tmp_path / "other", **parts() | {"optimizer": None}).run()
    resumed = Federation(longer, out=out, resume=True, **parts()).run()
    assert resumed.weights_sha256 == run({"train.rounds": 4}, **parts()).weights_sha256


def test_the_saved_config_says_that_the_strategy_chose_the_clients(run):
    class Choosing(Strategy):
        def choose_clients(self, count, candidates):
            return [candidates.round]

    out = run(strategy=Choosing).out
    longer = Config.load(out / "config.json", ["train.rounds=4"])
    assert longer.clients.selection == "strategy"
    Federation(longer, out=out, resume=True, strategy=Choosing).run()
    assert chosen(run({"train.rounds": 5}, out=out, resume=True, strategy=Choosing).out) == [[1], [2], [3], [4], [5]]


def test_a_run_of_the_first_release_goes_on_dropping_what_it_dropped(tmp_path):
    class Straggler(Client):
        def get_report(self):
            self.delay += 1000
            return super().get_report()

    stored = Path(__file__).parents[1] / "released/killed-format-1/fedavgm"  # It has train.weight_decay.
    out = shutil.copytree(stored / "killed", tmp_path / "run")
    identity = json.loads((out / "checkpoints/identity.json").read_text())
    identity["settings"] |= {"Federation(optimizer=)": "fixed_rate", "Federation(client=)": Straggler.__qualname__}
    (out / "checkpoints/identity.json").write_text(json.dumps(identity))
    config = Config.load(out / "config.json", ["runtime.executor=inline"])
    result = Federation(config, out=out, resume=True, optimizer=fixed_rate, client=Straggler).run()
    assert result.virtual_s == json.loads((stored / "unbroken/summary.json").read_text())["virtual_s"]


class ByHand(Client):
    def train(self, reg=None):
        x, y = self.trainset[:]
        for _ in range(STEPS):
            self.model.zero_grad()
            self.loss_fn(self.model(x), y).backward()
            for parameter in self.model.parameters():
                parameter.data -= self.config.train.lr * parameter.grad


HALVING = {"lr_schedule": "exponential", "lr_decay": 0.5}


@pytest.mark.parametrize(
    ("train", "factors", "given"),
    [
        (HALVING, [1, 1 / 2, 1 / 4, 1 / 8], {}),
        (HALVING | {"lr_decay_every": 2}, [1, 1, 1 / 2, 1 / 2], {"client": ByHand}),
        ({"warmup_rounds": 2}, [1 / 3, 2 / 3, 1, 1], {"optimizer": torch.optim.SGD}),
        ({"lr_schedule": "cosine", "warmup_rounds": 1}, [1 / 2, 1, 3 / 4, 1 / 4], {}),
        ({"lr_schedule": "math:log"}, [0, math.log(2), math.log(3), math.log(4)], {}),
    ],
)
def test_a_schedule_sets_each_rounds_rate(solve, train, factors, given):
    settings = {f"train.{key}": value for key, value in train.items()} | {"train.rounds": 4}
    out, weights = solve("fedavg", settings=settings, **given)
    w = START
    for clients, factor in zip(chosen(out), factors, strict=True):
        ends = [SIZES[client] * descend(client, w, rates=[LR * factor] * STEPS) for client in clients]
        w = sum(ends) / sum(SIZES[client] for client in clients)
    assert w == weights


def test_a_cosine_run_cannot_be_made_longer(run):
    out = run({"train.lr_schedule": "cosine"}).out
    with pytest.raises(ConfigError, match=r"train.rounds was 3, and is now 4"):
        Federation(small_config({"train.lr_schedule": "cosine", "train.rounds": 4}), out=out, resume=True).run()
