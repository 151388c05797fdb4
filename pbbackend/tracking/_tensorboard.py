"""TensorBoardReceiver: a folder of event files for each site."""

import os
from collections.abc import Sequence
from pathlib import Path

from pbbackend.tracking._events import Encoder
from pbbackend.tracking._lines import TYPES, Point
from pbbackend.tracking._receiver import Receiver, Session, SessionContext, by_site


class TensorBoardReceiver(Receiver):
    """Writes a run for each site under `log_dir`. Raises ConfigError if TensorBoard is not installed."""

    _types = TYPES - {"model"}
    _is_local = True

    def __init__(self, log_dir: str | os.PathLike[str]) -> None:
        self._folder = Path(log_dir).absolute()
        self._encoder = Encoder()

    def __repr__(self) -> str:
        return f"TensorBoardReceiver({str(self._folder)!r})"

    def _cursor_path(self, metrics: Path, identity: str) -> Path:
        return self._folder / f".cursor-{identity}.json"  # Deleting the folder then lets a replay fill it again.

    def _session(self, context: SessionContext) -> Session:
        return _TensorBoardSession(self._folder, self._encoder, context)


class _TensorBoardSession(Session):
    """The cursor holds each file's length. A batch that is sent again overwrites its first copy.

    TensorBoard's own writer would keep a thread and a descriptor for each site.
    """

    def __init__(self, folder: Path, encoder: Encoder, context: SessionContext) -> None:
        self._folder = folder
        self._encoder = encoder
        self._context = context

    def send(self, points: Sequence[Point]) -> None:
        self._context.cursor.state.update({site: self._append(site, each) for site, each in by_site(points).items()})

    def _append(self, site: str, points: list[Point]) -> tuple[int, int]:
        """Returns the second that the file is named for, and its length."""
        self._context.before_request()
        second, length = self._context.cursor.state.get(site, (int(points[0].time), 0))
        path = self._folder / site / f"events.out.tfevents.{second:010d}.{self._context.identity}"
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            if file.seek(length if os.fstat(file.fileno()).st_size >= length else 0) == 0:
                file.write(self._encoder.header(points[0].time))
            for point in points:
                file.write(self._encoder.encode([point]))
            return second, file.tell()
