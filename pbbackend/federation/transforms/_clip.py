"""Bounds what one client can add to a round (McMahan et al., 2018)."""

import math
from collections.abc import Collection

import torch

from pbbackend.training.exchange import Role
from pbbackend.training.task import Rejected
from pbbackend.training.transform import OutgoingUpdate, UpdateTransform

_MARGIN = 1 + 2 * torch.finfo(torch.float32).eps  # So that rounding cannot leave the norm above the bound.


class Clip(UpdateTransform):
    """Scales the change of the parameters and the `noised` buffers, as one vector, down to the norm `bound`.

    A change to a `discarded` buffer is undone, and one to any other buffer is rejected.
    """

    def __init__(self, bound: float, *, noised: Collection[str], discarded: Collection[str]) -> None:
        self.bound = bound
        self.noised = set(noised)
        self.discarded = set(discarded)

    def on_client(self, update: OutgoingUpdate) -> None:
        noised = []
        for name, entry in update.exchange.untied():
            if entry.role is not Role.BUFFER:
                continue
            values, start = entry.view(update.weights), entry.view(update.start)
            if name in self.noised:
                noised.append((values, start))
            elif name in self.discarded:
                values.copy_(start)
            elif not torch.equal(values, start):
                raise Rejected(
                    f"it changed {name}, which [privacy] keeps constant since the model's forward pass does: "
                    "to train it, add that name to model.unfrozen or model.local"
                )
        changes = [update.weights.parameters, *(values.sub_(start) for values, start in noised)]
        norm = math.hypot(*(float(torch.linalg.vector_norm(change, dtype=torch.float64)) for change in changes))
        if not math.isfinite(norm):
            raise Rejected("its change is too large to clip")
        for change in changes if norm > self.bound else ():
            change.div_(norm / self.bound * _MARGIN)
        for values, start in noised:
            values.add_(start)
