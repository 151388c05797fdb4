"""Cohorts and their sums: the same bits however the stubs share them, and clients that fail alone."""

import itertools
import json
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from pbbackend.errors import ConfigError
from pbbackend.federation import Federation, Strategy
from pbbackend.federation._assignments import Assigner
from pbbackend.federation._cohorts import plant
from pbbackend.federation.executors import InlineExecutor
from pbbackend.federation.observer import Observer
from pbbackend.training import Callback
from support.federation import ON_STUBS, PLAIN_COHORTS, REFERENCE, column, outcome, said, small_config, table
from support.federation_parts import BatchNormNet, KillsItsStub


def cohorts_of(branch):
    return [branch] if branch.halves is None else [each for half in branch.halves for each in cohorts_of(half)]


@pytest.mark.parametrize("seed", range(20))
def test_every_task_is_in_one_cohort_and_a_cut_never_divides_one(seed):
    rng = random.Random(seed)
    sizes, most = [int(rng.paretovariate(0.7)) for _ in range(rng.randint(1, 300))], rng.randint(1, 40)
    tree = plant(sizes, most)
    cohorts = cohorts_of(tree)
    assert [at for each in cohorts for at in range(each.start, each.stop)] == list(range(len(sizes)))
    assert all(1 <= len(each) <= most and each.samples == sum(sizes[each.start : each.stop]) for each in cohorts)
    parts = tree.cut(most_tasks=rng.randint(1, 100), most_samples=rng.uniform(0, sum(sizes)))
    assert [each for part in parts for each in cohorts_of(part)] == cohorts


@pytest.mark.parametrize("strategy", ["fedavg", "trimmed_mean"])
def test_the_number_of_workers_changes_the_assignments_and_no_bit(run, monkeypatch, strategy):
    counts, outcomes, submit = [], [], Assigner.submit
    monkeypatch.setattr(Assigner, "submit", lambda *args: counts.append(counts.pop() + 1) or submit(*args))
    for workers in 1, 2, 3, 64:
        monkeypatch.setattr(InlineExecutor, "workers", workers)
        counts.append(0)
        outcomes.append(outcome(run(PLAIN_COHORTS | {"strategy.name": strategy, "train.rounds": 2}).out))
    assert all(each == outcomes[0] for each in outcomes)
    assert counts[0] < counts[-1] < 2 * PLAIN_COHORTS["clients.per_round"] / 2


def test_stubs_that_die_in_a_cohort_give_the_same_bits_and_a_client_that_always_kills_fails_alone(
    run, tmp_path, monkeypatch
):
    monkeypatch.setenv("FAULTS_FOLDER", str(tmp_path))
    settings = PLAIN_COHORTS | {"train.rounds": 3, "clients.retries": 1, "clients.total": 40, "clients.per_round": 40}
    killed = run(settings | ON_STUBS, client_callbacks=[KillsItsStub(once=(2, 7), always=(3, 11))]).out
    undisturbed = run(settings).out
    assert outcome(killed)["history"][:2] == outcome(undisturbed)["history"][:2]
    assert [(row["round"], row["client"]) for row in table(killed, "clients") if row["outcome"] != "used"] == [(3, 11)]
    (error,) = (line for line in said(killed, "ERROR") if line.startswith("client"))
    assert error.startswith("client 11 failed in round 3: stub-")
    assert "SIGKILL" in error


def own_sets(bad):
    """Eight clients of unequal sizes. `bad` changes the fourth's samples."""
    rng = np.random.default_rng(0)
    sets = [(rng.normal(size=(10 + size, 64)).astype("float32"), rng.integers(0, 10, 10 + size)) for size in range(8)]
    sets[3] = bad(*sets[3])
    sets = [TensorDataset(*map(torch.from_numpy, each)) for each in sets]
    return sets, sets[0]


class Raiser(Callback):
    def on_epoch_end(self, context):
        assert context.client_id != 3, "no good"


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50, 10)

    def forward(self, x):
        return self.table(x.abs().long()).mean(1)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"data": own_sets(lambda x, y: (x * 1e30, y))}, "client 3 is left out of round 1: its loss is nan"),
        ({"data": own_sets(lambda x, y: (x * 99, y)), "model": Tokens}, "client 3 failed in round 1: IndexError"),
        ({"data": own_sets(lambda *same: same), "client_callbacks": [Raiser()]}, "round 1: AssertionError: no good"),
    ],
)
def test_a_client_that_fails_in_a_cohort_is_named_and_the_result_is_the_mean_of_the_rest(run, given, cause):
    settings = {"clients.total": 8, "clients.per_round": 8, "data.size": None, "train.rounds": 1, "train.epochs": 2}
    given = {"model": lambda: nn.Sequential(nn.Linear(64, 8), nn.Linear(8, 10))} | given
    fused, reference = run(settings, **given), run(settings | REFERENCE, **given)
    assert any("in stacks" in line for line in said(fused.out, "INFO"))
    (error,) = said(fused.out, "ERROR")
    assert cause in error
    assert [row["client"] for row in table(fused.out, "clients") if row["outcome"] != "used"] == [3]
    torch.testing.assert_close(fused.load_weights(), reference.load_weights())


def test_a_strategy_that_looks_at_updates_gets_each_one(run):
    class Counting(Strategy):
        clients = ()

        def add(self, update, weight):
            self.clients = (*self.clients, update.client_id)
            super().add(update, weight)

    result = run(PLAIN_COHORTS, strategy=(strategy := Counting()))
    assert list(strategy.clients) == column(result.out, "clients", "client")
    torch.testing.assert_close(result.load_weights(), run(PLAIN_COHORTS).load_weights())


def stopped_after(round, settings, out, **given):
    class Stopper(Observer):
        def on_round(self, row):
            if row.round == round:
                federation.stop()

    federation = Federation(small_config(settings), out=out, **given)
    return federation.run(observer=Stopper())


def test_the_next_round_starts_before_a_score_is_in_and_a_stop_there_resumes_to_the_same_bits(
    run, tmp_path, monkeypatch
):
    settings, events = PLAIN_COHORTS | {"train.rounds": 4, "checkpoint.every": 100}, []
    submit = InlineExecutor._submit

    def noting(self, method, *args):
        wait = submit(self, method, *args)
        events.append(f"start {method}")
        return lambda: events.append(f"end {method}") or wait()

    with monkeypatch.context() as patch:
        patch.setattr(InlineExecutor, "_submit", noting)
        assert stopped_after(2, settings, tmp_path / "run").rounds == 2
    a_round = ["end train", "start evaluate", "start train", "end evaluate"]
    assert [event for event, _ in itertools.groupby(events)][3:] == a_round * 2
    resumed = run(settings, out=tmp_path / "run", resume=True)
    assert "resuming after round 2" in said(resumed.out, "INFO")
    assert outcome(resumed.out) == outcome(run(settings | {"checkpoint.every": 1}).out)


def test_a_run_resumes_on_the_engine_that_it_began_with(run, tmp_path):
    stopped_after(1, REFERENCE, tmp_path / "plain", model=BatchNormNet)
    resumed = run(out=tmp_path / "plain", resume=True, model=BatchNormNet)
    assert "the reference engine trains the clients, because the run began on it" in said(resumed.out, "INFO")
    assert resumed.weights_sha256 == run(REFERENCE, model=BatchNormNet).weights_sha256
    assert json.loads((resumed.out / "config.json").read_text())["runtime"]["engine"] == "reference"

    stopped_after(1, {}, tmp_path / "fused", model=BatchNormNet)
    with pytest.raises(ConfigError, match=r'it began on the fused engine, but now runtime\.engine is "reference"'):
        run(REFERENCE, out=tmp_path / "fused", resume=True, model=BatchNormNet)
