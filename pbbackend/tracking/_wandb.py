"""WandBReceiver: one run, in which each site has a section."""

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from pbbackend._util.addresses import hide_in_value, without_password
from pbbackend._util.extras import require_installed
from pbbackend.errors import BadValue
from pbbackend.tracking import _checks, _wandb_client
from pbbackend.tracking._client_process import Call, Rejected, RemoteClient
from pbbackend.tracking._cursor import Cursor, cursor_beside
from pbbackend.tracking._lines import PLUGIN_TYPES, STEPLESS, TYPES, Point, RunState
from pbbackend.tracking._names import safe_name
from pbbackend.tracking._receiver import Receiver, Session, SessionContext
from pbbackend.tracking._wandb_client import KILLED_EXIT_CODE, RunAddress, Started

_PROJECT = re.compile(r"[^/\\#?%:]{1,128}")
_EXIT_CODES = {RunState.FINISHED: 0, RunState.FAILED: 1}
_SESSION_SETTINGS = "mode", "base_url", "entity", "api_key"


class WandBReceiver(Receiver):
    """Sends to a run of its own from a child process, so `wandb.run` is untouched and no login is asked for.

    W&B's files go beside the metrics file. `name` is by default that of the folder that holds the metrics file, and
    `mode` is W&B's own setting. Raises ConfigError if W&B is not installed.
    """

    _types = TYPES - PLUGIN_TYPES - {"tensor", "model"}
    _types_sharing_names = _types - STEPLESS
    _timeout_s = 120.0  # Longer than W&B's own limits, whose errors say more.

    def __init__(
        self, project: str, *, name: str | None = None, mode: Literal["online", "offline"] | None = None
    ) -> None:
        if mode not in (None, "online", "offline"):
            raise BadValue(f'mode is {mode!r}, but must be "online", "offline" or None')
        self._project = _checks.name("project", project)
        if not _PROJECT.fullmatch(project):
            raise BadValue(
                f"W&B refuses the project {hide_in_value(project)!r}: it takes 128 characters, and none of / \\ # ? % :"
            )
        self._name = None if name is None else _checks.name("name", name)
        self._mode = mode
        require_installed("wandb", extra="wandb")

    def __repr__(self) -> str:
        return f"WandBReceiver({self._project!r})"

    def _session(self, context: SessionContext) -> Session:
        return _WandBSession(self, context)


class _WandBSession(Session):
    """A W&B run costs threads and descriptors, so sites share one.

    W&B drops a row whose step is lower than the last. So its step only counts rows, and each series is plotted against
    a key of its own. The cursor holds the count of "rows", the "state" that W&B shows, and a sweep's "trial".
    """

    def __init__(self, receiver: WandBReceiver, context: SessionContext) -> None:
        self._receiver = receiver
        self._context = context
        self._client = RemoteClient(
            context, tracker="W&B", module="wandb", file=_wandb_client.__file__, prepare=self._set_up
        )
        self._mode = receiver._mode
        self._has_run = False  # In the client's process.
        self._sent_of_batch = 0  # A batch that failed is sent again, and W&B would keep both copies of a point.

    def _set_up(self, request: Call) -> None:
        self._has_run = False
        base_url = request("set_up", _settings_of_host() | ({"mode": self._mode} if self._mode else {}))
        # W&B sends its API key in place of this password, and would write the password to a log in the run's folder.
        request("set_base_url", without_password(base_url))

    def cursor_path(self) -> Path:
        self._mode = self._client.request("mode")
        destination = f"{self._mode} {self._receiver._project}"
        return cursor_beside(self._context.path, self._context.identity, "wandb", destination)

    def connect(self, cursor: Cursor) -> None:
        self._cursor = cursor

    def mark_running(self) -> None:
        self._client.start()
        if self._has_run:
            return
        saved, folder = self._cursor.state, self._context.path.parent
        address = saved.get("trial") or RunAddress(None, self._receiver._project, self._context.identity)
        may_be_trial = not saved and getattr(sys.modules.get("wandb"), "run", None) is None
        name = self._receiver._name or folder.name
        started = Started(*self._client.request("start_run", address, name, str(folder), may_be_trial))
        if started.trial is not None:
            saved.update(trial=started.trial, rows=started.rows)
        self._has_run = True
        self._save_state(RunState.RUNNING)

    def _save_state(self, state: RunState) -> None:
        self._context.before_request()  # Once abandoned, the cursor may belong to a replay.
        self._cursor.state["state"] = state
        self._cursor.save()

    def send(self, points: Sequence[Point]) -> None:
        for point in points[self._sent_of_batch :]:
            self.mark_running()
            try:
                self._send_point(point)
            except Rejected as error:
                self._context.report_rejected(point.tag, error)
            self._sent_of_batch += 1
        self._sent_of_batch = 0

    def _send_point(self, point: Point) -> None:
        key = f"{point.site}/{safe_name(point.tag)}"
        if point.step is None:
            self._client.request("set_config", f"tags/{key}" if point.type == "tag" else key, point.value)
            return
        value = str(point.value) if isinstance(point.value, Path) else point.value
        row = self._cursor.state.get("rows", 0)
        self._client.request("log", row, key, point.type, value, point.step, point.time)
        self._cursor.state["rows"] = row + 1

    def interrupt(self) -> None:
        self._client.interrupt()

    def close(self, state: RunState | None) -> None:
        try:
            if state is not None and (self._has_run or self._shows_another_state(state)):
                self.mark_running()
                self._client.request("finish_run", _EXIT_CODES.get(state, KILLED_EXIT_CODE))
                self._save_state(state)
        finally:
            self._client.close()

    def _shows_another_state(self, state: RunState) -> bool:
        """A cursor with no state is from pbbackend 0.1.0, which finished every run, or there is no run yet."""
        return state is not RunState.RUNNING and self._cursor.state.get("state", RunState.FINISHED) != state


def _settings_of_host() -> dict[str, str]:
    """What this process has given to `wandb.setup` or `wandb.login`, which the child cannot read anywhere."""
    if "WANDB_SERVICE" not in os.environ or (setup := getattr(sys.modules.get("wandb"), "setup", None)) is None:
        return {}  # W&B has no session here, and `setup` would start one.
    settings = setup().settings
    return {name: value for name in _SESSION_SETTINGS if (value := getattr(settings, name))}
