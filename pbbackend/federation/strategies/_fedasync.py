"""Asynchronous federated optimization (Xie et al., 2019)."""

from collections.abc import Callable

from torch import Tensor

from pbbackend.errors import BadValue
from pbbackend.federation import Strategy, Update

_DISCOUNTS: dict[str, Callable[[int], float]] = {
    "constant": lambda t: 1.0,
    "polynomial": lambda t: (t + 1) ** -0.5,
    "hinge": lambda t: 1.0 if t <= 4 else 1 / (10 * (t - 4) + 1),
}


class FedAsync(Strategy, pure=True):
    """w = (1 - a) w + a w_client as each update arrives, with a = alpha * s(staleness).

    Clients minimise their loss plus (rho / 2) |w - w_start|^2.
    """

    buffer = 1
    weighting = "uniform"
    buffers_rule = "mean"

    def __init__(self, *, alpha: float = 0.6, staleness: str = "polynomial", rho: float = 0.005) -> None:
        if staleness not in _DISCOUNTS:
            raise BadValue(f"staleness is {staleness!r}, but must be {', '.join(_DISCOUNTS)}")
        self.alpha = alpha
        self.staleness = staleness
        self.proximal = rho

    def add(self, update: Update, weight: float) -> None:
        self.buffers_share = a = self.alpha * _DISCOUNTS[self.staleness](update.staleness)
        self._arrived = a, update.start + update.delta

    def step(self, weights: Tensor) -> None:
        a, w_client = vars(self).pop("_arrived")
        weights.lerp_(w_client, a)
