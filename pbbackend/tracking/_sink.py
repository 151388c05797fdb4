"""MetricsSink: the complete local record of what writers send."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from pbbackend.errors import BadType
from pbbackend.log.points import FileFollowers, PointFileSink
from pbbackend.tracking._receiver import Receiver
from pbbackend.tracking._threads import ReceiverThreads


class MetricsSink(PointFileSink):
    """Appends a line of JSON a point, with images and tensors as files beside it. It gets no log records.

    Each of `receivers` follows the file on a thread of its own for as long as the hub is open.
    """

    def __init__(self, path: str | os.PathLike[str], receivers: Iterable[Receiver] = ()) -> None:
        super().__init__(path)
        if isinstance(receivers, str) or not isinstance(receivers, Iterable):
            raise BadType(f"receivers must be a list, not {type(receivers).__name__}")
        self._receivers = list(receivers)
        for receiver in self._receivers:
            if not isinstance(receiver, Receiver):
                raise BadType(f"{receiver!r} is not a TensorBoardReceiver, MLflowReceiver or WandBReceiver")

    def start_readers(self, path: Path, report: Callable[[str], None]) -> FileFollowers | None:
        return ReceiverThreads(path, self._receivers, report) if self._receivers else None
