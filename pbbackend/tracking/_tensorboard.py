"""TensorBoardReceiver: a folder of event files for each site."""

import os
from collections.abc import Sequence
from pathlib import Path

from pbbackend._util.whole_files import write_whole
from pbbackend.tracking import _plugins
from pbbackend.tracking._cursor import Cursor
from pbbackend.tracking._events import TYPES_SHARING_NAMES, Encoder
from pbbackend.tracking._lines import TYPES, Point
from pbbackend.tracking._names import safe_name
from pbbackend.tracking._receiver import Receiver, Session, SessionContext, by_site

_PROJECTOR_CONFIG = "projector_config.pbtxt"


class TensorBoardReceiver(Receiver):
    """Writes a run for each site under `log_dir`. Raises ConfigError if TensorBoard is not installed."""

    _types = TYPES - {"model"}
    _types_sharing_names = TYPES_SHARING_NAMES
    _is_local = True

    def __init__(self, log_dir: str | os.PathLike[str]) -> None:
        self._folder = Path(log_dir).absolute()
        self._encoder = Encoder()

    def __repr__(self) -> str:
        return f"TensorBoardReceiver({str(self._folder)!r})"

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

    def cursor_path(self) -> Path:
        return self._folder / f".cursor-{self._context.identity}.json"  # Deleting the folder lets a replay fill it.

    def connect(self, cursor: Cursor) -> None:
        self._cursor = cursor

    def send(self, points: Sequence[Point]) -> None:
        self._cursor.state.update({site: self._append(site, each) for site, each in by_site(points).items()})

    def _append(self, site: str, points: list[Point]) -> tuple[int, int]:
        """Returns the second that the file is named for, and its length."""
        self._context.before_request()
        second, length = self._cursor.state.get(site, (int(points[0].time), 0))
        path = self._folder / site / f"events.out.tfevents.{second:010d}.{self._context.identity}"
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            if file.seek(length if os.fstat(file.fileno()).st_size >= length else 0) == 0:
                file.write(self._encoder.header(points[0].time))
            for point in points:
                file.write(self._events_for(point, path))
            return second, file.tell()

    def _events_for(self, point: Point, path: Path) -> bytes:
        """Returns what the site's file at `path` gets, and writes what belongs in other files."""
        try:
            events = self._encoder.encode([point])
            files = _plugins.read(point.value.read_bytes()).files if point.type == "embedding" else {}
        except Exception as error:
            if isinstance(error, MemoryError) or getattr(error, "errno", None):
                raise
            self._context.report_rejected(point.tag, error)  # Its file is damaged.
            return b""
        if point.type == "hparams":  # TensorBoard's table has a row for each run.
            files = {f"{safe_name(point.tag)}/{path.name}.{point.step}": self._encoder.header(point.time) + events}
            events = b""
        for name, content in files.items():
            _write_in_run(path.parent / name, content)
        return events


def _write_in_run(path: Path, content: bytes) -> None:
    """Doing it twice changes nothing."""
    if path.name == _PROJECTOR_CONFIG and path.exists():  # It lists all of a run's embeddings.
        listed = path.read_bytes()
        content = listed if content in listed else listed + content
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, content)
