"""Adaptive federated optimization (Reddi et al., 2021, algorithm 2)."""

import torch
from torch import Tensor

from pbbackend.config import Config
from pbbackend.federation import Strategy


class FedAdam(Strategy, pure=True):
    """w += server_lr * m / (sqrt(v) + tau), with m and v the moving means of the update and of its square."""

    def __init__(
        self,
        *,
        server_lr: float = 0.01,
        beta1: float = 0.9,
        beta2: float = 0.99,
        tau: float = 0.001,
        weighting: str = "samples",
    ) -> None:
        self.server_lr = server_lr
        self.beta1 = beta1
        self.beta2 = beta2
        self.tau = tau
        self.weighting = weighting

    def start(self, weights: Tensor, config: Config) -> None:
        self.m = torch.zeros_like(weights)
        self.v = torch.full_like(weights, self.tau**2)

    def apply(self, weights: Tensor, mean_delta: Tensor) -> None:
        self.m.mul_(self.beta1).add_(mean_delta, alpha=1 - self.beta1)
        self._update_v(mean_delta.square())
        weights.addcdiv_(self.m, self.v.sqrt().add_(self.tau), value=self.server_lr)

    def _update_v(self, square: Tensor) -> None:
        self.v.mul_(self.beta2).add_(square, alpha=1 - self.beta2)


class FedYogi(FedAdam, pure=True):
    """FedAdam with v -= (1 - beta2) * delta^2 * sign(v - delta^2)."""

    def _update_v(self, square: Tensor) -> None:
        self.v.addcmul_(square, torch.sign(self.v - square), value=-(1 - self.beta2))
