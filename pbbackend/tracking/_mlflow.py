"""MLflowReceiver: a run for the server, with a run for each client nested in it."""

import math
import os
import re
import shutil
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pbbackend._util.addresses import with_escaped_password, with_password, without_password
from pbbackend._util.extras import require_installed
from pbbackend.errors import BadValue, Error
from pbbackend.tracking import _checks, _mlflow_client
from pbbackend.tracking._client_process import Call, Rejected, RemoteClient
from pbbackend.tracking._cursor import Cursor, cursor_beside
from pbbackend.tracking._lines import PLUGIN_TYPES, SERVER, SUFFIXES, TYPES, Point, RunState
from pbbackend.tracking._mlflow_client import SQLITE_PREFIX
from pbbackend.tracking._mlflow_runs import RUNNING, Runs
from pbbackend.tracking._names import safe_name
from pbbackend.tracking._receiver import Receiver, Session, SessionContext, as_text, by_site

_MAX_METRICS = 1000  # In one request.
_MAX_PAIRS = 16  # Parameters or tags in one request, which must stay under 1 MB at 12 bytes of JSON a character.
_MAX_VALUE_CHARACTERS = 5000
_FILE_NAME = re.compile(r".+\.[A-Za-z]{1,5}")
_STATUSES = {
    RunState.RUNNING: RUNNING,
    RunState.FINISHED: "FINISHED",
    RunState.FAILED: "FAILED",
    RunState.STOPPED: "KILLED",
    RunState.KILLED: "KILLED",
}

_Row = Sequence[Any]  # A key and a value. A metric also has its time in milliseconds, and its step.


class MLflowReceiver(Receiver):
    """Sends to a tracking server or store from a child process, so this one's MLflow run and settings are untouched.

    `name` is the server's run, by default that of the folder that holds the metrics file. A server that is silent for
    `timeout_s` is reported, and not waited for when the hub closes. Raises ConfigError if MLflow is not installed.
    """

    _types = TYPES - PLUGIN_TYPES

    def __init__(
        self, tracking_uri: str, *, experiment: str = "pbbackend", name: str | None = None, timeout_s: float = 15.0
    ) -> None:
        if not timeout_s > 0:
            raise BadValue(f"timeout_s is {timeout_s!r}, but must be above 0")
        self._uri = _checks.name("tracking_uri", tracking_uri).rstrip("/")
        self._timeout_s = timeout_s
        self._artifact_uri: str | None = None  # Of a new experiment. None leaves the choice to the server.
        if self._uri.startswith(SQLITE_PREFIX):
            database = Path(self._uri.removeprefix(SQLITE_PREFIX)).absolute()
            self._uri = f"{SQLITE_PREFIX}{database}"
            self._timeout_s = math.inf  # Making its tables takes long.
            self._artifact_uri = (database.parent / "mlartifacts").as_uri()  # MLflow would use the working directory.
        self._experiment = _checks.name("experiment", experiment)
        self._name = None if name is None else _checks.name("name", name)
        require_installed("mlflow", extra="mlflow")

    def __repr__(self) -> str:
        return f"MLflowReceiver({re.sub('//[^/]*@', '//', without_password(self._uri))!r})"

    def _uri_for_client(self) -> str:
        """MLflow would send a user with no password as just that, whatever its own variable holds."""
        password = os.environ.get("MLFLOW_TRACKING_PASSWORD")
        if password and self._uri.lower().startswith(("http://", "https://")):
            return with_escaped_password(with_password(self._uri, password))
        return with_escaped_password(self._uri)

    def _session(self, context: SessionContext) -> Session:
        return _MLflowSession(self, context)


class _MLflowSession(Session):
    """Sending again is harmless: MLflow keeps one of two identical metrics, and an artifact replaces its first copy."""

    def __init__(self, receiver: MLflowReceiver, context: SessionContext) -> None:
        self._receiver = receiver
        self._context = context
        self._client = RemoteClient(
            context, tracker="MLflow", module="mlflow", file=_mlflow_client.__file__, prepare=self._make_client
        )
        name = receiver._name or context.path.parent.name
        self._runs = Runs(self._client, experiment=receiver._experiment, name=name, identity=context.identity)

    def _make_client(self, request: Call) -> None:
        uri = self._receiver._uri_for_client()
        try:
            request("connect", uri)
        except Error as error:  # MLflow quotes a URI that it cannot use, which need not look like a URL.
            raise Error(str(error).replace(uri, without_password(uri))) from None

    def cursor_path(self) -> Path:
        destination = f"{self._receiver!r} {self._receiver._experiment}"
        return cursor_beside(self._context.path, self._context.identity, "mlflow", destination)

    def connect(self, cursor: Cursor) -> None:
        self._runs.load(artifact_uri=self._receiver._artifact_uri)
        if not self._runs.statuses:  # The store is a new one, or the runs were deleted.
            cursor.delivered = 0

    def mark_running(self) -> None:
        self._send_to(SERVER, [], time.time())

    def send(self, points: Sequence[Point]) -> None:
        for site, each in by_site(points).items():
            self._send_to(site, each, each[0].time)

    def _send_to(self, site: str, points: list[Point], start_time: float) -> None:
        try:
            run = self._runs.start(site, start_time)
        except Rejected:
            self._runs.find_experiment()
            self._runs.raise_if_deleted(SERVER)
            self._runs.raise_if_deleted(site)
            raise
        self._send_metrics(site, run, [point for point in points if point.type == "scalar"])
        self._send_parameters(site, run, [point for point in points if point.type == "parameter"])
        latest_tags = dict(_pair(point) for point in points if point.type == "tag")
        self._log_in_batches(site, run, "tags", list(latest_tags.items()), _MAX_PAIRS)
        for point in points:
            if point.type not in ("scalar", "parameter", "tag"):
                self._send_artifact(run, point)

    def _log_in_batches(self, site: str, run: str, kind: str, rows: Sequence[_Row], batch_size: int) -> None:
        for start in range(0, len(rows), batch_size):
            batch = rows[start : start + batch_size]
            try:
                self._client.request("log_batch", run, kind, batch)
            except Rejected:
                self._runs.raise_if_deleted(site)
                if kind == "metrics":  # Older stores reject a NaN that they have. Others keep a part of the batch.
                    batch = self._client.request("missing_metrics", run, batch)
                for key in dict.fromkeys(row[0] for row in batch):
                    self._log_all_but_rejected(site, run, kind, [row for row in batch if row[0] == key])

    def _log_all_but_rejected(self, site: str, run: str, kind: str, rows: Sequence[_Row]) -> None:
        try:
            self._client.request("log_batch", run, kind, rows)
        except Rejected as error:
            if len(rows) > 1:
                for half in rows[: len(rows) // 2], rows[len(rows) // 2 :]:
                    self._log_all_but_rejected(site, run, kind, half)
            else:
                self._skip(site, rows[0][0], error)

    def _skip(self, site: str, tag: str, error: Rejected) -> None:
        self._runs.raise_if_deleted(site)  # This also raises if the server rejects every request, which is an outage.
        self._context.report_rejected(tag, error)

    def _send_metrics(self, site: str, run: str, points: list[Point]) -> None:
        names = {tag: safe_name(tag) for tag in {point.tag for point in points}}
        rows = [(names[point.tag], point.value, int(point.time * 1000), point.step) for point in points]
        self._log_in_batches(site, run, "metrics", rows, _MAX_METRICS)

    def _send_parameters(self, site: str, run: str, points: list[Point]) -> None:
        if not points:
            return
        known, new = self._client.request("get_params", run), []
        for key, value in map(_pair, points):
            if key not in known:
                known[key] = value
                new.append((key, value))
            elif known[key] != value:
                message = f"{self._receiver!r} keeps the first value of {key!r}: parameters cannot change"
                self._context.report_once(message)
        self._log_in_batches(site, run, "params", new, _MAX_PAIRS)

    def _send_artifact(self, run: str, point: Point) -> None:
        try:
            folder, _, file = self._artifact_path(run, point).rpartition("/")
            with tempfile.TemporaryDirectory() as temporary:
                local = Path(temporary, file)
                if point.type in SUFFIXES:
                    shutil.copyfile(point.value, local)
                else:
                    local.write_text(as_text(point.value), encoding="utf-8")
                self._client.request("log_artifact", run, str(local), folder or None)
        except Rejected as error:
            self._skip(point.site, point.tag, error)

    def _artifact_path(self, run: str, point: Point) -> str:
        name = safe_name(point.tag)
        if point.type == "text" and _FILE_NAME.fullmatch(name):
            # Asked first, since a server answers the upload with the status of an outage.
            if not self._client.request("is_path_taken", run, name):
                return name
            self._context.report_once(
                f"{self._receiver!r} puts {point.tag!r} under texts/: one path cannot be both a file and a folder"
            )
        suffix = (SUFFIXES | {"text": ".txt", "histogram": ".json"})[point.type]
        return f"{point.type}s/{name}/{point.step}{suffix}"

    def interrupt(self) -> None:
        self._client.interrupt()

    def close(self, state: RunState | None) -> None:
        try:
            if state is not None:
                self._set_statuses(state)
        finally:
            self._client.close()

    def _set_statuses(self, state: RunState) -> None:
        if state is RunState.FAILED and not self._runs.statuses:  # It failed before its first point.
            self.mark_running()
        for site in sorted(self._runs.statuses, key=lambda site: site != SERVER):  # The hub may stop waiting.
            try:
                self._runs.set_status(site, _STATUSES[state])
            except Rejected:
                self._runs.find_experiment()
                if not self._runs.is_deleted(site):
                    raise


def _pair(point: Point) -> tuple[str, str]:
    return safe_name(point.tag), str(point.value)[:_MAX_VALUE_CHARACTERS]
