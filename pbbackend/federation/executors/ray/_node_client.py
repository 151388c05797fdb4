"""The driver's handle on one node: its actor, and its unfinished calls. It runs on the cluster's event loop."""

import asyncio
import contextlib
import itertools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from pbbackend._util.text import to_utf8
from pbbackend.federation.executors.ray import _connection, _messages
from pbbackend.federation.executors.ray._node_actor import NodeActor
from pbbackend.federation.executors.ray._shared_objects import SharedObjects
from pbbackend.ipc import Arena, arena_bytes
from pbbackend.log import outbox
from pbbackend.log.routing import process_route

_MIN_TIMEOUT_S = 30
_IDLE_S = 0.25
_QUEUED_WORK_S = 0.1  # Kept queued for each stub, but at least one task, and at most MAX_TASKS_PER_STUB in all.

_RemoteNodeActor: Any = ray.remote(NodeActor)


class Allocation(NamedTuple):
    """A node of the cluster, and what the run takes of it."""

    id: str
    name: str
    stubs: int
    cpus: float
    gpus: float


class NodeUnusable(Exception):
    """The node cannot do this run's work, and would do no better on another try."""

    def __init__(self, failure: _messages.Failure) -> None:
        self.failure = failure


class NodeHung(Exception):
    """The actor hangs on a live node, which Ray does not notice."""


class NodeClient:
    def __init__(self, allocation: Allocation, settings: _messages.Settings, shared: SharedObjects) -> None:
        self.allocation = allocation
        self.calls: dict[int, _messages.Call] = {}  # By the index of the node's slot that each uses.
        self.complete_until_s = 0.0  # Every record from before then has been passed on.
        self._settings = settings
        self._shared = shared
        self._root = ""  # The folder with the node's copies of users' files.
        self._task_s = math.inf  # A moving average.
        self._versions: dict[int, int] = {}  # The version last sent for each arena.
        self._requests: list[_messages.Request] = []
        self._new_versions: list[tuple[tuple[int, int], Any]] = []  # Not sent yet, each with its weights.
        self._is_starting_or_stopping = True
        self._wake: asyncio.Event | None = None  # Exists while `serve` is idle.
        self._has_stopped = asyncio.Event()
        self._actor = _RemoteNodeActor.options(
            num_cpus=allocation.cpus,
            num_gpus=allocation.gpus,
            max_concurrency=4,
            # The run's own Ray has the driver's variables, and so can use a worker that it has started beforehand.
            runtime_env={"env_vars": _connection.INLINE_OBJECT_LIMITS} if settings.address else None,
            scheduling_strategy=NodeAffinitySchedulingStrategy(allocation.id, soft=False),
        ).remote(settings.level)

    async def platform(self) -> _messages.Platform:
        """Returns once Ray has placed the actor."""
        platform, self._root = _messages.loads(await self._actor.platform.remote())
        return _messages.Platform(*platform)

    async def start(self) -> None:
        """Returns once its stubs have the data and the model. Without `serve`, they could block on a full log."""
        await self._raise_if_failed(self._actor.start.remote(self._shared.setup(), self.allocation.stubs))
        await self._raise_if_failed(self._actor.load.remote(await self._shared.data()))
        self._is_starting_or_stopping = False

    async def _raise_if_failed(self, call: Any) -> None:
        if (failure := _messages.loads(await call)) is not None:
            raise NodeUnusable(_messages.Failure(*failure).with_user_paths(self._root))

    @property
    def load(self) -> float:
        return len(self.calls) / self.allocation.stubs

    @property
    def has_room(self) -> bool:
        return self.load < min(2 + _QUEUED_WORK_S // self._task_s, _messages.MAX_TASKS_PER_STUB)

    def assign(self, call: _messages.Call) -> None:
        """Queues the call for the next `send`."""
        slot_index = next(index for index in itertools.count() if index not in self.calls)
        self.calls[slot_index] = call
        version = None
        if call.version is not None:
            version = self._shared.index_of(call.version[1]), call.version[0]
            self._send_once(version, call.version[1])
        initial = None if version is None else self._shared.initial
        if initial is not None:
            self._send_once(_messages.INITIAL, initial)
        outline = None if call.slot is None else arena_bytes.outline(call.slot)
        self._requests.append(
            _messages.Request(
                slot_index, call.method, call.packed, version, initial is not None, outline, call.timeout_s
            )
        )

    def _send_once(self, version: tuple[int, int], arena: Arena) -> None:
        arena_index, number = version
        if self._versions.get(arena_index) != number:
            self._versions[arena_index] = number
            self._new_versions.append((version, self._shared.version(number, arena)))

    async def send(self) -> None:
        if self._wake is not None:
            self._wake.set()
        elif self._requests:
            await self._actor.submit.remote(*self._take_batch())

    def _take_batch(self) -> list[Any]:
        requests, new_versions, self._requests, self._new_versions = self._requests, self._new_versions, [], []
        batch = _messages.RequestBatch(requests, [version for version, _ in new_versions])
        return [_messages.dumps(batch), *(weights for _, weights in new_versions)]

    async def serve(self, on_results: Callable[[], None], on_out_of_restarts: Callable[[], None]) -> None:
        """Takes the node's results and records until it has stopped."""
        while not self._has_stopped.is_set():
            if not self.calls and not self._is_starting_or_stopping:
                # The next requests will come soon, and waiting for them saves a call through Ray.
                self._wake = asyncio.Event()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_IDLE_S):
                        await self._wake.wait()
                self._wake = None
            packed, images = await self._answer_to(self._actor.exchange.remote(*self._take_batch()))
            reply = _messages.ResponseBatch(*_messages.loads(packed))
            outbox.deliver(reply.records, process_route, node=self.allocation.name, root=to_utf8(self._root))
            self.complete_until_s = reply.until_s
            for response, image in zip(reply.responses, images, strict=True):
                self._finish(_messages.Response(*response), image)
            del images
            if reply.is_last:
                self._has_stopped.set()
            elif reply.is_out_of_restarts:
                on_out_of_restarts()
            elif reply.responses:
                on_results()

    async def _answer_to(self, call: Any) -> Any:
        timeout_s = math.ceil(max(self._settings.wait_s, _MIN_TIMEOUT_S))
        answer = asyncio.wrap_future(call.future())
        try:
            for _ in range(timeout_s):  # A second at a time, so that a stall of this event loop counts as one only.
                if (await asyncio.wait([answer], timeout=1))[0]:
                    return answer.result()
            raise NodeHung(f"it has not answered for {timeout_s} s")
        finally:
            answer.cancel()

    def _finish(self, response: _messages.Response, image: Any) -> None:
        call = self.calls[response.slot_index]
        # If the call already has an outcome, another attempt may be using its slot.
        if response.failure is None and not call.outcome.done():
            _save(response.files, self._settings.out)
            if call.slot is not None:
                arena_bytes.fill(call.slot, memoryview(image))
        if call.method in ("train", _messages.SUM):
            self._task_s = response.seconds if math.isinf(self._task_s) else 0.8 * self._task_s + 0.2 * response.seconds
        del self.calls[response.slot_index]
        call.set_outcome(
            response.result, response.failure and _messages.Failure(*response.failure).with_user_paths(self._root)
        )

    async def stop(self) -> None:
        self._is_starting_or_stopping = True
        await self.send()
        await self._actor.stop.remote()
        await self._has_stopped.wait()

    def kill(self) -> None:
        ray.kill(self._actor)


def _save(files: dict[str, bytes], out: Path) -> None:
    for name, content in files.items():
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_bytes(content)
