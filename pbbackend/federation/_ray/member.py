"""The driver's end of one node: its actor, and the tasks that it has. It runs on the cluster's loop."""

import asyncio
import math
import pickle
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from pbbackend.errors import RunError
from pbbackend.federation._ray import wire
from pbbackend.federation._ray.inbox import Inbox
from pbbackend.federation._ray.node import Node
from pbbackend.ipc import Arena, _image
from pbbackend.log import _process, _text

_LEAST_PATIENCE_S = 30

_NodeActor: Any = ray.remote(Node)


class Place(NamedTuple):
    """A node of the cluster, and what the run takes of it."""

    id: str
    name: str
    stubs: int
    cpus: float
    gpus: float


class Shipment(NamedTuple):
    """A global version in Ray's object store."""

    mirror: int  # Numbers the parent's arena that holds it.
    number: int
    reference: Any


def put(arena: Arena) -> Any:
    return ray.put(pickle.PickleBuffer(_image.whole(arena)))


class Refused(Exception):
    """The node cannot do this run's work, and would do no better on another try."""

    def __init__(self, failure: wire.Failure) -> None:
        self.failure = failure


class Silent(Exception):
    pass


class Member:
    def __init__(self, place: Place, settings: wire.Settings) -> None:
        self.place = place
        self.jobs: dict[int, wire.Job] = {}  # By lane.
        self.inbox = Inbox(place.name, _process.route)
        self._settings = settings
        # A second task for each stub is at hand when the first ends, and need not cross the network then.
        self._free_lanes = list(reversed(range(2 * place.stubs)))
        self._versions: dict[int, int] = {}
        self._actor = _NodeActor.options(
            num_cpus=place.cpus,
            num_gpus=place.gpus,
            max_concurrency=len(self._free_lanes) + 2,  # And `listen` and `stop`.
            scheduling_strategy=NodeAffinitySchedulingStrategy(place.id, soft=False),
        ).remote(settings.level)

    async def greet(self) -> wire.Platform:
        """Returns once Ray has placed the actor."""
        platform, root = wire.loads(await self._actor.greet.remote())
        self.inbox.root = _text.encode(root)
        return wire.Platform(*platform)

    async def start(self, setup: Any, data: asyncio.Future[Any]) -> None:
        """Returns once its stubs have the data and the model. `listen` must be running, or they may wait to log."""
        await self._ask(self._actor.start.remote(setup, self.place.stubs))
        await self._ask(self._actor.load.remote(await asyncio.shield(data)))

    async def _ask(self, call: Any) -> None:
        reply = await self._receive(await call)
        if reply.failure is not None:
            raise Refused(wire.Failure(*reply.failure))

    @property
    def has_room(self) -> bool:
        return bool(self._free_lanes)

    @property
    def load(self) -> float:
        return len(self.jobs) / self.place.stubs

    def send(self, job: wire.Job, shipment: Shipment | None) -> tuple[int, Any]:
        """Returns what `finish` takes."""
        lane = self._free_lanes.pop()
        self.jobs[lane] = job
        version = weights = None
        if shipment is not None:
            version = shipment.mirror, shipment.number
            if self._versions.get(shipment.mirror) != shipment.number:
                self._versions[shipment.mirror], weights = shipment.number, shipment.reference
        outline = job.slot and _image.outline(job.slot)
        order = wire.dumps([lane, job.method, job.packed, version, outline, job.timeout_s])
        return lane, self._actor.run.remote(order, weights)

    async def finish(self, lane: int, call: Any) -> None:
        packed, image = await call
        reply, job = await self._receive(packed), self.jobs[lane]
        if reply.is_spent:
            raise Refused(wire.Failure.of(RunError("its stubs have used up their restarts")))
        result = None
        if reply.failure is None and not job.outcome.done():  # Otherwise the slot may be another attempt's by now.
            result, files = reply.value
            _save(files, self._settings.out)
            if job.slot is not None:
                _image.fill(job.slot, memoryview(image))
        del self.jobs[lane]
        self._free_lanes.append(lane)
        job.end(result, reply.failure)

    async def listen(self) -> None:
        """Raises Silent for an actor that hangs on a live node, which Ray does not notice."""
        patience_s = math.ceil(max(self._settings.wait_s, _LEAST_PATIENCE_S))
        while True:
            answer = asyncio.ensure_future(self._actor.listen.remote())
            try:
                for _ in range(patience_s):  # By the second, so that a stall of this loop is not held against it.
                    if (await asyncio.wait([answer], timeout=1))[0]:
                        break
                else:
                    raise Silent(f"it has not answered for {patience_s} s")
                await self._receive(answer.result())
            finally:
                answer.cancel()

    async def stop(self) -> None:
        await self._receive(await self._actor.stop.remote())

    def dismiss(self) -> None:
        ray.kill(self._actor)
        self.inbox.close()

    async def _receive(self, packed: bytes) -> wire.Reply:
        await self.inbox.receive(reply := wire.Reply(*wire.loads(packed)))
        return reply


def _save(files: dict[str, bytes], out: Path) -> None:
    for name, content in files.items():
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_bytes(content)
