"""A user's project. Other machines cannot see the folder that the tests copy it to."""

import json
import os
import random
from pathlib import Path

import numpy as np
import torch
from parts.layers import hidden_layers
from parts.signs import follow_signs
from torch import nn

import pbbackend as pb
from pbbackend.data import Dataset
from pbbackend.federation import Strategy
from pbbackend.tracking import TBWriter
from pbbackend.training import Callback, Client, Event, SaveModel

log = pb.get_logger("app")
log.info("imported")


class Net(nn.Sequential):
    def __init__(self, extra_parameters=1):
        if "SIGNS" in os.environ and Path(os.environ["SIGNS"], f"broken-{os.environ['MACHINE']}").exists():
            raise ImportError("no such library here")
        if "SIGNS" in os.environ and Path(os.environ["SIGNS"], "verbose").exists():
            for _ in range(600):
                log.info("verbose " * 1000)
        width = json.loads(Path(__file__).with_name("width.json").read_text())
        super().__init__(nn.Flatten(), *hidden_layers(width), nn.Linear(width, 10))
        self.unused = nn.Parameter(torch.rand(extra_parameters))


class Unbuildable(nn.Module):
    def __init__(self):
        raise ValueError("cannot be built")


class StatefulClient(Client):
    """Its weights depend on its state and on every global generator."""

    def train(self, reg=None):
        self.state["visits"] = self.state.get("visits", 0) + 1
        self.state["drift"] = self.state.get("drift", torch.zeros(10)) + torch.rand(10)
        log.info("visit %d", self.state["visits"])
        TBWriter().add_scalar("visits", self.state["visits"], self.state["visits"])
        TBWriter().add_image("drift", self.state["drift"].reshape(1, 2, 5) / 10, self.state["visits"])
        super().train(reg)
        self.model[-1].bias.data += 0.01 * self.state["drift"] * (random.random() + np.random.rand())
        if self.client_id == 1 and self.state["visits"] == 2:
            raise ValueError("a failure on purpose")
        if "SIGNS" in os.environ:
            follow_signs(self.round)


class FollowsSigns(Callback):
    """For the built-in client, whose stubs start sooner: they need no torch.optim."""

    def on_train_end(self, context):
        follow_signs(context.round)


class Halving(Strategy):
    """Only the server needs it."""

    def apply(self, weights, mean_delta):
        weights.add_(mean_delta, alpha=0.5)


def save_after_each_task():
    return SaveModel(Event.ON_TRAIN_END)


def large_data():
    generator = np.random.default_rng(0)
    x, y = generator.random((40_000, 8, 8), np.float32), generator.integers(0, 10, 40_000)
    return Dataset(x[100:], y[100:], x[:100], y[:100], scale=1, classes=10)


class Noisy(torch.utils.data.Dataset):
    """Read lazily, with a random transform."""

    def __len__(self):
        return 200

    def __getitem__(self, index):
        return torch.eye(64)[index % 10].view(1, 8, 8) + 0.1 * torch.randn(1, 8, 8), index % 10


class Personal(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self.body, self.head = nn.Linear(64, 8).requires_grad_(False), nn.Linear(8, 8), nn.Linear(8, 10)

    def forward(self, x):
        return self.head(self.body(self.frozen(x.flatten(1))).relu())
