"""Strategies as users write them."""

import torch

from pbbackend.federation import Strategy


class OwnMedian(Strategy):
    def start(self, weights, config):
        self.deltas = []

    def add(self, update, weight):
        self.deltas.append(update.delta)

    def step(self, weights):
        weights.add_(torch.stack(self.deltas).median(dim=0).values)
        self.deltas.clear()
