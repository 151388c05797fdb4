"""A client's view of the data set."""

import math
from collections.abc import Iterator
from typing import Self

import torch
from torch import Tensor
from torch.utils.data import Dataset

from pbbackend.training.batch import Pair

_GATHERED_VALUES = 1 << 18


class Samples(Dataset[tuple[Tensor, Tensor]]):
    """Some rows of inputs and targets, and a torch Dataset of them. All that it hands out is a copy.

    Inputs that are bytes come out as floats, divided by `scale`.
    """

    def __init__(
        self,
        x: Tensor,
        y: Tensor,
        *,
        rows: Tensor | None = None,
        scale: float = 1.0,
        device: torch.device | str = "cpu",
    ) -> None:
        self._x = x
        self._y = y
        self._rows = torch.arange(len(y)) if rows is None else rows
        self._scale = scale
        self._device = device

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int | slice) -> tuple[Tensor, Tensor]:
        rows = self._rows[index]
        x, y = self._read(rows.reshape(-1))
        return (x, y) if rows.ndim else (x[0], y[0])

    def batches(self, batch_size: int, *, shuffle: bool = False, avoid_single: bool = False) -> Iterator[Pair]:
        """Inputs and targets on the training device. Much faster than a DataLoader.

        With `avoid_single`, a last batch of one sample joins the batch before it.
        """
        rows = self._rows[torch.randperm(len(self))] if shuffle else self._rows
        sizes = [min(batch_size, len(rows) - start) for start in range(0, len(rows), batch_size)]
        if avoid_single and len(sizes) > 1 and sizes[-1] == 1 < batch_size:
            sizes[-2:] = [batch_size + 1]
        # Small batches are gathered several at a time, which costs far less than one by one. The split's parts
        # do not count as views, so a model may change its input in place.
        together = max(_GATHERED_VALUES // (batch_size * max(math.prod(self._x.shape[1:]), 1)), 1)
        for first in range(0, len(sizes), together):
            group = sizes[first : first + together]
            x, y = self._read(rows[first * batch_size : first * batch_size + sum(group)])
            yield from map(Pair, *(torch.unsafe_split_with_sizes(each.to(self._device), group) for each in (x, y)))

    def _read(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        x = self._x.index_select(0, rows)
        return x.float().div_(self._scale) if x.dtype == torch.uint8 else x, self._y.index_select(0, rows)

    def _subset(self, rows: Tensor | slice) -> Self:
        return type(self)(self._x, self._y, rows=self._rows[rows], scale=self._scale, device=self._device)
