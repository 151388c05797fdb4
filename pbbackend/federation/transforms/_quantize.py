"""Stochastic uniform quantization (Konečný et al., 2016; Suresh et al., 2017)."""

import math

import torch

from pbbackend.training.exchange import Exchange, Role
from pbbackend.training.transform import OutgoingUpdate, UpdateTransform


class Quantize(UpdateTransform):
    """Rounds each tensor's change to 2**bits even levels from its least to its greatest element, without bias."""

    def __init__(self, bits: int) -> None:
        self.bits = bits

    def on_client(self, update: OutgoingUpdate) -> None:
        top = 2**self.bits - 1
        for _, entry in update.exchange.untied():
            if entry.role is Role.PARAMETER and (delta := entry.view(update.weights)).numel():
                least, greatest = map(float, torch.aminmax(delta))
                if greatest > least:
                    step = (greatest - least) / top
                    levels = delta.double().sub(least).div_(step).add_(torch.rand(delta.shape, dtype=torch.float64))
                    delta.copy_(levels.floor_().clamp_(max=top).mul_(step).add_(least))

    def upload_bytes(self, size_bytes: int, exchange: Exchange) -> int:
        """Each tensor's levels, packed into whole bytes, and its two ends."""
        sizes = [math.prod(entry.shape) for _, entry in exchange.untied() if entry.role is Role.PARAMETER]
        packed = sum((size * self.bits + 7) // 8 + 2 * exchange.parameters_dtype.itemsize for size in sizes)
        return size_bytes - exchange.bytes_of(Role.PARAMETER) + packed
