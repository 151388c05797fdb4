"""The model and the clients that the configs beside this file name."""

import random

import torch
from torch import nn

from pbbackend.training import Client


def logistic_regression():
    return nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 10))


class Straggler(Client):
    """Nine times in ten, it gets through only some of its epochs."""

    def train(self, reg=None):
        if random.random() < 0.9:
            train = self.config.train.model_copy(update={"epochs": random.randint(1, self.config.train.epochs - 1)})
            self.config = self.config.model_copy(update={"train": train})
        super().train(reg)


class GaussianAttacker(Client):
    """The first six send noise with a deviation of 200, as a gradient at the clients' rate."""

    def train(self, reg=None):
        if self.client_id >= 6:
            return super().train(reg)
        for parameter in self.model.parameters():
            parameter.data += torch.randn_like(parameter) * 200 * self.config.train.lr
