"""The actor on each node. It owns that node's hub and stubs, and its copies of the data and of users' files."""

import contextlib
import pickle
import threading
import time
from collections.abc import Callable

from pbbackend._util.deadline import Deadline
from pbbackend.errors import Error, PoolClosed
from pbbackend.federation.executors._base import PoolPlan
from pbbackend.federation.executors.ray import files, joining, wire
from pbbackend.federation.executors.ray.scratch import scratch_folder
from pbbackend.federation.executors.ray.shift import Shift
from pbbackend.ipc import Arena, arena_bytes
from pbbackend.log.outbox import Outbox

_RUNNER = "pbbackend.federation.executors.ray.runner:RemoteRunner"
_RECORDS_WAIT_S = 0.25
_SILENCE_S = 2.0


class Node:
    """Ray runs its methods on several threads at once."""

    def __init__(self, level: str) -> None:
        joining.restore_home()
        self._shift = Shift()
        self._outbox = Outbox(level, on_full=self._shift.hurry)
        self._owned = contextlib.ExitStack()
        self._hub = self._owned.enter_context(self._outbox.hub)
        self._folder = self._owned.enter_context(scratch_folder(self._hub.name))
        self._copies = self._folder / "files"
        self._data = Arena()
        self._lock = threading.Lock()
        self._is_stopping = self._has_stopped = False

    def greet(self) -> bytes:
        """What it runs on, and where its copies of users' files would be."""
        return wire.dumps([wire.Platform.here(), str(self._copies)])

    def start(self, setup: bytes, stubs: int) -> bytes:
        def start() -> None:
            plan, recipe, bundle = wire.loads(setup)
            bundle = files.Bundle(*bundle)
            with self._lock:
                if self._is_stopping:
                    raise PoolClosed("the run is over")
                args = {"recipe": recipe, "data": self._data, "root": files.install(bundle, self._copies)}
                args |= {"import_path": bundle.import_path, "working_folder": bundle.working_folder}
                self._pool = PoolPlan(*plan).launch(_RUNNER, stubs=stubs, hub=self._hub, args=args)
                self._owned.callback(self._pool.abort)
                self._shift.begin(self._pool, self._folder)
            self._pool.started().result()

        return _failure_of(start)

    def load(self, data: arena_bytes.Image) -> bytes:
        """Takes the data set, and has every stub build the model."""

        def load() -> None:
            arena_bytes.fill(self._data, data)
            for warming in [self._pool.begin("warm_up") for _ in self._pool.health().stubs]:
                warming.result()

        return _failure_of(load)

    def give(self, batch: bytes, *weights: arena_bytes.Image) -> None:
        """Takes a Batch, and the weights of each of its versions."""
        self._shift.add(wire.Batch(*wire.loads(batch)), weights)

    def exchange(self, batch: bytes, *weights: arena_bytes.Image) -> tuple[bytes, list[pickle.PickleBuffer | None]]:
        """Like `give`, then waits for news. Returns a Reply, and a slot for each result. Only one runs at a time."""
        self.give(batch, *weights)
        silence, done = Deadline(_SILENCE_S), []
        while not self._has_stopped:
            if (done := self._shift.take(_RECORDS_WAIT_S)) or self._outbox or silence.passed:
                break
        results = [each for each, _ in done]
        is_spent = any(each.failure for each in results) and not self._is_stopping and not self._pool.has_stubs()
        is_last, until_s = self._has_stopped, time.time()
        reply = wire.Reply(results, self._outbox.take(), until_s, is_spent=is_spent, is_last=is_last)
        return wire.dumps(reply), [None if image is None else pickle.PickleBuffer(image) for _, image in done]

    def stop(self) -> None:
        """Ends the stubs and clears up. `exchange` must go on meanwhile, to take the last records."""
        with self._lock:
            self._is_stopping = True
        self._owned.close()
        self._has_stopped = True
        self._shift.hurry()


def _failure_of(work: Callable[[], None]) -> bytes:
    try:
        work()
    except Error as error:
        return wire.dumps(wire.Failure.of(error))
    return wire.dumps(None)
