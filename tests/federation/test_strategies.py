"""Each strategy against its paper, worked out again in numpy on a least-squares problem."""

import numpy as np
import pytest
import torch

from pbbackend.config._strategy import OPTIONS
from pbbackend.errors import ConfigError
from pbbackend.federation import strategies
from pbbackend.training import Client
from support.federation import column, table
from support.least_squares import LR, SIZES, START, STEPS, chosen, descend, mean_delta
from support.strategies import OwnMedian

ACCURACIES = 0.9, 0.7, 0.8, 0.95, 0.6, 0.85


class Graded(Client):
    def test(self):
        return ACCURACIES[self.client_id]

    def set_data(self, data):
        self.trainset = self.testset = data


class OwnLoop(Client):
    """With an optimizer that extends torch's, which must still count as one step."""

    class Extended(torch.optim.SGD):
        def step(self):
            super().step()

    def train(self, reg=None):
        optimizer = self.Extended(self.model.parameters(), lr=LR)
        for _ in range(STEPS):
            x, y = self.trainset[:]
            optimizer.zero_grad()
            self.loss_fn(self.model(x), y).backward()
            optimizer.step()


WEIGHTS = {
    None: lambda client, delta: SIZES[client],
    "uniform": lambda client, delta: 1,
    "accuracy": lambda client, delta: ACCURACIES[client] ** 8,
    "magnitude": lambda client, delta: np.sqrt(delta @ delta),
}


@pytest.mark.parametrize("weighting", WEIGHTS)
def test_fedavg_takes_the_weighted_mean(solve, weighting):
    out, weights = solve("fedavg", {"weighting": weighting}, {"clients.do_test": True}, client=Graded)
    w = START
    for clients in chosen(out):
        w = w + mean_delta(clients, w, weigh=WEIGHTS[weighting])
    assert w == weights


@pytest.mark.parametrize(("mu", "client"), [(None, None), (2.0, None), (2.0, Graded), (2.0, OwnLoop)])
def test_fedprox_pulls_every_step_towards_the_start(solve, mu, client):
    out, weights = solve("fedprox", {"mu": mu}, client=client)
    w = START
    for clients in chosen(out):
        w = w + mean_delta(clients, w, mu=mu or 0.01)
    assert w == weights


def test_a_wrapping_optimizer_is_corrected_only_when_the_one_inside_it_steps(solve):
    class Wrapper:
        """Takes every second step."""

        def __init__(self, parameters, lr):
            self.inner, self.calls = torch.optim.SGD(parameters, lr=lr), 0
            self.zero_grad, self.param_groups = self.inner.zero_grad, self.inner.param_groups

        def step(self):
            self.calls += 1
            if self.calls % 2 == 0:
                self.inner.step()

    class DerivedWrapper(Wrapper, torch.optim.Optimizer):
        pass

    plain = solve("scaffold")[1]
    for wrapper in Wrapper, DerivedWrapper:
        assert solve("scaffold", settings={"train.epochs": 2 * STEPS}, optimizer=wrapper)[1].expected == plain


def test_a_clients_own_reg_is_the_same_pull(solve):
    class Regular(Client):
        def run(self):
            self.train(reg=2.0)

    assert solve("fedavg", client=Regular)[1].expected == solve("fedprox", {"mu": 2.0})[1]


@pytest.mark.parametrize("options", [{}, {"beta": 0.5, "server_lr": 0.7}])
def test_fedavgm_keeps_momentum(solve, options):
    out, weights = solve("fedavgm", options)
    w, velocity = START, 0
    for clients in chosen(out):
        velocity = options.get("beta", 0.9) * velocity + mean_delta(clients, w)
        w = w + options.get("server_lr", 1.0) * velocity
    assert w == weights


@pytest.mark.parametrize("name", ["fedadam", "fedyogi"])
@pytest.mark.parametrize("options", [{}, {"server_lr": 0.3, "beta1": 0.5, "beta2": 0.6, "tau": 0.4}])
def test_adaptive_servers_follow_their_moments(solve, name, options):
    out, weights = solve(name, options)
    eta, beta1, beta2, tau = options.values() or (0.01, 0.9, 0.99, 0.001)
    w, m, v = START, 0, tau**2
    for clients in chosen(out):
        d = mean_delta(clients, w)
        m = beta1 * m + (1 - beta1) * d
        v = beta2 * v + (1 - beta2) * d**2 if name == "fedadam" else v - (1 - beta2) * d**2 * np.sign(v - d**2)
        w = w + eta * m / (np.sqrt(v) + tau)
    assert w == weights


@pytest.mark.parametrize(("server_lr", "client"), [(None, None), (0.6, OwnLoop)])
def test_scaffold_corrects_drift_with_control_variates(solve, server_lr, client):
    out, weights = solve("scaffold", {"server_lr": server_lr}, client=client)
    x, c, own = START, np.zeros(3), np.zeros((len(SIZES), 3))
    for clients in chosen(out):
        ys = np.array([descend(i, x, shift=c - own[i]) for i in clients])
        new = own[clients] - c + (x - ys) / (STEPS * LR)
        c = c + len(clients) / len(SIZES) * (new - own[clients]).mean(axis=0)
        own[clients] = new
        x = x + (server_lr or 1.0) * (ys - x).mean(axis=0)
    assert x == weights


def arrivals(out, versions, *, mu=0.0):
    """Yields each client's start, end and staleness. `versions` holds (time, weights), and the caller adds to it."""
    for row in table(out, "clients"):
        downloaded = max(number for number, (made_s, _) in enumerate(versions) if made_s <= row["start_s"])
        start, staleness = versions[downloaded][1], len(versions) - 1 - downloaded
        assert row["staleness"] == staleness
        yield row["finish_s"], start, descend(row["client"], start, mu=mu), staleness


DISCOUNTS = {
    None: lambda t: 1 / np.sqrt(t + 1),
    "constant": lambda t: 1,
    "hinge": lambda t: 1 / (10 * max(t - 4, 0) + 1),
}


@pytest.mark.parametrize(
    ("staleness", "alpha", "rho"), [(None, None, None), ("constant", 0.3, 1.0), ("hinge", 0.9, 0.5)]
)
def test_fedasync_mixes_in_each_model_by_its_staleness(solve, staleness, alpha, rho):
    out, weights = solve("fedasync", {"staleness": staleness, "alpha": alpha, "rho": rho}, {"clients.per_round": 5})
    versions = [(0.0, START)]
    for now_s, _, end, t in arrivals(out, versions, mu=rho or 0.005):
        a = (alpha or 0.6) * DISCOUNTS[staleness](t)
        versions.append((now_s, (1 - a) * versions[-1][1] + a * end))
    assert versions[-1][1] == weights
    assert {4, 5} <= set(column(out, "clients", "staleness"))


@pytest.mark.parametrize("options", [{}, {"buffer": 4, "server_lr": 0.7}])
def test_fedbuff_steps_when_its_buffer_is_full(solve, options):
    out, weights = solve("fedbuff", options, {"clients.per_round": 5})
    size, eta = options.values() or (10, 1.0)
    versions, buffer = [(0.0, START)], []
    for now_s, start, end, t in arrivals(out, versions):
        buffer.append((end - start) / np.sqrt(1 + t))
        if len(buffer) == size:
            versions.append((now_s, versions[-1][1] + eta * sum(buffer) / size))
            buffer = []
    assert versions[-1][1] == weights
    assert column(out, "history", "version")[-1] == 30 // size


def test_own_strategy_may_keep_the_updates_that_it_is_given(solve):
    out, weights = solve("fedavg", {}, {"clients.per_round": 5}, strategy=OwnMedian)
    w = START
    for clients in chosen(out):
        w = np.median([descend(client, w) for client in clients], axis=0)
    assert w == weights


def test_a_strategy_object_can_serve_a_second_run(solve):
    strategy = strategies.FedBuff(buffer=4)
    assert solve("fedavg", strategy=strategy)[1].expected == solve("fedavg", strategy=strategy)[1]


@pytest.mark.parametrize(
    ("strategy", "settings", "message"),
    [
        (strategies.Scaffold, {"train.momentum": 0.9}, "no train.momentum"),
        (strategies.FedBuff(buffer=0), {}, "buffer is 0"),
        (strategies.FedBuff, {"train.deadline_s": 1.0}, "FedBuff is asynchronous"),
        (dict, {}, "must be a pbbackend.federation.Strategy, not dict"),
    ],
)
def test_a_strategy_that_cannot_work_is_refused(run, strategy, settings, message):
    with pytest.raises(ConfigError, match=message):
        run(settings, strategy=strategy)


@pytest.mark.parametrize("name", OPTIONS)
def test_each_strategy_learns_from_its_name_alone(run, name):
    sizes = {"data.size": None, "clients.total": 10, "clients.per_round": 5, "train.batch_size": 16}
    result = run(sizes | {"strategy.name": name, "train.rounds": 60, "train.target_accuracy": 0.85})
    assert result.accuracy >= 0.85
