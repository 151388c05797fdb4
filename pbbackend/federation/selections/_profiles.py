"""The base of selections that know each client by its profile: its update to the initial model."""

import torch
from torch import Tensor

from pbbackend.config import Config
from pbbackend.federation import Selection, Update

_COLUMNS_AT_ONCE = 1 << 14


class ByProfile(Selection):
    """A client whose profiling failed has a profile of zeros."""

    profiling = "discard"

    def start(self, weights: Tensor, config: Config) -> None:
        self._profiles: Tensor | None = weights.new_zeros(config.clients.total, len(weights))

    def observe(self, update: Update) -> None:
        if self._profiles is not None:
            self._profiles[update.client_id] = update.delta

    def take_profiles(self) -> Tensor | None:
        """A row a client, at the first choice. Afterwards None, and no checkpoint holds them."""
        profiles, self._profiles = self._profiles, None
        return profiles


def squared_distances(profiles: Tensor) -> Tensor:
    """Between all pairs of rows. In float64, since the products cancel, and in pieces, to save the memory."""
    products = torch.zeros(len(profiles), len(profiles), dtype=torch.float64)
    for piece in map(Tensor.double, torch.split(profiles, _COLUMNS_AT_ONCE, dim=1)):
        products.addmm_(piece, piece.T)
    return (products.diag()[:, None] + products.diag() - 2 * products).clamp_(min=0)
