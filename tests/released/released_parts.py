"""A user's code as the stored runs name it. Their bits depend on it, so its behaviour never changes."""

import random

import numpy as np
import torch
from torch import nn

from pbbackend.federation import Strategy
from pbbackend.training import Callback, Client, EarlyStopping


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(64, 4), nn.BatchNorm1d(4), nn.Linear(4, 10)
        self.last.bias.requires_grad_(False)

    def forward(self, x):
        return self.last(nn.functional.dropout(self.norm(self.first(x.flatten(1))).relu(), 0.2, self.training))


class Tiring(Client):
    def configure(self, model):
        super().configure(model)
        self.state["visits"] = self.state.get("visits", 0) + 1
        self.optimizer.param_groups[0]["lr"] /= self.state["visits"]


class Jitter(Callback):
    """Draws from all three global generators."""

    batches = 0

    def on_batch_end(self, context):
        self.batches += 1
        with torch.no_grad():
            context.model.first.bias += (random.random() + np.random.rand() + torch.rand(4)) / (100 * self.batches)

    def state_dict(self):
        return {"batches": self.batches}


def patient():
    return EarlyStopping(patience=50)


class Shaken(Strategy):
    """Keeps the tensors that it is given, and draws at random."""

    def start(self, weights, config):
        self.previous = torch.randn_like(weights) / 100

    def weight(self, update):
        return update.num_samples + random.random()

    def apply(self, weights, mean_delta):
        weights.add_(mean_delta).add_(self.previous, alpha=np.random.rand())
        self.previous = mean_delta
