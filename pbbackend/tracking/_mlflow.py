"""MLflowReceiver: a run for the server, with a run for each client nested in it."""

import math
import re
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pbbackend._util.extras import require_installed
from pbbackend.errors import BadValue
from pbbackend.tracking import _checks
from pbbackend.tracking._cursor import cursor_beside
from pbbackend.tracking._lines import SERVER, SUFFIXES, Point
from pbbackend.tracking._mlflow_client import SQLITE_PREFIX, FoundRun
from pbbackend.tracking._mlflow_process import ClientProcess
from pbbackend.tracking._names import safe_name
from pbbackend.tracking._receiver import Receiver, Session, SessionContext, as_text, by_site

_MAX_METRICS = 1000  # In one request.
_MAX_PAIRS = 16  # Parameters or tags in one request, which must stay under 1 MB at 12 bytes of JSON a character.
_MAX_VALUE_CHARACTERS = 5000
_SOURCE_TAG, _SITE_TAG = "pbbackend.source", "pbbackend.site"
_FILE_NAME = re.compile(r".+\.[A-Za-z]{1,5}")


class MLflowReceiver(Receiver):
    """Sends to a tracking server or store from a child process, so this one's MLflow run and settings are untouched.

    `name` is the server's run, by default that of the folder that holds the metrics file. A server that is silent for
    `timeout_s` is reported, and not waited for when the hub closes. Raises ConfigError if MLflow is not installed.
    """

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
        return f"MLflowReceiver({re.sub('//[^/]*@', '//', self._uri)!r})"

    def _cursor_path(self, metrics: Path, identity: str) -> Path:
        return cursor_beside(metrics, identity, "mlflow", f"{self!r} {self._experiment}")

    def _session(self, context: SessionContext) -> Session:
        return _MLflowSession(self, context)


class _MLflowSession(Session):
    """Sending again is harmless: runs are found by their tags, and MLflow keeps one of two identical metrics."""

    def __init__(self, receiver: MLflowReceiver, context: SessionContext) -> None:
        self._receiver = receiver
        self._context = context
        self._name = receiver._name or context.path.parent.name
        self._process: ClientProcess | None = None
        self._has_imported = self._has_client = False  # In that process.
        self._experiment = ""
        self._runs: dict[str, str] = {}  # From a site to the id of its run.
        self._unfinished: set[str] = set()
        self._may_have_missed_a_run = False

    def _request(self, method: str, *arguments: object) -> Any:
        """Starts the process first, if there is none or it has died. An outage of the server does not end it."""
        if self._process is None or self._process.has_ended():
            self._end_process()
            self._process = ClientProcess()
        if not self._has_imported:
            self._context.before_local_work()
            self._process.request("import_mlflow", [each for each in sys.path if isinstance(each, str)])
            self._has_imported = True
        if not self._has_client:
            self._context.before_request()
            self._process.request("connect", self._receiver._uri)
            self._has_client = True
        self._context.before_request()
        return self._process.request(method, *arguments)

    def _end_process(self) -> None:
        process, self._process = self._process, None
        self._has_imported = self._has_client = False
        if process is not None:
            process.close()

    def connect(self) -> None:
        name = self._receiver._experiment
        found = self._request("find_experiment", name)
        self._experiment = found or self._request("create_experiment", name, self._receiver._artifact_uri)
        self._find_runs()
        if not self._runs:  # The store is a new one, or the runs were deleted.
            self._context.cursor.delivered = 0

    def _find_runs(self) -> None:
        query, token = f"tags.`{_SOURCE_TAG}` = '{self._context.identity}'", None
        while True:
            page, token = self._request("search_runs", self._experiment, query, token)
            runs = [FoundRun(*each) for each in page]
            self._runs |= {run.tags.get(_SITE_TAG, ""): run.id for run in runs}
            self._unfinished |= {run.id for run in runs if run.status == "RUNNING"}
            if not token:
                break
        self._may_have_missed_a_run = False

    def _run_of(self, site: str, time: float) -> str:
        if self._may_have_missed_a_run:
            self._find_runs()
        if site not in self._runs:
            tags, name = {_SOURCE_TAG: self._context.identity, _SITE_TAG: site}, self._name
            if site != SERVER:
                tags["mlflow.parentRunId"], name = self._run_of(SERVER, time), f"{name}-{site}"
            self._may_have_missed_a_run = True  # The server may make it and fail to answer.
            self._runs[site] = self._request("create_run", self._experiment, int(time * 1000), tags, name)
            self._may_have_missed_a_run = False
        self._unfinished.add(self._runs[site])
        return self._runs[site]

    def send(self, points: Sequence[Point]) -> None:
        for site, each in by_site(points).items():
            run = self._run_of(site, each[0].time)
            self._send_metrics(run, [point for point in each if point.type == "scalar"])
            self._send_parameters(run, [point for point in each if point.type == "parameter"])
            self._send_tags(run, [point for point in each if point.type == "tag"])
            for point in each:
                if point.type not in ("scalar", "parameter", "tag"):
                    self._send_artifact(run, point)

    def _log_in_batches(self, run: str, kind: str, rows: Sequence[tuple[object, ...]], batch_size: int) -> None:
        for start in range(0, len(rows), batch_size):
            self._request("log_batch", run, kind, rows[start : start + batch_size])

    def _send_metrics(self, run: str, points: list[Point]) -> None:
        names = {tag: safe_name(tag) for tag in {point.tag for point in points}}
        rows = [(names[point.tag], point.value, int(point.time * 1000), point.step) for point in points]
        self._log_in_batches(run, "metrics", rows, _MAX_METRICS)

    def _send_tags(self, run: str, points: list[Point]) -> None:
        latest = dict(map(_pair, points))
        self._log_in_batches(run, "tags", list(latest.items()), _MAX_PAIRS)

    def _send_parameters(self, run: str, points: list[Point]) -> None:
        if not points:
            return
        known, new = self._request("get_params", run), []
        for key, value in map(_pair, points):
            if key not in known:
                known[key] = value
                new.append((key, value))
            elif known[key] != value:
                message = f"{self._receiver!r} keeps the first value of {key!r}: parameters cannot change"
                self._context.report_once(message)
        self._log_in_batches(run, "params", new, _MAX_PAIRS)

    def _send_artifact(self, run: str, point: Point) -> None:
        name = safe_name(point.tag)
        if point.type == "text" and _FILE_NAME.fullmatch(name):
            path = name
        else:
            suffix = (SUFFIXES | {"text": ".txt", "histogram": ".json"})[point.type]
            path = f"{point.type}s/{name}/{point.step}{suffix}"
        folder, _, file = path.rpartition("/")
        with tempfile.TemporaryDirectory() as temporary:
            local = Path(temporary, file)
            if point.type in SUFFIXES:
                shutil.copyfile(point.value, local)
            else:
                local.write_text(as_text(point.value), encoding="utf-8")
            self._request("log_artifact", run, str(local), folder or None)

    def interrupt(self) -> None:
        if (process := self._process) is not None:
            process.interrupt()

    def close(self, *, is_complete: bool) -> None:
        try:
            for run in sorted(self._unfinished) if is_complete else ():
                self._request("finish_run", run)
        finally:
            self._end_process()


def _pair(point: Point) -> tuple[str, str]:
    return safe_name(point.tag), str(point.value)[:_MAX_VALUE_CHARACTERS]
