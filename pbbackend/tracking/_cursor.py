"""How far one receiver has got through one metrics file."""

import json
from pathlib import Path
from typing import Any

from pbbackend._core import native
from pbbackend._util.whole_files import write_whole
from pbbackend.errors import DataError, HubError
from pbbackend.tracking._names import digest


def cursors_folder(metrics: Path) -> Path:
    return metrics.with_name(f"{metrics.name.removesuffix('.jsonl')}.cursors")


def cursor_beside(metrics: Path, identity: str, tracker: str, destination: str) -> Path:
    return cursors_folder(metrics) / f"{tracker}-{digest(destination)}-{identity}.json"


class Cursor:
    """Locked by one process until `close`, so that two never deliver the same points."""

    def __init__(self, path: Path) -> None:
        self._path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = path.with_suffix(".lock")
        lock.touch()
        self._claim = native.Claim(lock)
        self.delivered = 0  # How many of the points that pass the PointFilter.
        self.state: dict[str, Any] = {}  # For the receiver's own use. It is saved together with `delivered`.
        try:
            if not self._claim.take(0):
                raise HubError("a run or a replay is already sending these points")
            self._load()
        except BaseException:
            self.close()
            raise

    def _load(self) -> None:
        try:
            saved = json.loads(self._path.read_bytes())
            self.delivered, self.state = int(saved["delivered"]), dict(saved["state"])
        except FileNotFoundError:
            pass
        except (ValueError, TypeError, KeyError):
            raise DataError(f"{self._path} is damaged: delete it to send every point again") from None

    def save(self) -> None:
        write_whole(self._path, json.dumps({"delivered": self.delivered, "state": self.state}).encode())

    def close(self) -> None:
        self._claim.close()
