"""A least-squares problem, as a federation solves it and as numpy does."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from support.federation import by_round

SIZES = 3, 5, 8, 4, 6, 7
START = np.array([0.5, -1.0, 2.0])
LR, STEPS = 0.1, 3
_rng = np.random.default_rng(0)
X = [_rng.normal(size=(size, 3)).astype(np.float32) for size in SIZES]
Y = [_rng.normal(loc=client, size=size).astype(np.float32) for client, size in enumerate(SIZES)]


class Line(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.tail = (nn.Parameter(torch.tensor(part)) for part in (START[:1], START[1:]))

    def forward(self, x):
        return x.double() @ torch.cat([self.head, self.tail])


def solve(run, name, options=None, settings=None, **given):
    """Returns the run's folder, and its weights to compare with."""
    parts = [TensorDataset(torch.from_numpy(x), torch.from_numpy(y)) for x, y in zip(X, Y, strict=True)]
    problem = {"data.partition": "natural", "data.size": None, "train.loss": "mse", "train.lr": LR}
    problem |= {"train.epochs": STEPS, "train.rounds": 6, "strategy.name": name}
    problem |= {f"strategy.{option}": value for option, value in (options or {}).items()}
    result = run(problem | (settings or {}), data=(parts, parts[0]), model=Line, **given)
    weights = result.load_weights()
    return result.out, pytest.approx(torch.cat([weights["head"], weights["tail"]]).numpy(), rel=1e-9)


def descend(client, start, *, mu=0.0, shift=0.0, rates=(LR,) * STEPS):
    x, y, w = X[client].astype(float), Y[client].astype(float), start
    for lr in rates:
        w = w - lr * (2 * x.T @ (x @ w - y) / len(y) + mu * (w - start) + shift)
    return w


def chosen(out):
    return [[row["client"] for row in rows] for rows in by_round(out)]


def mean_delta(clients, w, *, weigh=lambda client, delta: SIZES[client], mu=0.0):
    deltas = {client: descend(client, w, mu=mu) - w for client in clients}
    return np.average(list(deltas.values()), axis=0, weights=[weigh(*pair) for pair in deltas.items()])


def scaffold(rounds, rates):
    """A client's new variate is the mean of its gradients, weighted by the rates at which it followed them."""
    x, own = START, np.zeros((len(SIZES), 3))
    for clients in rounds:
        c, ends = own.mean(axis=0), []
        for client in clients:
            a, b, y, gradients = X[client].astype(float), Y[client], x, 0
            for lr in rates:
                gradient = 2 * a.T @ (a @ y - b) / len(b)
                y, gradients = y - lr * (gradient - own[client] + c), gradients + lr * gradient
            own[client] = gradients / np.where(sum(rates), sum(rates), 1)
            ends.append(y)
        x = np.mean(ends, axis=0)
    return x
