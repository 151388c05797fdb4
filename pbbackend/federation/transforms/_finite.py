"""Keeps NaN and infinities out of the global model."""

import math

from pbbackend.training.exchange import Role
from pbbackend.training.task import Rejected
from pbbackend.training.transform import OutgoingUpdate, UpdateTransform


class RequireFinite(UpdateTransform):
    """Rejects the update, naming the tensor. A buffer may keep an infinity that it had, as a mask does."""

    def on_client(self, update: OutgoingUpdate) -> None:
        if all(math.isfinite(vector.sum()) for vector in update.weights):  # A sum finds either without a copy.
            return
        for name, entry in update.exchange.untied():
            values = entry.view(update.weights)
            if entry.role is Role.BUFFER:
                values = values[values != entry.view(update.start)]
            if not values.isfinite().all():
                raise Rejected(f"its {name} holds {'NaN' if values.isnan().any() else 'an infinity'}")
