"""Combines the clients' buffers, such as BatchNorm's statistics, into one change of the global model's."""

import torch
from torch import Tensor

from pbbackend.training.exchange import changes_from


class BufferChanges:
    """Each is measured from the current buffers, not the downloaded: a stale change could make a variance negative."""

    def __init__(self, buffers: Tensor) -> None:
        self.sum = torch.zeros_like(buffers)
        self.total_weight = 0.0
        self.kept: list[Tensor] | None = []  # For a median. None in a run of format 1, which only took means.
        self._buffers = buffers

    def add(self, values: Tensor, weight: float, *, for_median: bool) -> None:
        change = changes_from(self._buffers, values)
        self.sum.add_(change, alpha=weight)
        self.total_weight += weight
        if for_median and self.kept is not None and change.numel():
            self.kept.append(change)

    def take(self, count: int) -> Tensor:
        """The median if all `count` changes were added for one, and otherwise the weighted mean."""
        if self.kept and len(self.kept) == count:
            change = torch.stack(self.kept).sort(dim=0).values[(count - 1) // 2 : count // 2 + 1].mean(dim=0)
        else:
            change = self.sum / self.total_weight
        self.sum.zero_()
        self.total_weight, self.kept = 0.0, None if self.kept is None else []
        return change
