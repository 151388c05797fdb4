"""What a user's method can do: choose clients, instruct them, hear from them, and time them."""

import random

import numpy as np
import pytest
import torch

from pbbackend.errors import ConfigError, RunError
from pbbackend.federation import Selection, Strategy
from pbbackend.training import Client
from support.federation import ON_STUBS, by_round, column, outcome, said, table
from support.federation_parts import Number, report_with

EVEN_LINKS = {"link.min_speed": 100.0, "link.max_speed": 100.0, "link.model_kb": 50.0}  # A task takes a second.


def chosen(result):
    return [[row["client"] for row in rows] for rows in by_round(result.out)]


def first_of_round(count, candidates):
    return np.arange(candidates.round)


def test_a_function_chooses_any_number_of_clients(run):
    class Choosing(Strategy):
        choose_clients = staticmethod(first_of_round)

    for given in {"selection": first_of_round}, {"strategy": Choosing}:
        assert chosen(run(model=Number, **given)) == [[0], [0, 1], [0, 1, 2]]
    with pytest.raises(ConfigError, match=r'clients.selection is "high_loss_first", but the strategy Choosing chooses'):
        run({"clients.selection": "high_loss_first"}, strategy=Choosing)


def test_a_config_names_a_selection_that_sees_the_clients_sizes(run, tmp_path):
    (tmp_path / "largest.py").write_text("def largest(count, clients): return clients.best(count, clients.samples)")
    sizes = {"data.size": None, "data.size_range": [10, 40], "train.rounds": 1}
    everyone = table(run(sizes | {"clients.per_round": 6}, model=Number).out, "clients")
    largest = run(sizes | {"clients.selection": f"{tmp_path}/largest.py:largest"}, model=Number)
    assert column(largest.out, "clients", "samples") == sorted((row["samples"] for row in everyone), reverse=True)[:3]


def test_a_round_with_nobody_chosen_takes_no_time(run):
    result = run(model=Number, selection=lambda count, candidates: [])
    assert (result.virtual_s, result.load_weights()["w"]) == (0, 10)


@pytest.mark.parametrize(
    ("strategy", "answer", "message"),
    [
        ("fedavg", None, "returned NoneType"),
        ("fedavg", [1, 1], "chose client 1 twice"),
        ("fedavg", [-1], "chose -1, but clients are numbered from 0 to 5"),
        ("fedavg", [1.5], "chose 1.5"),
        ("fedasync", [1], "chose 1 clients, but an asynchronous run needs the 3"),
        ("fedasync", [0, 1, 2], "which is still at work"),
    ],
)
def test_a_choice_that_cannot_be_run_is_named(run, strategy, answer, message):
    with pytest.raises(RunError, match=message):
        run({"strategy.name": strategy}, model=Number, selection=lambda count, candidates: answer)


class LargestUpdates(Selection):
    def start(self, weights, config):
        self.norms = np.full(config.clients.total, 100.0)

    def observe(self, update):
        self.norms[update.client_id] = update.delta.norm() * random.random()
        update.delta.zero_()  # Its own copy.

    def choose_clients(self, count, candidates):
        return candidates.best(count, self.norms * np.random.rand(candidates.total))


class Asking(Strategy):
    """Each client is to add `base + own` to its weight, and to send both back."""

    def start(self, weights, config):
        self.base, self.asked = torch.zeros(1), {}

    def client_instructions(self):
        return {"base": self.base, "words": ("add", None)}

    def instructions_for(self, client_id, round):
        self.asked[client_id] = self.base.item(), random.random()
        return {"own": self.asked[client_id][1]}

    def add(self, update, weight):
        assert update.values["heard"] == self.asked[update.client_id]
        assert update.values["w"].item() == pytest.approx((update.start + update.delta).item())
        super().add(update, weight)

    def apply(self, weights, mean_delta):
        weights.add_(mean_delta)
        self.base += 1


class Obeying(Client):
    def train(self, reg=None):
        assert (self.instructions["words"], self.device) == (("add", None), self.model.w.device)
        self.heard = self.instructions["base"].item(), self.instructions["own"]
        self.model.w.data += self.instructions["base"].add_(self.instructions["own"])
        self.delay += self.client_id / 2

    def get_report(self):
        report = super().get_report()
        report.values = {"heard": self.heard, "w": self.model.w}
        return report


class AskingAsynchronously(Asking):
    buffer = 2


@pytest.mark.parametrize(("strategy", "elsewhere"), [(Asking, {}), (AskingAsynchronously, ON_STUBS)])
def test_instructions_values_choices_and_delays_are_the_same_after_a_resume(run, strategy, elsewhere):
    parts = {"model": Number, "client": Obeying, "strategy": strategy, "selection": LargestUpdates}
    whole = run(EVEN_LINKS | {"train.rounds": 6}, **parts)
    begun = run(EVEN_LINKS, **parts)
    resumed = run(EVEN_LINKS | {"train.rounds": 6} | elsewhere, out=begun.out, resume=True, **parts)
    assert outcome(resumed.out) == outcome(whole.out)
    assert set(column(whole.out, "clients", "outcome")) == {"used"}
    assert whole.load_weights()["w"] > 15
    assert said(resumed.out, "WARNING") == []


class Straggler(Client):
    """Adds its id to its weight. Client 0 takes 2.5 seconds more."""

    def train(self, reg=None):
        self.log.info("training")
        self.model.w.data += self.client_id
        self.delay += 2.5 * (self.client_id == 0)


@pytest.mark.parametrize(("deadline_s", "seconds", "first", "w"), [(None, 3.5, "used", 11), (2.0, 2.0, "late", 11.5)])
def test_a_reported_delay_times_the_round_and_may_miss_the_deadline(run, deadline_s, seconds, first, w):
    settings = EVEN_LINKS | {"clients.total": 3, "train.rounds": 1, "train.deadline_s": deadline_s}
    result = run(settings, model=Number, client=Straggler)
    rows = {row["client"]: (row["finish_s"], row["outcome"]) for row in table(result.out, "clients")}
    assert rows == {0: (3.5, first), 1: (1, "used"), 2: (1, "used")}
    assert (result.virtual_s, result.load_weights()["w"]) == (seconds, w)


def test_an_asynchronous_straggler_trains_once_and_arrives_stale(run):
    settings = {"clients.total": 2, "clients.per_round": 2, "train.rounds": 2, "strategy.name": "fedasync"}
    settings |= {"strategy.alpha": 0.5, "strategy.staleness": "constant"}
    result = run(EVEN_LINKS | settings, model=Number, client=Straggler)
    rows = [(row["client"], row["finish_s"], row["staleness"]) for row in table(result.out, "clients")]
    assert rows == [(1, 1, 0), (1, 2, 0), (1, 3, 0), (0, 3.5, 3)]
    assert result.load_weights()["w"] == (11.5 + 10) / 2
    assert said(result.out, "INFO").count("training") == 4


def test_an_asynchronous_client_cannot_arrive_before_its_time(run):
    settings = EVEN_LINKS | {"clients.total": 4, "clients.per_round": 4, "strategy.name": "fedasync"}
    with pytest.raises(ConfigError, match=r"client 3 reports a delay of 0.5 s where 1 s were drawn"):
        run(settings, model=Number, client=report_with(delay=0.5))


@pytest.mark.parametrize(
    ("change", "message"),
    [({"delay": -1}, "its delay is -1"), ({"values": {"seen": {1}}}, "cannot keep a set at /seen")],
)
def test_a_delay_or_a_value_that_cannot_be_used_fails_its_client(run, change, message):
    settings = {"clients.total": 4, "clients.per_round": 4, "train.rounds": 1}
    (error,) = said(run(settings, model=Number, client=report_with(**change)).out, "ERROR")
    assert message in error


@pytest.mark.parametrize("updates", [None, 3])
def test_a_versions_instructions_are_asked_for_once_also_across_a_resume(run, updates):
    class Counting(Strategy):
        buffer, asked = updates, 0

        def client_instructions(self):
            self.asked += 1
            return {"step": self.asked}

    class Following(Client):
        def train(self, reg=None):
            self.model.w.data += self.instructions["step"]

    given = {"model": Number, "client": Following, "strategy": Counting}
    out = run({"train.rounds": 1}, **given).out
    assert outcome(run(out=out, resume=True, **given).out) == outcome(run(**given).out)
