"""The data set as it lies in shared memory, once a machine."""

from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray

from pbbackend.training._samples import Samples


class SharedData(NamedTuple):
    train_x: NDArray[Any]
    train_y: NDArray[Any]
    test_x: NDArray[Any]
    test_y: NDArray[Any]
    scale: float
    outputs: int

    def train_samples(self, rows: bytes, device: torch.device) -> Samples:
        """`rows` is int64."""
        return self._samples(self.train_x, self.train_y, torch.frombuffer(bytearray(rows), dtype=torch.int64), device)

    def test_samples(self, start: int, stop: int, device: torch.device) -> Samples:
        return self._samples(self.test_x, self.test_y, torch.arange(start, min(stop, len(self.test_y))), device)

    def _samples(self, x: NDArray[Any], y: NDArray[Any], rows: torch.Tensor, device: torch.device) -> Samples:
        return Samples(torch.from_numpy(x), torch.from_numpy(y), rows=rows, scale=self.scale, device=device)
