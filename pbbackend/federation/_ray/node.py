"""The actor on each node. It owns that node's hub and stubs, and its copies of the data and the global versions."""

import contextlib
import pickle
import threading
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pbbackend.errors import Error, PoolClosed
from pbbackend.federation._executors import PoolPlan
from pbbackend.federation._ray import files, joining, wire
from pbbackend.federation._ray.outbox import Outbox
from pbbackend.federation._ray.scratch import scratch_folder, take_files
from pbbackend.ipc import Arena, _image

_RUNNER = "pbbackend.federation._ray.runner:RemoteRunner"
_SILENCE_S = 2.0


class Node:
    """Ray runs its methods on several threads at once. Each but `greet` returns a packed Reply."""

    def __init__(self, level: str) -> None:
        joining.restore_home()
        self._outbox = Outbox()
        self._owned = contextlib.ExitStack()
        self._hub = self._outbox.make_hub(level).start()
        self._folder = self._owned.enter_context(scratch_folder(self._hub.name))
        self._data = Arena()
        self._root = str(self._folder / "files")
        self._slots: defaultdict[int, Arena] = defaultdict(Arena)
        self._mirrors: defaultdict[int, Arena] = defaultdict(Arena)  # Of the parent's arenas that hold versions.
        self._versions: dict[int, int] = {}  # Which one each mirror holds.
        self._changed = threading.Condition()
        self._is_stopped = False

    def greet(self) -> bytes:
        """What it runs on, and where its copies of users' files would be."""
        return wire.dumps([wire.Platform.here(), self._root])

    def start(self, setup: bytes, stubs: int) -> bytes:
        def start() -> None:
            plan, recipe, bundle = wire.loads(setup)
            bundle = files.Bundle(*bundle)
            args = {"recipe": recipe, "data": self._data, "root": files.install(bundle, Path(self._root))}
            args |= {"import_path": bundle.import_path, "working_folder": bundle.working_folder}
            with self._changed:
                if self._is_stopped:
                    raise PoolClosed("the run is over")
                self._pool = PoolPlan(*plan).launch(_RUNNER, stubs=stubs, hub=self._hub, args=args)
                self._owned.callback(self._pool.abort)
            self._pool.started().result()

        return self._reply(start)

    def load(self, data: memoryview) -> bytes:
        """Takes the data set, and has every stub build the model."""

        def load() -> None:
            _image.fill(self._data, data)
            for warming in [self._pool.begin("warm_up") for _ in self._pool.health().stubs]:
                warming.result()

        return self._reply(load)

    def run(self, order: bytes, weights: memoryview | None) -> tuple[bytes, pickle.PickleBuffer | None]:
        """Runs a task, and returns the slot that it filled. Only the first task of a version brings its `weights`.

        The driver uses a lane again only once it has the reply, so Ray has read the lane's slot by then.
        """
        lane, method, packed, version, outline, timeout_s = wire.loads(order)
        mirror = None if version is None else self._mirror(version, weights)
        slot = None if outline is None else self._slots[lane]
        if slot is not None:
            _image.draw(slot, outline)
        out = self._folder / f"out-{lane}"
        out.mkdir(exist_ok=True)

        def run() -> tuple[bytes, dict[str, bytes]]:
            try:
                result = self._pool.run(method, ([*filter(None, (mirror, slot))], packed, out), timeout_s=timeout_s)
            finally:
                written = take_files(out)  # Also what a failed attempt left, so that the next does not find it.
            return result, written

        reply = self._answer(run)
        is_spent = reply.failure is not None and not self._is_stopped and not self._pool.has_stubs()
        image = None if slot is None or reply.failure else pickle.PickleBuffer(_image.whole(slot))
        return wire.dumps(reply._replace(is_spent=is_spent)), image

    def _mirror(self, version: tuple[int, int], weights: memoryview | None) -> Arena:
        mirror, number = version
        with self._changed:
            if weights is not None:
                _image.fill(self._mirrors[mirror], weights)
                self._versions[mirror] = number
                self._changed.notify_all()
            self._changed.wait_for(lambda: self._versions.get(mirror) == number)
            return self._mirrors[mirror]

    def listen(self) -> bytes:
        """Returns when records have been waiting for a reply to take them, and now and then with none."""
        self._outbox.wait_until_due(_SILENCE_S)
        return self._reply(lambda: None)

    def stop(self) -> bytes:
        with self._changed:
            self._is_stopped = True
        reply = self._reply(self._owned.close)
        self._hub.close(timeout_s=1)
        return reply

    def _reply(self, work: Callable[[], Any]) -> bytes:
        return wire.dumps(self._answer(work))

    def _answer(self, work: Callable[[], Any]) -> wire.Reply:
        """It takes records from the outbox, so it must be sent."""
        value, failure = None, None
        try:
            value = work()
        except Error as error:
            failure = self._as_the_parent_sees(wire.Failure.of(error))
        return wire.Reply(*self._outbox.take(self._hub), value, failure)

    def _as_the_parent_sees(self, failure: wire.Failure) -> wire.Failure:
        details = {
            name: value.replace(self._root, "") if isinstance(value, str) else value
            for name, value in failure.details.items()
        }
        return wire.Failure(failure.kind, failure.message.replace(self._root, ""), details)
