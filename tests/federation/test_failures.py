"""Clients that misbehave, and what must not pass between them."""

import math
import threading
import traceback

import pytest
import torch
from torch import nn

from pbbackend import get_logger
from pbbackend.errors import RunError
from pbbackend.federation import Strategy
from pbbackend.training import Callback
from support import federation_parts
from support.federation import ON_STUBS, column, line_with, logged, said, table
from support.federation_parts import Adder, BatchNormNet, CrashesOrHangs, LeftoverChecker, Number, Raiser, report_with
from support.logs import until

THREE = {"clients.total": 3, "clients.per_round": 3, "train.rounds": 1}
FOUR = {"clients.total": 4, "clients.per_round": 4, "train.rounds": 1}


def outcomes(result):
    return {row["client"]: row["outcome"] for row in table(result.out, "clients")}


@pytest.mark.parametrize("executor", ["stubs", "inline"])
def test_nothing_passes_between_clients_on_one_worker(run, executor):
    settings = THREE | {"runtime.executor": executor, "runtime.stubs": 1, "train.momentum": 0.9, "train.rounds": 2}
    result = run(settings, model=Number, client=LeftoverChecker)
    assert [text for text in said(result.out, "INFO") if text.startswith("saw")] == ["saw 10.0"] * 3 + ["saw 13.0"] * 3
    assert said(result.out, "ERROR") == []
    assert result.load_weights()["w"] == 16


def test_a_client_that_raises_is_one_error_at_its_own_line(run):
    result = run(THREE, model=Number, client=Raiser)
    (error,) = logged(result.out, "ERROR")
    assert error["message"] == "client 1 failed in round 1: ValueError: the effect"
    assert (error["file"], error["line"]) == (federation_parts.__file__, line_with(error["file"], "the effect"))
    assert result.load_weights()["w"] == 10 + (1 + 6) / 2
    assert (column(result.out, "history", "reports"), column(result.out, "history", "failed")) == ([2], [1])


@pytest.mark.parametrize("strategy", ["fedavg", "fedbuff"])
def test_too_few_successes_fail_the_run(run, tmp_path, strategy):
    settings = THREE | {"strategy.name": strategy, "train.rounds": 5}
    with pytest.raises(RunError, match=r"cannot get the 2 reports .* 2 of 3 clients failed.*ValueError: the effect"):
        run(settings, out=tmp_path / "run", model=Number, client=Raiser)
    assert not (tmp_path / "run" / "summary.json").exists()


def test_drop_outs_do_not_hide_that_every_other_client_fails(run):
    class Broken(Adder):
        def train(self, reg=None):
            raise SystemExit(1)

    settings = {"clients.total": 20, "clients.per_round": 20, "clients.dropout": 0.8}
    with pytest.raises(RunError, match=r"round 1 cannot get .*SystemExit"):
        run(settings, model=Number, client=Broken)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"weights": {"w": torch.tensor([math.nan])}}, "its w holds NaN"),
        ({"weights": {"w": torch.tensor([-math.inf])}}, "its w holds an infinity"),
        ({"weights": {"w": torch.ones(2)}}, "its w has shape (2,), but the model's has shape (1,)"),
        ({"weights": {"w": 3.0}}, "its w is not a tensor"),
        ({"weights": {}}, "its weights lack w"),
        ({"weights": {"w": torch.ones(1), "v": torch.ones(1)}}, "the model has no v"),
        ({"num_samples": 0}, "its num_samples is 0, but must be above 0"),
        ({"num_samples": -5}, "its num_samples is -5, but must be above 0"),
        ({"loss": math.nan}, "its loss is nan"),
    ],
)
def test_a_bad_report_is_left_out_by_name(run, changes, reason):
    result = run(FOUR, model=Number, client=report_with(**changes))
    (error,) = said(result.out, "ERROR")
    assert error.startswith(f"client 3 is left out of round 1: {reason}")
    assert result.load_weights()["w"] == 13


@pytest.mark.parametrize("weight", [0.0, -1.0, math.nan])
def test_an_update_with_no_weight_is_left_out_by_name(run, weight):
    class Partial(Strategy):
        def weight(self, update):
            return weight if update.client_id == 3 else 1

    result = run(FOUR, model=Number, client=Adder, strategy=Partial)
    assert said(result.out, "WARNING") == [f"client 3 is left out of round 1: its weight is {weight}"]
    assert outcomes(result)[3] == "unweighted"
    assert result.load_weights()["w"] == 13


def test_a_client_that_always_crashes_or_hangs_is_given_up_on(run):
    settings = FOUR | ON_STUBS | {"clients.retries": 1, "clients.timeout_s": 4.0}
    result = run(settings, model=Number, client=CrashesOrHangs)
    assert outcomes(result) == {0: "failed", 1: "used", 2: "used", 3: "failed"}
    assert result.load_weights()["w"] == 10 + (2 + 6) / 2
    starts = [record["fields"] for record in logged(result.out, "INFO") if record["message"] == "saw 10.0"]
    attempts = sorted((fields["client"], fields.get("attempt", 1)) for fields in starts)
    assert attempts == [(0, 1), (0, 2), (1, 1), (2, 1), (3, 1)]
    crash, hang = sorted(text for text in said(result.out, "ERROR") if text.startswith("client"))
    assert crash.startswith("client 0 failed in round 1: stub-")
    assert "deadline of 4 s" in hang


def test_the_stub_that_replaces_another_builds_its_model_outside_a_clients_time_limit(run):
    def build():
        is_timed = any(frame.name == "train" for frame in traceback.extract_stack())
        get_logger("mine").info("built %s", "in a task" if is_timed else "beforehand")
        return Number()

    settings = THREE | ON_STUBS | {"runtime.stubs": 1, "clients.retries": 1, "clients.timeout_s": 600.0}
    result = run(settings, model=build, client=CrashesOrHangs)
    assert [text for text in said(result.out, "INFO") if text.startswith("built")] == ["built beforehand"] * 3
    assert result.load_weights()["w"] == 10 + (2 + 6) / 2


def test_an_asynchronous_run_that_ends_early_does_not_wait_for_clients_that_it_no_longer_needs(run, tmp_path):
    settings = THREE | {"strategy.name": "fedbuff", "train.rounds": 9, "train.target_accuracy": 0.01}
    needed, hanging = set(), tmp_path / "hanging"

    class Noting(Adder):
        def train(self, reg=None):
            needed.add(self.delay)

    class Hanging(Adder):
        def train(self, reg=None):
            if self.delay not in needed:
                hanging.touch()
                threading.Event().wait()

    class Waiting(Callback):
        def on_round_end(self, context):
            until(hanging.exists)

    assert run(settings, model=Number, client=Noting).rounds == 1
    result = run(settings | ON_STUBS | {"runtime.stubs": 3}, model=Number, client=Hanging, callbacks=[Waiting()])
    assert (result.rounds, result.finished) == (1, True)
    assert said(result.out, "ERROR") + said(result.out, "WARNING") == []


def test_a_failed_attempt_leaves_the_clients_state_as_it_was(run):
    seen = []

    class RoundRecorder(Adder):
        def train(self, reg=None):
            if self.client_id == 0:
                seen.append(list(self.state.setdefault("rounds", [])))
                self.state["rounds"].append(self.round)
                assert self.round != 2
                self.model.w.data += math.inf if self.round == 3 else 0

    run(THREE | {"train.rounds": 5}, model=Number, client=RoundRecorder)
    assert seen == [[], [1], [1], [1], [1, 4]]


def test_buffers_are_averaged_and_not_optimised(run):
    class Normalised(Number):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(1)

    class Shrinker(Adder):
        def train(self, reg=None):
            super().train()
            self.model.norm.running_var.fill_((1, 2, 6)[self.client_id] / 1000)
            self.model.norm.num_batches_tracked += 2

    settings = THREE | {"strategy.name": "fedadam", "strategy.server_lr": 5.0, "train.rounds": 2}
    weights = run(settings, model=Normalised, client=Shrinker).load_weights()
    assert weights["norm.running_var"].item() == pytest.approx(0.003)
    assert (weights["norm.num_batches_tracked"].item(), weights["norm.num_batches_tracked"].dtype) == (4, torch.int64)


@pytest.mark.parametrize("strategy", ["fedadam", "fedbuff"])
def test_variances_stay_positive_under_large_or_stale_steps(run, strategy):
    settings = {"strategy.name": strategy, "strategy.server_lr": 2.0 if strategy == "fedbuff" else 0.3}
    weights = run(settings | {"train.rounds": 10, "train.epochs": 5}, model=BatchNormNet).load_weights()
    assert weights["2.running_var"].min() > 0
    assert weights["2.running_mean"].abs().max() > 0
