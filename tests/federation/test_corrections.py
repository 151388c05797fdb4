"""FedProx and SCAFFOLD under a user's own optimizer, rate and loop: as worked out in numpy, or refused."""

import copy
import itertools
import json
from functools import partial

import numpy as np
import pytest
import torch

from pbbackend.errors import ConfigError
from pbbackend.federation.strategies import FedProx
from pbbackend.training import Client
from support.least_squares import LR, SIZES, START, STEPS, X, Y, chosen, descend, mean_delta, scaffold

FEW = {"train.rounds": 3}


def looping(step, *, copies=False, make=lambda parameters: torch.optim.SGD(parameters, lr=LR)):
    """A client whose loop calls `step(client, model, optimizer, loss)`. `loss()` clears gradients and is the loss."""

    class Looping(Client):
        def train(self, reg=None):
            model = copy.deepcopy(self.model) if copies else self.model
            optimizer, (x, y) = make(model.parameters()), self.trainset[:]
            for _ in range(STEPS):
                step(self, model, optimizer, lambda: model.zero_grad() or self.loss_fn(model(x), y))
            self.model.load_state_dict(model.state_dict())

    return Looping


def plainly(client, model, optimizer, loss):
    loss().backward()
    optimizer.step()


def by_hand(client, model, optimizer, loss, *, asks=False):
    loss().backward()
    if asks:
        client.correct_gradients(model, lr=LR)
    for parameter in model.parameters():
        parameter.data -= LR * parameter.grad
    model.zero_grad()


def asking_first(client, model, optimizer, loss):
    loss().backward()
    client.correct_gradients(model, lr=LR)
    optimizer.step()


def with_closure(client, model, optimizer, loss):
    optimizer.step(lambda: (value := loss(), value.backward())[0])


def scaled(client, model, optimizer, loss):
    """The first try overflows, and is skipped."""
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    for factor in torch.inf, 1.0:
        scaler.scale(loss() * factor).backward()
        scaler.step(optimizer)
        scaler.update()


class OwnSgd(torch.optim.Optimizer):
    def __init__(self, parameters, lr=LR, direction=torch.clone):
        super().__init__(parameters, {"lr": lr})
        self.direction = direction

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data -= self.param_groups[0]["lr"] * self.direction(parameter.grad)


SAME_STEPS = {
    "by hand": looping(partial(by_hand, asks=True)),
    "on a copy": looping(asking_first, copies=True),
    "corrected once though it asks": looping(asking_first),
    "closure": looping(with_closure),
    "scaler": looping(scaled),
    "scaler, fused": looping(scaled, make=partial(torch.optim.SGD, lr=LR, fused=True)),
    "own optimizer": looping(plainly, make=OwnSgd),
}


@pytest.mark.parametrize("loop", SAME_STEPS)
def test_any_loop_gets_the_correction_at_its_own_rate(solve, loop):
    settings = FEW | {"train.lr": 5 * LR}
    out, weights = solve("scaffold", settings=settings, client=SAME_STEPS[loop])
    assert scaffold(chosen(out), [LR] * STEPS) == weights
    out, weights = solve("fedprox", {"mu": 2.0}, settings, client=SAME_STEPS[loop])
    w = START
    for clients in chosen(out):
        w = w + mean_delta(clients, w, mu=2.0)
    assert w == weights


@pytest.mark.parametrize("tail_lr", [0.03, 0.0])
def test_scaffold_follows_rates_that_differ_by_step_and_by_parameter(solve, tail_lr):
    def groups(parameters):
        head, tail = parameters
        return torch.optim.SGD([{"params": [head], "lr": LR}, {"params": [tail], "lr": tail_lr}])

    def halving(client, model, optimizer, loss):
        plainly(client, model, optimizer, loss)
        for group in optimizer.param_groups:
            group["lr"] /= 2

    out, weights = solve("scaffold", settings=FEW, client=looping(halving, make=groups))
    assert scaffold(chosen(out), [np.array([LR, tail_lr, tail_lr]) / 2**step for step in range(STEPS)]) == weights


def skipping_the_tail(is_skipped, *, freezes=False, reg=None):
    """In the steps for which `is_skipped(client, step)`, the tail gets no gradient, like a skipped layer."""

    class Skipping(Client):
        def train(self):
            model, steps = self.model, itertools.count()

            def forward(x):
                skips = is_skipped(self.client_id, next(steps))
                model.tail.requires_grad_(not (skips and freezes))
                return x.double() @ torch.cat([model.head, model.tail.detach() if skips else model.tail])

            model.forward = forward
            super().train(reg)

    return Skipping


def in_some_steps(client, step):
    return client % 3 == 0 or step == client % 3


def gradient_of(client, w, step):
    x = X[client].astype(float)
    return 2 * x.T @ (x @ w - Y[client]) / len(x) * ([1, 0, 0] if in_some_steps(client, step) else 1)


@pytest.mark.parametrize(("name", "options", "reg"), [("fedprox", {"mu": 2.0}, None), ("fedavg", {}, 2.0)])
def test_the_proximal_term_pulls_a_parameter_in_steps_that_give_it_no_gradient(solve, name, options, reg):
    out, weights = solve(name, options, FEW, client=skipping_the_tail(in_some_steps, reg=reg))
    w = START
    for clients in chosen(out):
        ends = [w] * len(clients)
        for step in range(STEPS):
            ends = [y - LR * (gradient_of(it, y, step) + 2 * (y - w)) for it, y in zip(clients, ends, strict=True)]
        w = np.average(ends, axis=0, weights=np.take(SIZES, clients))
    assert w == weights


@pytest.mark.parametrize(("name", "options", "reg"), [("fedprox", {"mu": 2.0}, None), ("fedavg", {}, 2.0)])
def test_a_run_of_format_1_goes_on_without_that_pull(solve, name, options, reg):
    client = skipping_the_tail(in_some_steps, reg=reg)
    out, first = solve(name, options, {"train.rounds": 1}, client=client)
    identity = out / "checkpoints/identity.json"
    settings = json.loads(identity.read_text())["settings"]
    del settings["the model"]
    identity.write_text(json.dumps({"format": 1, "settings": settings}))
    _, weights = solve(name, options, {"train.rounds": 2}, client=client, out=out, resume=True)
    w, clients = first.expected, chosen(out)[1]
    ends = [w] * len(clients)
    for step in range(STEPS):
        pulls = [2 * np.array([1, 0, 0] if in_some_steps(it, step) else 1) for it in clients]
        ends = [
            y - LR * (gradient_of(it, y, step) + pull * (y - w))
            for it, y, pull in zip(clients, ends, pulls, strict=True)
        ]
    assert np.average(ends, axis=0, weights=np.take(SIZES, clients)) == weights


@pytest.mark.parametrize("freezes", [False, True])
def test_scaffold_takes_a_missing_gradient_for_zero_and_a_frozen_parameter_for_no_step(solve, freezes):
    out, weights = solve("scaffold", client=skipping_the_tail(in_some_steps, freezes=freezes))
    w, own = START, np.zeros((len(SIZES), 3))
    for clients in chosen(out):
        c, ends = own.mean(axis=0), []
        for client in clients:
            y, gradients, steps = w, np.zeros(3), np.zeros(3)
            for step in range(STEPS):
                moves = np.array([1, 0, 0]) if freezes and in_some_steps(client, step) else 1
                gradient = gradient_of(client, y, step)
                y, gradients, steps = y - LR * moves * (gradient - own[client] + c), gradients + gradient, steps + moves
            own[client] = np.where(steps, gradients / np.maximum(steps, 1), own[client])
            ends.append(y)
        w = np.mean(ends, axis=0)
    assert w == weights


def test_lbfgs_finds_the_proximal_point(solve):
    lbfgs = partial(torch.optim.LBFGS, line_search_fn="strong_wolfe", tolerance_grad=1e-12, tolerance_change=1e-16)
    out, weights = solve("fedprox", {"mu": 2.0}, {"train.rounds": 1}, client=looping(with_closure, make=lbfgs))
    (clients,), ends = chosen(out), []
    for x, y in ((X[client].astype(float), Y[client]) for client in clients):
        ends.append(np.linalg.solve(x.T @ x / len(y) + np.eye(3), x.T @ y / len(y) + START))
    assert np.average(ends, axis=0, weights=np.take(SIZES, clients)) == pytest.approx(weights.expected, abs=1e-6)


def half_by_hand(client, model, optimizer, loss):
    plainly(client, model, optimizer, loss)
    model.tail.data -= LR * model.tail.grad


@pytest.mark.parametrize(
    ("client", "missed"),
    [
        (looping(by_hand), "head"),
        (looping(by_hand, copies=True), "head"),
        (looping(plainly, copies=True), "head"),
        (looping(half_by_hand, make=lambda parameters: torch.optim.SGD([next(parameters)], lr=LR)), "tail"),
    ],
)
def test_training_that_the_correction_misses_ends_the_run(solve, client, missed):
    with pytest.raises(ConfigError, match=f"FedProx cannot run: its correction did not reach {missed}.*correct_grad"):
        solve("fedprox", client=client)


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (partial(torch.optim.SGD, momentum=0.9), "SGD has momentum=0.9"),
        (torch.optim.Adam, "Adam takes other steps"),
        (partial(OwnSgd, direction=torch.sign), "OwnSgd takes other steps"),
    ],
)
def test_scaffold_refuses_steps_that_its_formula_does_not_hold_for(solve, optimizer, message):
    with pytest.raises(ConfigError, match=f"Scaffold cannot run: it needs plain SGD.* {message}"):
        solve("scaffold", optimizer=optimizer)


def test_a_client_that_sets_its_weights_without_training_has_nothing_to_correct(solve):
    class Attacker(Client):
        def train(self, reg=None):
            self.model.head.data += 1

    assert solve("fedprox", settings=FEW, client=Attacker)[1] == START + np.array([3, 0, 0])


def test_a_strategy_may_change_its_proximal_term_between_rounds(solve):
    class Growing(FedProx):
        def apply(self, weights, mean_delta):
            super().apply(weights, mean_delta)
            self.proximal += 1

    out, weights = solve("fedavg", settings=FEW, strategy=Growing(mu=0.0, weighting="uniform"))
    w = START
    for mu, clients in enumerate(chosen(out)):
        w = np.mean([descend(client, w, mu=mu) for client in clients], axis=0)
    assert w == weights
