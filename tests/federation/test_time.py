"""The virtual clock, who is selected, and when a run ends."""

import numpy as np
import pytest

from pbbackend.federation import Strategy
from pbbackend.training import Client
from support.federation import by_round, column, outcome, said, table
from support.federation_parts import Number

EVEN_LINKS = {"link.min_speed": 100.0, "link.max_speed": 100.0, "link.model_kb": 300.0}
VARIED_LINKS = {"link.min_speed": 100.0, "link.max_speed": 1000.0, "link.std": 0.0, "link.model_kb": 300.0}


@pytest.fixture
def simulate(run):
    """Runs clients that do not train, and whose loss is 1 + id / 10. `links` holds what each was told."""

    class Idle(Client):
        def train(self, reg=None):
            simulate.links[self.client_id] = self.link
            self.loss = 1 + self.client_id / 10

    def simulate(settings):
        return run(settings, model=Number, client=Idle)

    simulate.links = {}
    return simulate


def delay(row):
    return row["finish_s"] - row["start_s"]


def selected(result):
    return [{row["client"] for row in rows} for rows in by_round(result.out)]


@pytest.mark.parametrize(
    ("settings", "seconds"),
    [
        ({}, 3 + 3),
        ({"link.download_share": 0.0}, 3),
        ({"link.download_share": 0.5}, 1.5 + 3),
        ({"link.model_kb": None}, 2 * 0.004 / 100),
        ({"link.min_compute": 5.0, "link.max_compute": 5.0, "train.epochs": 2}, 3 + 2 * 20 / 5 + 3),
        ({"link.model_kb": 1e9}, 2e7),
    ],
)
def test_a_task_takes_a_download_its_computing_and_an_upload(simulate, settings, seconds):
    result = simulate(EVEN_LINKS | settings)
    assert list(map(delay, table(result.out, "clients"))) == pytest.approx([seconds] * 9)
    assert column(result.out, "history", "virtual_s") == pytest.approx([seconds, 2 * seconds, 3 * seconds])
    assert [link.est_delay for link in simulate.links.values()] == pytest.approx([seconds] * len(simulate.links))


@pytest.mark.parametrize(
    ("settings", "times"),
    [({}, 2), ({"link.download_share": 0.5}, 2), ({"link.model_only": True}, 1)],
)
def test_scaffolds_variates_take_as_long_as_the_model(simulate, settings, times):
    links = VARIED_LINKS | {"link.std": 50.0} | settings
    plain, scaffold = (simulate(links | {"strategy.name": name}) for name in ("fedavg", "scaffold"))
    expected = [times * delay(row) for row in table(plain.out, "clients")]
    assert list(map(delay, table(scaffold.out, "clients"))) == pytest.approx(expected)
    assert scaffold.virtual_s == pytest.approx(times * plain.virtual_s)


def test_a_client_whose_variates_miss_the_deadline_is_late(simulate):
    result = simulate(EVEN_LINKS | {"strategy.name": "scaffold", "train.deadline_s": 11.0})  # 6 down and 3 + 3 up.
    assert set(column(result.out, "clients", "outcome")) == {"late"}
    assert (result.virtual_s, column(result.out, "history", "bytes_up")) == (33, [0, 0, 0])


def test_asynchronous_updates_apply_when_their_values_have_arrived(run):
    class Telling(Strategy):
        buffer = 2

        def instructions_for(self, client_id, round):
            return {"note": b"x" * 4}

    class Talkative(Client):
        def train(self, reg=None):
            pass

        def get_report(self):
            report = super().get_report()
            report.values["note"] = b"x" * 4 * (5 - self.client_id)
            return report

    def talk(rounds, out=None):
        settings = EVEN_LINKS | {"train.rounds": rounds}
        return run(settings, out=out, resume=True, model=Number, client=Talkative, strategy=Telling).out

    rows = table(whole := talk(4), "clients")
    assert list(map(delay, rows)) == pytest.approx([9 + 3 * (5 - row["client"]) for row in rows])
    assert column(whole, "clients", "finish_s") == sorted(column(whole, "clients", "finish_s"))
    assert outcome(talk(4, talk(2))) == outcome(whole)


def test_speeds_are_normal_around_a_uniform_mean_and_clipped(simulate):
    result = simulate(VARIED_LINKS | {"link.std": 30.0, "clients.total": 200, "clients.per_round": 200})
    means = np.array([simulate.links[client].mean_speed for client in column(result.out, "clients", "client")])
    speeds = np.array([600 / delay(row) for row in table(result.out, "clients")])
    assert np.quantile(means, [0, 0.25, 0.5, 0.75, 1]) == pytest.approx([100, 325, 550, 775, 1000], abs=90)
    assert (speeds.min(), speeds.max()) == pytest.approx((100, 1000))
    assert (np.mean(speeds - means), np.std(speeds - means)) == pytest.approx((0, 30), abs=4)


def test_a_round_lasts_as_long_as_its_slowest_client(simulate):
    result = simulate(VARIED_LINKS)
    ends = column(result.out, "history", "virtual_s")
    assert ends == [max(row["finish_s"] for row in rows) for rows in by_round(result.out)]
    assert [{row["start_s"] for row in rows} for rows in by_round(result.out)] == [{0}, {ends[0]}, {ends[1]}]
    assert result.virtual_s == ends[-1]


def test_a_deadline_leaves_stragglers_out_and_caps_the_round(simulate):
    result = simulate(VARIED_LINKS | {"train.deadline_s": 1.5, "train.rounds": 12, "clients.total": 20})
    rows = table(result.out, "clients")
    assert [row["outcome"] for row in rows] == ["late" if delay(row) > 1.5 else "used" for row in rows]
    assert set(simulate.links) == {row["client"] for row in rows if row["outcome"] == "used"}
    slowest = [max(map(delay, rows)) for rows in by_round(result.out)]
    assert min(slowest) < 1.5 < max(slowest)
    assert column(result.out, "history", "virtual_s") == pytest.approx(np.cumsum(np.minimum(slowest, 1.5)))


def test_a_round_that_nobody_makes_keeps_the_model_and_warns(simulate):
    result = simulate(EVEN_LINKS | {"train.deadline_s": 1.0, "train.rounds": 1})
    assert result.load_weights()["w"] == 10
    assert said(result.out, "WARNING") == ["round 1 has no update to use: see the outcomes in clients.csv"]


@pytest.mark.parametrize("strategy", ["fedavg", "fedasync"])
def test_drop_outs_come_at_their_rate_and_are_not_failures(simulate, strategy):
    crowd = {"clients.total": 300, "clients.per_round": 300, "clients.min_reports": 300}
    result = simulate(crowd | {"clients.dropout": 0.3, "strategy.name": strategy})
    outcomes = column(result.out, "clients", "outcome")
    assert outcomes.count("dropped") / 900 == pytest.approx(0.3, abs=0.05)
    assert sum(column(result.out, "history", "reports")) == 900 - outcomes.count("dropped")
    assert column(result.out, "history", "failed") == [0, 0, 0]


def test_asynchronous_clients_work_with_no_barrier(simulate):
    result = simulate(VARIED_LINKS | {"strategy.name": "fedasync", "train.rounds": 10})
    rows = table(result.out, "clients")
    finishes = [row["finish_s"] for row in rows]
    assert finishes == sorted(finishes)
    assert column(result.out, "history", "virtual_s") == finishes[2::3]
    assert all(row["start_s"] == [0, 0, 0, *finishes][row["task"] - 1] for row in rows)
    for client in range(6):
        times = [time for row in rows if row["client"] == client for time in (row["start_s"], row["finish_s"])]
        assert times == sorted(times)


def test_asynchronous_updates_that_tie_apply_in_the_order_of_clients(simulate):
    result = simulate(EVEN_LINKS | {"strategy.name": "fedasync", "clients.per_round": 6})
    assert column(result.out, "clients", "client") == [*range(6)] * 3


def test_random_selection_is_even_and_follows_the_seed(simulate):
    rounds = selected(simulate({"train.rounds": 100, "train.eval_every": 100}))
    assert {len(clients) for clients in rounds} == {3}
    assert [sum(client in clients for clients in rounds) for client in range(6)] == pytest.approx([50] * 6, abs=15)
    assert selected(simulate({})) == rounds[:3] != selected(simulate({"seed": 2}))


def test_short_latency_first_takes_the_fastest(simulate):
    simulate(VARIED_LINKS | {"clients.per_round": 6})
    fastest = set(sorted(range(6), key=lambda client: -simulate.links[client].mean_speed)[:3])
    assert selected(simulate(VARIED_LINKS | {"clients.selection": "short_latency_first"})) == [fastest] * 3


def test_high_loss_first_tries_everyone_and_then_takes_the_worst(simulate):
    first, second, third = selected(simulate({"clients.selection": "high_loss_first"}))
    assert (first | second, third) == (set(range(6)), {3, 4, 5})


def test_the_joint_policy_trades_loss_against_a_fifth_of_delay(simulate):
    settings = VARIED_LINKS | {"clients.total": 30, "train.rounds": 14}
    rounds = selected(simulate(settings | {"clients.selection": "short_latency_high_loss_first"}))
    delays, losses = np.array([simulate.links[client].est_delay for client in range(30)]), np.full(30, 10.0)
    assert len(rounds) == 14
    for clients in rounds:
        scores = (losses - losses.min()) / (np.ptp(losses) or 1) - 0.2 * (delays - delays.min()) / np.ptp(delays)
        assert clients == set(np.argsort(scores)[-3:])
        losses[list(clients)] = [1 + client / 10 for client in clients]


def test_a_run_ends_at_the_first_evaluation_that_reaches_its_target(run):
    result = run({"data.size": 100, "train.rounds": 50, "train.eval_every": 2, "train.target_accuracy": 0.6})
    *earlier, last = column(result.out, "history", "accuracy")[1::2]
    assert max(earlier) < 0.6 <= last == result.accuracy
    assert (result.finished, result.reason) == (True, "reached the target accuracy of 0.6")


def test_the_last_round_is_always_evaluated(simulate):
    result = simulate({"train.rounds": 5, "train.eval_every": 2})
    assert [loss is not None for loss in column(result.out, "history", "loss")] == [False, True, False, True, True]
