"""What happens to a whole update between a client's training and the strategy."""

from typing import Any, NamedTuple

from pbbackend.training.exchange import Exchange, Weights


class OutgoingUpdate(NamedTuple):
    weights: Weights  # The parameters' change and the buffers' values.
    start: Weights  # What the client downloaded. It is shared with other clients, and must not be changed.
    exchange: Exchange
    state: dict[str, Any]  # Kept for this client's next task, if this one succeeds. All transforms share it.


class UpdateTransform:
    """Changes updates in place. A run's transforms apply in order on the client, and in reverse on the server.

    Each task gets its own copy for `on_client`.
    """

    def on_client(self, update: OutgoingUpdate) -> None:
        """Raising `Rejected` leaves the client out of the round."""

    def on_server(self, update: Weights) -> None:
        """Runs before the strategy sees the update."""

    def upload_bytes(self, size_bytes: int, exchange: Exchange) -> int:
        """What sending an update of that size takes after this transform."""
        return size_bytes
