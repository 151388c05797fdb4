"""Which samples each step of an epoch takes, for a stack of clients that come largest first."""

import functools
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Layout:
    """A step has a batch from each client that still has samples, all padded to the longest."""

    counts: list[list[int]]  # By step and client.
    rows: list[int]  # By step, with the padding.
    steps: list[int]  # By client.

    # With an element for each row of each step.
    places: Tensor  # In the clients' shuffled samples, one client after the other.
    owners: NDArray[np.int64]  # The client, or for padding the number of clients.
    shares: Tensor  # Of its batch, or 0 for padding.

    offsets: Tensor  # For each of those shuffled samples, where its client's begin.
    _converted_shares: dict[object, list[tuple[Tensor, Tensor]]] = field(default_factory=dict)

    def shares_like(self, like: Tensor) -> list[tuple[Tensor, Tensor]]:
        """By step, a column of the shares and one of their negatives."""
        if (key := (like.dtype, like.device)) not in self._converted_shares:
            self._converted_shares[key] = [
                (each, -each) for each in self.shares.to(like).unsqueeze(1).split_with_sizes(self.rows)
            ]
        return self._converted_shares[key]


@functools.lru_cache(maxsize=8)
def layout_of(sizes: tuple[int, ...], batch_size: int, *, avoid_single: bool) -> Layout:
    """With `avoid_single`, a last batch of one sample joins the batch before it."""
    samples = np.array(sizes)
    begins = np.cumsum(samples) - samples
    steps = -(-samples // batch_size)
    if avoid_single:
        steps -= (steps > 1) & (samples % batch_size == 1)
    counts, places, owners, shares = [], [], [], []
    for step in range(steps[0]):
        clients = np.flatnonzero(steps > step)[:, None]
        count = np.where(steps[clients] == step + 1, samples[clients] - step * batch_size, batch_size)
        is_real = (columns := np.arange(count.max())) < count
        counts.append(count.ravel().tolist())
        places.append((begins[clients] + step * batch_size + columns * is_real).ravel())
        owners.append(np.where(is_real, clients, len(sizes)).ravel())
        shares.append((is_real / count).ravel())
    return Layout(
        counts=counts,
        rows=list(map(len, places)),
        steps=steps.tolist(),
        places=torch.from_numpy(np.concatenate(places)),
        owners=np.concatenate(owners),
        shares=torch.from_numpy(np.concatenate(shares)),
        offsets=torch.from_numpy(np.repeat(begins, samples)),
    )
