"""WandBReceiver: one run, in which each site has a section."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pbbackend._util.extras import require
from pbbackend.errors import BadValue
from pbbackend.tracking import _checks
from pbbackend.tracking._cursor import cursor_beside
from pbbackend.tracking._lines import TYPES, Point
from pbbackend.tracking._names import safe_name
from pbbackend.tracking._receiver import Receiver, Session, SessionContext

# By default W&B would also record the host's console output, source code and machine statistics.
_SETTINGS = {
    "console": "off",
    "silent": True,
    "disable_git": True,
    "save_code": False,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}


class WandBReceiver(Receiver):
    """Sends to a run of its own, without touching `wandb.run`. W&B's files go beside the metrics file.

    `name` is by default that of the folder that holds the metrics file, and `mode` that of WANDB_MODE. Raises
    ConfigError if W&B is not installed.
    """

    _types = TYPES - {"tensor", "model"}
    _timeout_s = 120.0  # Longer than W&B's own limits, whose errors say more.

    def __init__(
        self, project: str, *, name: str | None = None, mode: Literal["online", "offline"] | None = None
    ) -> None:
        if mode not in (None, "online", "offline"):
            raise BadValue(f'mode is {mode!r}, but must be "online", "offline" or None')
        self._project = _checks.name("project", project)
        self._name = None if name is None else _checks.name("name", name)
        self._mode = mode
        self._wandb = require("wandb", extra="wandb")
        try:
            self._wandb.Settings(project=project)
        except self._wandb.errors.UsageError as error:
            raise BadValue(f"W&B refuses the project: {error}") from None

    def __repr__(self) -> str:
        return f"WandBReceiver({self._project!r})"

    def _mode_now(self) -> str:
        return self._mode or os.environ.get("WANDB_MODE") or "online"

    def _cursor_path(self, metrics: Path, identity: str) -> Path:
        return cursor_beside(metrics, identity, "wandb", f"{self._mode_now()} {self._project}")

    def _session(self, context: SessionContext) -> Session:
        return _WandBSession(self, context)


class _WandBSession(Session):
    """A W&B run costs threads and descriptors, so sites share one.

    W&B drops a row whose step is lower than the last. So its step only counts rows, and each series is plotted against
    a key of its own.
    """

    def __init__(self, receiver: WandBReceiver, context: SessionContext) -> None:
        self._receiver = receiver
        self._context = context
        self._wandb = receiver._wandb
        self._run: Any = None
        self._defined: set[str] = set()
        self._sent_of_batch = 0  # A batch that failed is sent again, and W&B would keep both copies of a point.

    def _start(self) -> Any:
        receiver, folder = self._receiver, self._context.path.parent
        return self._wandb.init(
            project=receiver._project,
            name=receiver._name or folder.name,
            id=self._context.identity,
            dir=folder,
            mode=receiver._mode,
            resume=None if receiver._mode_now() == "offline" else "allow",  # Offline, it causes a warning.
            reinit="create_new",
            settings=self._wandb.Settings(**_SETTINGS),
        )

    def send(self, points: Sequence[Point]) -> None:
        if points and self._run is None:
            self._run = self._start()
        for point in points[self._sent_of_batch :]:
            self._context.before_request()
            self._send_point(point)
            self._sent_of_batch += 1
        self._sent_of_batch = 0

    def _send_point(self, point: Point) -> None:
        key = f"{point.site}/{safe_name(point.tag)}"
        if point.step is None:
            self._run.config.update({f"tags/{key}" if point.type == "tag" else key: point.value}, allow_val_change=True)
            return
        axis = f"steps/{key}"
        if key not in self._defined:
            self._run.define_metric(axis, hidden=True)
            self._run.define_metric(key, step_metric=axis)
            self._defined.add(key)
        state = self._context.cursor.state
        row = state.get("rows", 0)
        self._run.log({key: self._value(point), axis: point.step, "_timestamp": point.time}, step=row, commit=True)
        state["rows"] = row + 1

    def _value(self, point: Point) -> object:
        if point.type == "image":
            from PIL import Image

            with Image.open(point.value) as image:
                return self._wandb.Image(image.copy())
        if point.type == "histogram":
            return self._wandb.Histogram(np_histogram=(point.value["counts"], point.value["edges"]))
        return point.value

    def close(self, *, is_complete: bool) -> None:
        if self._run is not None:
            self._run.finish()
