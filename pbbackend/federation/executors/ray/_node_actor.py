"""The actor on each node. It owns that node's hub and stubs, and its copies of the data and of users' files."""

import contextlib
import pickle
import threading
import time
from collections.abc import Callable

from pbbackend._util.deadline import Deadline
from pbbackend.errors import Error, PoolClosed
from pbbackend.federation.executors._base import PoolSettings
from pbbackend.federation.executors.ray import _connection, _files, _messages
from pbbackend.federation.executors.ray._call_queue import CallQueue
from pbbackend.federation.executors.ray._scratch import scratch_folder
from pbbackend.ipc import Arena, arena_bytes
from pbbackend.log.outbox import Outbox

_RUNNER = "pbbackend.federation.executors.ray._runner:RemoteRunner"
_RECORDS_WAIT_S = 0.25
_HEARTBEAT_S = 2.0  # `exchange` returns at least this often, so that the driver can tell a hung actor.


class NodeActor:
    """Ray runs its methods on several threads at once."""

    def __init__(self, level: str) -> None:
        _connection.restore_home()
        self._queue = CallQueue()
        self._outbox = Outbox(level, on_full=self._queue.wake)
        self._owned = contextlib.ExitStack()
        self._hub = self._owned.enter_context(self._outbox.hub)
        self._folder = self._owned.enter_context(scratch_folder(self._hub.name))
        self._copies = self._folder / "files"
        self._data = Arena()
        self._lock = threading.Lock()
        self._is_stopping = self._has_stopped = False

    def platform(self) -> bytes:
        """What it runs on, and where its copies of users' files would be."""
        return _messages.dumps([_messages.Platform.here(), str(self._copies)])

    def start(self, setup: bytes, stubs: int) -> bytes:
        """Installs users' files and starts the stubs. Like `load`, it returns a packed Failure or a packed None."""

        def start() -> None:
            pool_settings, runner_args, bundle = _messages.loads(setup)
            bundle = _files.Bundle(*bundle)
            with self._lock:
                if self._is_stopping:
                    raise PoolClosed("the run is over")
                args = {"runner_args": runner_args, "data": self._data, "root": _files.install(bundle, self._copies)}
                args |= {"import_path": bundle.import_path, "working_folder": bundle.working_folder}
                args["initial"] = self._queue.initial
                self._pool = PoolSettings(*pool_settings).launch(_RUNNER, stubs=stubs, hub=self._hub, args=args)
                self._owned.callback(self._pool.abort)
                self._queue.begin(self._pool, self._folder)
            self._pool.started().result()

        return _failure_of(start)

    def load(self, data: arena_bytes.Image) -> bytes:
        """Takes the data set, and has every stub build the model."""

        def load() -> None:
            arena_bytes.fill(self._data, data)
            for warming in [self._pool.begin("warm_up") for _ in self._pool.health().stubs]:
                warming.result()

        return _failure_of(load)

    def submit(self, batch: bytes, *weights: arena_bytes.Image) -> None:
        """Takes a RequestBatch, and the weights of each of its versions."""
        self._queue.add(_messages.RequestBatch(*_messages.loads(batch)), weights)

    def exchange(self, batch: bytes, *weights: arena_bytes.Image) -> tuple[bytes, list[pickle.PickleBuffer | None]]:
        """Like `submit`, then waits for responses or log records. Only one runs at a time.

        Returns a ResponseBatch, and the bytes of each response's slot.
        """
        self.submit(batch, *weights)
        heartbeat, done = Deadline(_HEARTBEAT_S), []
        while not self._has_stopped:
            if (done := self._queue.take(_RECORDS_WAIT_S)) or self._outbox or heartbeat.passed:
                break
        responses = [each for each, _ in done]
        has_failure = any(each.failure for each in responses)
        is_out_of_restarts = has_failure and not self._is_stopping and not self._pool.has_stubs()
        is_last, until_s = self._has_stopped, time.time()
        reply = _messages.ResponseBatch(
            responses, self._outbox.take(), until_s, is_out_of_restarts=is_out_of_restarts, is_last=is_last
        )
        return _messages.dumps(reply), [None if image is None else pickle.PickleBuffer(image) for _, image in done]

    def stop(self) -> None:
        """Ends the stubs and removes the files. Calls to `exchange` must go on meanwhile, for the last records."""
        with self._lock:
            self._is_stopping = True
        self._owned.close()
        self._has_stopped = True
        self._queue.wake()


def _failure_of(work: Callable[[], None]) -> bytes:
    try:
        work()
    except Error as error:
        return _messages.dumps(_messages.Failure.of(error))
    return _messages.dumps(None)
