"""Top-k sparsification with error feedback (Stich et al., 2018; Karimireddy et al., 2019)."""

import torch

from pbbackend.training.exchange import Exchange, Role
from pbbackend.training.transform import OutgoingUpdate, UpdateTransform


class TopK(UpdateTransform):
    """Sends the k largest elements of the change plus the client's residual. The others are its next residual."""

    def __init__(self, share: float) -> None:
        self.share = share

    def _k(self, size: int) -> int:
        return max(1, round(self.share * size))

    def on_client(self, update: OutgoingUpdate) -> None:
        delta = update.weights.parameters
        residual = delta + update.state.get("residual", 0)
        largest = torch.topk(residual.abs(), self._k(len(delta)), sorted=False).indices
        delta.zero_()[largest] = residual[largest]
        update.state["residual"] = residual.index_fill_(0, largest, 0)

    def upload_bytes(self, size_bytes: int, exchange: Exchange) -> int:
        """An index and a value for each element that is sent."""
        size = exchange.size(Role.PARAMETER)
        element_bytes = (4 if size <= 2**32 else 8) + exchange.parameters_dtype.itemsize
        return size_bytes - exchange.bytes_of(Role.PARAMETER) + self._k(size) * element_bytes
