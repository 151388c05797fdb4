"""The weighted mean of the clients' updates, and its two simplest refinements."""

import torch
from torch import Tensor

from pbbackend.config import Config
from pbbackend.federation import Strategy


class FedAvg(Strategy, pure=True):
    """w += mean(delta) (McMahan et al., 2017).

    `weighting` is "samples", "uniform", "accuracy" (to the eighth power) or "magnitude" (the update's norm).
    """

    def __init__(self, *, weighting: str = "samples") -> None:
        self.weighting = weighting


class FedProx(FedAvg, pure=True):
    """Clients minimise their loss plus (mu / 2) |w - w_start|^2 (Li et al., 2020)."""

    def __init__(self, *, mu: float = 0.01, weighting: str = "samples") -> None:
        super().__init__(weighting=weighting)
        self.proximal = mu


class FedAvgM(FedAvg, pure=True):
    """Server momentum over the mean update (Hsu et al., 2019)."""

    def __init__(self, *, beta: float = 0.9, server_lr: float = 1.0, weighting: str = "samples") -> None:
        super().__init__(weighting=weighting)
        self.beta = beta
        self.server_lr = server_lr

    def start(self, weights: Tensor, config: Config) -> None:
        self.velocity = torch.zeros_like(weights)

    def apply(self, weights: Tensor, mean_delta: Tensor) -> None:
        self.velocity.mul_(self.beta).add_(mean_delta)
        weights.add_(self.velocity, alpha=self.server_lr)
