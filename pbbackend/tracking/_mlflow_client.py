"""The requests that an MLflowReceiver makes. `_client_main` runs them, in a process of their own."""

import contextlib
import errno
import fcntl
import os
import re
import sys
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

SQLITE_PREFIX = "sqlite:///"

_REJECTING_CODES = "INVALID_PARAMETER_VALUE", "BAD_REQUEST"
_REJECTING_STATUSES = 400, 413, 414, 415, 422
_REJECTING_ERRNOS = errno.EEXIST, errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG, errno.EFBIG
_STATUS_IN_MESSAGE = re.compile(r"failed with error code (\d+) != ")  # MLflow keeps a proxy's status nowhere else.


class FoundExperiment(NamedTuple):
    id: str
    is_deleted: bool


class FoundRun(NamedTuple):
    id: str
    status: str
    tags: dict[str, str]


class Client:
    def __init__(self) -> None:
        # Held while a SQLite store gets its tables, which takes many transactions: an exit between two would break it.
        self._exit_lock = threading.Lock()

    def is_rejection(self, error: BaseException | None) -> bool:
        if error is None:
            return False
        found = _STATUS_IN_MESSAGE.search(str(error))
        status = int(found[1]) if found else getattr(getattr(error, "response", None), "status_code", None)
        return (
            status in _REJECTING_STATUSES
            or getattr(error, "error_code", None) in _REJECTING_CODES
            or getattr(error, "errno", None) in _REJECTING_ERRNOS
            or self.is_rejection(error.__context__)  # A store of files wraps the OSError.
        )

    def wait_before_exit(self) -> None:
        self._exit_lock.acquire()

    def close(self) -> None:
        """Nothing is buffered."""

    def connect(self, uri: str) -> None:
        os.environ["MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT"] = "true"  # Saves a request for each run that ends.
        self._mlflow: Any = sys.modules["mlflow"]
        with self._alone_with(uri) if uri.startswith(SQLITE_PREFIX) else contextlib.nullcontext():
            self._client = self._mlflow.MlflowClient(tracking_uri=uri)

    @contextlib.contextmanager
    def _alone_with(self, uri: str) -> Iterator[None]:
        """Runs that start together, as a sweep's do, would each make the store's tables."""
        folder = os.path.dirname(uri.removeprefix(SQLITE_PREFIX))
        os.makedirs(folder, exist_ok=True)
        fd = os.open(folder, os.O_RDONLY)  # Closing a descriptor of the file itself would drop SQLite's locks.
        try:
            with contextlib.suppress(OSError):  # NFS locks no folder.
                fcntl.flock(fd, fcntl.LOCK_EX)
            with self._exit_lock:
                yield
        finally:
            os.close(fd)

    def find_experiment(self, name: str) -> FoundExperiment | None:
        found = self._client.get_experiment_by_name(name)
        return None if found is None else FoundExperiment(str(found.experiment_id), found.lifecycle_stage == "deleted")

    def create_experiment(self, name: str, artifact_uri: str | None) -> str:
        """Another run may have just created it."""
        try:
            return str(self._client.create_experiment(name, artifact_uri))
        except self._mlflow.exceptions.MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS" or (found := self.find_experiment(name)) is None:
                raise
            return found.id

    def search_runs(self, experiment: str, query: str, page_token: str | None) -> tuple[list[FoundRun], str | None]:
        """Returns one page, and the token of the next."""
        page = self._client.search_runs([experiment], query, page_token=page_token)
        token = page.token.decode() if isinstance(page.token, bytes) else page.token  # A local store gives bytes.
        return [FoundRun(run.info.run_id, run.info.status, run.data.tags) for run in page], token

    def create_run(self, experiment: str, start_ms: int, tags: dict[str, str], name: str) -> str:
        return str(self._client.create_run(experiment, start_ms, tags, name).info.run_id)

    def is_deleted(self, run: str) -> bool:
        return bool(self._client.get_run(run).info.lifecycle_stage == "deleted")

    def get_params(self, run: str) -> dict[str, str]:
        return dict(self._client.get_run(run).data.params)

    def log_batch(self, run: str, kind: str, rows: list[list[Any]]) -> None:
        """`kind` is "metrics", with rows of key, value, milliseconds and step, or "params" or "tags", with pairs."""
        entities = self._mlflow.entities
        entity = {"metrics": entities.Metric, "params": entities.Param, "tags": entities.RunTag}[kind]
        self._client.log_batch(run, **{kind: [entity(*row) for row in rows]}, synchronous=True)

    def missing_metrics(self, run: str, rows: list[list[Any]]) -> list[list[Any]]:
        """Those of the rows for `log_batch` that the run does not have, each once."""
        keys = {row[0] for row in rows} & self._client.get_run(run).data.metrics.keys()
        history = (each for key in keys for each in self._client.get_metric_history(run, key))
        stored = {_comparable(each.key, each.value, each.timestamp, each.step) for each in history}
        return list({found: row for row in rows if (found := _comparable(*row)) not in stored}.values())

    def is_path_taken(self, run: str, path: str) -> bool:
        """Whether the artifact's path is that of a folder, or leads through a file."""
        folder = ""
        for part in path.split("/"):
            is_folder = {each.path: each.is_dir for each in self._client.list_artifacts(run, folder or None)}
            folder = f"{folder}/{part}" if folder else part
            if folder not in is_folder:
                return False
            if not is_folder[folder]:
                return folder != path
        return True

    def log_artifact(self, run: str, file: str, folder: str | None) -> None:
        self._client.log_artifact(run, file, folder)

    def set_status(self, run: str, status: str) -> None:
        if status == "RUNNING":
            self._client.update_run(run, status)
        else:
            self._client.set_terminated(run, status)


def _comparable(key: str, value: float, milliseconds: int, step: int) -> tuple[object, ...]:
    """NaN is not equal to itself, and a database holds an infinity as the largest float."""
    return key, repr(min(max(float(value), -sys.float_info.max), sys.float_info.max)), milliseconds, step
