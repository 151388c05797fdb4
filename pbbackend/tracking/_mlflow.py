"""MLflowReceiver: a run for the server, with a run for each client nested in it."""

import contextlib
import logging
import math
import random
import re
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from pbbackend._util.extras import require
from pbbackend.errors import BadValue
from pbbackend.tracking import _checks
from pbbackend.tracking._cursor import cursor_beside
from pbbackend.tracking._lines import SERVER, SUFFIXES, Point
from pbbackend.tracking._names import safe_name
from pbbackend.tracking._receiver import Job, Receiver, Session, as_text, by_site

_MAX_METRICS = 1000  # In one request.
_MAX_PAIRS = 16  # Parameters or tags in one request, which must stay under 1 MB at 12 bytes of JSON a character.
_MAX_VALUE_CHARACTERS = 5000
_SOURCE_TAG, _SITE_TAG = "pbbackend.source", "pbbackend.site"
_FILE_NAME = re.compile(r".+\.[A-Za-z]{1,5}")
_SQLITE = "sqlite:///"
_MODULES_THAT_DRAW = (
    "mlflow.store.tracking.sqlalchemy_store",
    "mlflow.telemetry.client",
    "mlflow.utils.request_utils",
    "mlflow.utils.rest_utils",
    "urllib3.util.retry",
)


class MLflowReceiver(Receiver):
    """Sends to a tracking server or store, without touching this process's active run or tracking URI.

    `name` is the server's run, by default that of the folder that holds the metrics file. A server that is silent for
    `timeout_s` is reported, and not waited for when the hub closes. Raises ConfigError if MLflow is not installed.
    """

    def __init__(
        self, tracking_uri: str, *, experiment: str = "pbbackend", name: str | None = None, timeout_s: float = 15.0
    ) -> None:
        if not timeout_s > 0:
            raise BadValue(f"timeout_s is {timeout_s!r}, but must be above 0")
        self._uri = _checks.name("tracking_uri", tracking_uri).rstrip("/")
        if self._uri.startswith(_SQLITE):
            self._uri = _SQLITE + str(Path(self._uri.removeprefix(_SQLITE)).absolute())
        self._experiment = _checks.name("experiment", experiment)
        self._name = None if name is None else _checks.name("name", name)
        self._timeout_s = math.inf if self._uri.startswith(_SQLITE) else timeout_s  # Making its tables takes long.
        self._mlflow = require("mlflow", extra="mlflow")

    def __repr__(self) -> str:
        return f"MLflowReceiver({re.sub('//[^/]*@', '//', self._uri)!r})"

    def _cursor_path(self, metrics: Path, identity: str) -> Path:
        return cursor_beside(metrics, identity, "mlflow", f"{self!r} {self._experiment}")

    def _open(self, job: Job) -> Session:
        return _Runs(self, job)


class _Runs:
    """Sending again is harmless: runs are found by their tags, and MLflow keeps one of two identical metrics."""

    def __init__(self, receiver: MLflowReceiver, job: Job) -> None:
        self._receiver = receiver
        self._job = job
        self._entities = receiver._mlflow.entities
        self._name = receiver._name or job.path.parent.name
        self._client = self._call(receiver._mlflow.MlflowClient, tracking_uri=receiver._uri)
        # Ending a server's run prints two links on standard output. MLflow's own switch is for the whole process.
        with contextlib.suppress(AttributeError):
            self._client._tracking_client._log_url = lambda run: None
        self._experiment = self._find_experiment()
        self._runs: dict[str, str] = {}
        self._running: set[str] = set()
        self._find_runs()
        if not self._runs:  # The store is a new one, or the runs were deleted.
            job.cursor.delivered = 0

    def _call(self, request: Callable[..., Any], *args: object, **keywords: object) -> Any:
        self._job.progress()
        _divert_draws()
        # The first warns at each retry, and an outage gets one warning. The second tells of making a store's tables.
        with _muted("urllib3.connectionpool", logging.WARNING), _muted("mlflow.store.db.utils", logging.INFO):
            return request(*args, **keywords)

    def _find_experiment(self) -> str:
        uri, name = self._receiver._uri, self._receiver._experiment
        if (found := self._call(self._client.get_experiment_by_name, name)) is not None:
            return str(found.experiment_id)
        # By default a local store keeps artifacts under whatever the working directory is.
        artifacts = Path(uri.removeprefix(_SQLITE)).with_name("mlartifacts") if uri.startswith(_SQLITE) else None
        return str(self._call(self._client.create_experiment, name, artifacts and artifacts.as_uri()))

    def _find_runs(self) -> None:
        query, token = f"tags.`{_SOURCE_TAG}` = '{self._job.identity}'", None
        while True:
            page = self._call(self._client.search_runs, [self._experiment], query, page_token=token)
            self._runs |= {run.data.tags.get(_SITE_TAG): run.info.run_id for run in page}
            self._running |= {run.info.run_id for run in page if run.info.status == "RUNNING"}
            if not (token := page.token):
                break
        self._may_have_missed_a_run = False

    def _run_of(self, site: str, time: float) -> str:
        if self._may_have_missed_a_run:
            self._find_runs()
        if site not in self._runs:
            tags, name = {_SOURCE_TAG: self._job.identity, _SITE_TAG: site}, self._name
            if site != SERVER:
                tags["mlflow.parentRunId"], name = self._run_of(SERVER, time), f"{name}-{site}"
            self._may_have_missed_a_run = True  # The server may make it and fail to answer.
            run = self._call(self._client.create_run, self._experiment, int(time * 1000), tags, name)
            self._runs[site], self._may_have_missed_a_run = run.info.run_id, False
        self._running.add(self._runs[site])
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

    def _log(self, run: str, kind: str, entities: list[Any], most: int) -> None:
        for start in range(0, len(entities), most):
            self._call(self._client.log_batch, run, **{kind: entities[start : start + most]}, synchronous=True)

    def _send_metrics(self, run: str, points: list[Point]) -> None:
        names = {tag: safe_name(tag) for tag in {point.tag for point in points}}
        metrics = [
            self._entities.Metric(names[each.tag], each.value, int(each.time * 1000), each.step) for each in points
        ]
        self._log(run, "metrics", metrics, _MAX_METRICS)

    def _send_tags(self, run: str, points: list[Point]) -> None:
        latest = dict(map(_pair, points))
        self._log(run, "tags", [self._entities.RunTag(*pair) for pair in latest.items()], _MAX_PAIRS)

    def _send_parameters(self, run: str, points: list[Point]) -> None:
        if not points:
            return
        known = dict(self._call(self._client.get_run, run).data.params)
        fresh = []
        for key, value in map(_pair, points):
            if key not in known:
                known[key] = value
                fresh.append(self._entities.Param(key, value))
            elif known[key] != value:
                self._job.report_once(f"{self._receiver!r} keeps the first value of {key!r}: parameters cannot change")
        self._log(run, "params", fresh, _MAX_PAIRS)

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
            self._call(self._client.log_artifact, run, str(local), folder or None)

    def close(self, *, is_complete: bool) -> None:
        for run in sorted(self._running) if is_complete else ():
            self._call(self._client.set_terminated, run)


def _pair(point: Point) -> tuple[str, str]:
    return safe_name(point.tag), str(point.value)[:_MAX_VALUE_CHARACTERS]


def _divert_draws() -> None:
    """Gives MLflow's retries and telemetry another source of chance than the global generator of `random`.

    A run seeds that one for users' code on another thread, so an outage would change the weights. MLflow's own switch
    for the jitter is for the whole process, and would take it from the host's requests too.
    """
    for name in _MODULES_THAT_DRAW:  # Some are loaded on first use.
        if getattr(module := sys.modules.get(name), "random", None) is random:
            vars(module)["random"] = random.SystemRandom()


@contextlib.contextmanager
def _muted(name: str, up_to_level: int) -> Iterator[None]:
    """Only on this thread, since the host may use the same logger."""
    logger, thread = logging.getLogger(name), threading.get_ident()

    def passes(record: logging.LogRecord) -> bool:
        return record.thread != thread or record.levelno > up_to_level

    logger.addFilter(passes)
    try:
        yield
    finally:
        logger.removeFilter(passes)
