"""The selections that profile every client first, against FLSim's rules worked out again in numpy."""

import itertools
import json
from collections import Counter

import numpy as np
import pytest

from pbbackend.errors import ConfigError
from pbbackend.federation import Config, Federation
from pbbackend.training import Client
from support.federation import by_round, column, outcome, table
from support.least_squares import SIZES, START, chosen, descend, mean_delta

EVERYONE = list(range(len(SIZES)))
PROFILES = np.array([descend(client, START) - START for client in EVERYONE])


def after_rounds(w, rounds):
    for clients in rounds:
        w = w + mean_delta(clients, w)
    return w


def test_kmeans_draws_one_client_from_each_of_the_best_clusters(solve):
    def squares(labels):
        groups = (PROFILES[np.equal(labels, label)] for label in set(labels))
        return sum(np.sum((group - group.mean(axis=0)) ** 2) for group in groups)

    best = np.array(min(itertools.product(range(3), repeat=len(SIZES)), key=squares))
    out, weights = solve("fedavg", settings={"clients.selection": "kmeans", "train.rounds": 15})
    profiled, *rounds = chosen(out)
    assert profiled == EVERYONE == sorted({client for clients in rounds for client in clients})
    assert [sorted(best[clients]) for clients in rounds] == [[0, 1, 2]] * 15
    assert after_rounds(START, rounds) == weights


@pytest.mark.parametrize(("per_round", "rounds_a_turn"), [(2, 3), (3, 2), (4, 1)])
def test_kcenter_takes_the_farthest_of_those_that_have_not_had_a_turn(solve, per_round, rounds_a_turn):
    out, weights = solve("fedavg", settings={"clients.selection": "kcenter", "clients.per_round": per_round})
    _, *rounds = chosen(out)
    for number, clients in enumerate(rounds):
        if number % rounds_a_turn == 0:
            left = set(EVERYONE)
        left.remove(clients[0])
        for place in range(1, per_round):
            gaps = {each: np.linalg.norm(PROFILES[clients[:place]] - PROFILES[each], axis=1).min() for each in left}
            assert clients[place] == max(gaps, key=gaps.get)
            left.remove(clients[place])
    assert after_rounds(START, rounds) == weights


def test_directed_takes_those_that_point_where_the_model_went(solve):
    out, weights = solve("fedavg", settings={"clients.selection": "directed"})
    previous, w, streaks = START, after_rounds(START, [EVERYONE]), Counter()
    for clients in chosen(out)[1:]:
        scores = [each @ (w - previous) / np.linalg.norm(each) * 0.9 ** streaks[i] for i, each in enumerate(PROFILES)]
        assert clients == np.argsort(scores)[:-4:-1].tolist()
        streaks = Counter({client: streaks[client] + 1 for client in clients})
        previous, w = w, after_rounds(w, [clients])
    assert w == weights


@pytest.mark.parametrize(("name", "use"), [("kmeans", "profiled"), ("kcenter", "profiled"), ("directed", "used")])
def test_profiling_is_a_round_0_that_waits_for_everyone_and_is_not_repeated_by_a_resume(run, name, use):
    settings = {"clients.selection": name, "clients.dropout": 0.4, "train.deadline_s": 0.3, "model.args": {"hidden": 8}}
    whole = run(settings | {"train.rounds": 5})
    profiled, first, *_ = by_round(whole.out)
    assert [(row["round"], row["outcome"]) for row in profiled] == [(0, use)] * 6
    assert {row["start_s"] for row in first} == {max(row["finish_s"] for row in profiled)}
    assert outcome(run(settings | {"train.rounds": 5}, out=run(settings).out, resume=True).out) == outcome(whole.out)


def test_profiling_is_refused_in_an_asynchronous_run(run):
    with pytest.raises(ConfigError, match="KCenter profiles clients, which needs synchronous rounds"):
        run({"clients.selection": "kcenter", "strategy.name": "fedasync"})


def test_flsims_kmeans_server_finds_the_preferred_labels(tmp_path):
    class Telling(Client):
        def train(self, reg=None):
            super().train(reg)
            preferred[self.client_id] = self.pref

    preferred, file = {}, tmp_path / "flsim.json"
    data = {"partition": {"size": 20}, "IID": False, "bias": {"primary": 0.9}}
    clients = {"total": 20, "per_round": 10}
    file.write_text(json.dumps({"clients": clients, "data": data, "server": "kmeans", "model": "MNIST"}))
    config = Config.load(file, ["data.source=digits", "model.name=2nn", "train.rounds=2", "runtime.executor=inline"])
    out = Federation(config, out=tmp_path / "run", client=Telling).run().out
    assert [sorted(preferred[client] for client in clients) for clients in chosen(out)[1:]] == [[*range(10)]] * 2
    assert (column(out, "history", "reports"), len(table(out, "clients"))) == ([10, 10], 40)
