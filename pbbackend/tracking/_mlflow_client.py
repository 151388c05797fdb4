"""The program that runs MLflow's client, in a process of its own. `_mlflow_process` starts it by its path.

Standard input is a socket. Each line from it is the JSON of a `Request`, and is answered by the JSON of a `Reply`.
The program imports nothing from pbbackend, and ends as soon as the socket is shut down or its parent is gone.
"""

import contextlib
import gc
import json
import os
import select
import socket
import sys
import threading
from typing import Any, NamedTuple, NoReturn

SQLITE_PREFIX = "sqlite:///"

_PARENT_POLL_MS = 500

# Held while a SQLite store gets its tables, which takes many transactions: an exit between two would break the store.
_exit_lock = threading.Lock()


class Request(NamedTuple):
    method: str  # Of `Client`.
    arguments: list[Any]
    environment: dict[str, str | None]  # The parent's variables that changed since the last request. None unsets one.


class Reply(NamedTuple):
    result: Any
    error: str | None  # The type and message of the exception that the method raised.


class FoundRun(NamedTuple):
    id: str
    status: str
    tags: dict[str, str]


class Client:
    """The calls that a receiver makes, with arguments and results that JSON can hold."""

    def import_mlflow(self, import_path: list[str]) -> None:
        sys.path[:] = import_path
        os.environ["MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT"] = "true"  # Saves a request for each run that ends.
        gc.disable()  # Collections would add a quarter to the time of the import.
        import mlflow

        gc.freeze()
        gc.enable()
        self._mlflow: Any = mlflow

    def connect(self, uri: str) -> None:
        with _exit_lock if uri.startswith(SQLITE_PREFIX) else contextlib.nullcontext():
            self._client = self._mlflow.MlflowClient(tracking_uri=uri)

    def find_experiment(self, name: str) -> str | None:
        found = self._client.get_experiment_by_name(name)
        return None if found is None else str(found.experiment_id)

    def create_experiment(self, name: str, artifact_uri: str | None) -> str:
        return str(self._client.create_experiment(name, artifact_uri))

    def search_runs(self, experiment: str, query: str, page_token: str | None) -> tuple[list[FoundRun], str | None]:
        """Returns one page, and the token of the next."""
        page = self._client.search_runs([experiment], query, page_token=page_token)
        token = page.token.decode() if isinstance(page.token, bytes) else page.token  # A local store gives bytes.
        return [FoundRun(run.info.run_id, run.info.status, run.data.tags) for run in page], token

    def create_run(self, experiment: str, start_ms: int, tags: dict[str, str], name: str) -> str:
        return str(self._client.create_run(experiment, start_ms, tags, name).info.run_id)

    def get_params(self, run: str) -> dict[str, str]:
        return dict(self._client.get_run(run).data.params)

    def log_batch(self, run: str, kind: str, rows: list[list[Any]]) -> None:
        """`kind` is "metrics", with rows of key, value, milliseconds and step, or "params" or "tags", with pairs."""
        entities = self._mlflow.entities
        entity = {"metrics": entities.Metric, "params": entities.Param, "tags": entities.RunTag}[kind]
        self._client.log_batch(run, **{kind: [entity(*row) for row in rows]}, synchronous=True)

    def log_artifact(self, run: str, file: str, folder: str | None) -> None:
        self._client.log_artifact(run, file, folder)

    def finish_run(self, run: str) -> None:
        self._client.set_terminated(run)


def _answer(client: Client, request: Request) -> Reply:
    for name, value in request.environment.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    try:
        return Reply(getattr(client, request.method)(*request.arguments), None)
    except Exception as error:
        return Reply(None, f"{type(error).__name__}: {str(error).strip()}")


def _exit_when_unwanted(connection: socket.socket, parent_pid: int) -> NoReturn:
    """The parent's death alone need not close the socket: a process that it forked may hold a copy."""
    poller = select.poll()
    poller.register(connection, select.POLLRDHUP)
    while os.getppid() == parent_pid and not poller.poll(_PARENT_POLL_MS):
        pass
    with _exit_lock:
        os._exit(0)


def _main() -> None:
    connection, client = socket.socket(fileno=0), Client()
    threading.Thread(target=_exit_when_unwanted, args=(connection, int(sys.argv[1])), daemon=True).start()
    for line in connection.makefile("rb"):
        connection.sendall(json.dumps(_answer(client, Request(*json.loads(line)))).encode() + b"\n")
    os._exit(0)  # Nothing is left to send, and MLflow's exit functions may wait for the network.


if __name__ == "__main__":
    _main()
