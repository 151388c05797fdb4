"""Which nodes work for the run, and which gets each call. All of it runs on one event loop, so nothing is locked."""

import asyncio
import contextlib
import time
from collections import Counter, deque
from collections.abc import Coroutine, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from typing import Any, Literal

import ray
from ray.exceptions import ActorUnavailableError, RayError, RayTaskError

from pbbackend.errors import RunError, StubDied
from pbbackend.federation.executors.ray import _messages
from pbbackend.federation.executors.ray._node_client import Allocation, NodeClient, NodeHung, NodeUnusable
from pbbackend.federation.executors.ray._shared_objects import SharedObjects
from pbbackend.ipc import Arena
from pbbackend.log import get_logger

_POLL_NODES_S = 1.0
_PLACEMENT_S = 5.0  # If an actor is not placed by then, another job probably has the CPUs, so a spare node is added.
_MAX_LOSSES_IN_A_ROW = 3
_STOP_TIMEOUT_S = 4.0

log = get_logger("pbbackend.federation")


@dataclass(eq=False)
class _ActiveNode:
    """A node on which the run has asked Ray for an actor."""

    client: NodeClient
    state: Literal["requested", "starting", "ready", "removed"] = "requested"
    requested_at: float = field(default_factory=time.monotonic)
    coroutines: set[asyncio.Task[None]] = field(default_factory=set)

    @property
    def has_room(self) -> bool:
        return self.state == "ready" and self.client.has_room

    @property
    def is_counted(self) -> bool:
        """Whether its stubs count towards those that the run needs."""
        return self.state != "requested" or time.monotonic() < self.requested_at + _PLACEMENT_S


class Cluster:
    def __init__(self, settings: _messages.Settings, setup: bytes) -> None:
        self.stubs = 0  # Of the nodes that are ready.
        self._settings = settings
        self._setup = setup
        self._platform = _messages.Platform.here()
        self._active: dict[str, _ActiveNode] = {}
        self._names: dict[str, str] = {}
        self._losses: Counter[str] = Counter()  # Since the node last finished a task.
        self._unusable: dict[str, _messages.Failure] = {}
        self._stopping: set[asyncio.Task[None]] = set()
        self._unreported: list[tuple[str, str]] = []  # The name of an unusable node, and the cause.
        self._queue: deque[_messages.Call] = deque()
        self._no_nodes_since: float | None = time.monotonic()
        self._failure: _messages.Failure | None = None

    def open(self) -> None:
        self._shared = SharedObjects(self._setup)
        self._watching = asyncio.create_task(self._watch())
        self._watching.add_done_callback(lambda task: task.cancelled() or task.result())
        asyncio.get_running_loop().set_exception_handler(self._fail_unexpectedly)

    def share(self, data: Arena) -> None:
        self._shared.share(data)

    def share_initial(self, initial: Arena) -> None:
        self._shared.initial = initial

    def add(self, calls: Iterable[_messages.Call]) -> None:
        self._queue.extend(calls)
        self._dispatch()

    async def close(self) -> None:
        self._watching.cancel()
        self._fail(RunError("the run is over"))
        for node in list(self._active.values()):
            self._remove(node, gracefully=node.state != "requested")
        await asyncio.gather(*self._stopping)

    # Calls.

    def _dispatch(self) -> None:
        while self._queue and self._failure is not None:
            self._queue.popleft().set_outcome(None, self._failure)
        chosen = set()
        while self._queue and (free := [each for each in self._active.values() if each.has_room]):
            node = min(free, key=lambda node: node.client.load)
            node.client.assign(self._queue.popleft())
            chosen.add(node)
        for node in chosen:
            self._spawn(node, node.client.send())

    def _on_results(self, node: _ActiveNode) -> None:
        self._losses.pop(node.client.allocation.id, None)
        self._dispatch()

    def _fail(self, error: RunError | _messages.Failure) -> None:
        """Fails every call, those to come too, with the first such error."""
        self._failure = self._failure or (_messages.Failure.of(error) if isinstance(error, RunError) else error)
        for node in self._active.values():
            for call in node.client.calls.values():
                call.set_outcome(None, self._failure)
        self._dispatch()

    def _fail_unexpectedly(self, _: object, context: Mapping[str, Any]) -> None:
        error = context.get("exception")
        log.error("the work with Ray has failed: %s", context["message"], exc_info=error)
        self._fail(RunError(f"the work with Ray has failed: {type(error).__name__}: {error}"))

    # Nodes.

    async def _watch(self) -> None:
        address, wait_s = self._settings.address or "127.0.0.1", self._settings.wait_s
        while self._failure is None:
            try:
                nodes = await asyncio.wait_for(asyncio.to_thread(ray.nodes), wait_s)
            except (TimeoutError, RayError):
                self._fail(RunError(f"Ray at {address} has not answered for {wait_s:g} s, which is runtime.wait_s"))
                return
            allocations = [each for info in nodes if info["Alive"] and (each := self._allocation(info))]
            self._add_nodes(allocations)
            self._fail_without_nodes(allocations)
            await asyncio.sleep(_POLL_NODES_S)

    def _allocation(self, info: Mapping[str, Any]) -> Allocation | None:
        """What the run would take of a node in Ray's list, or None if that lacks CPUs or a GPU that is needed."""
        settings, id = self._settings, info["NodeID"]
        cpus, gpus = info["Resources"].get("CPU", 0), info["Resources"].get("GPU", 0)
        if not cpus or (settings.device == "cuda" and not gpus and settings.address):
            return None
        if id not in self._names:
            name = info["NodeName"]
            self._names[id] = f"{name}-{id[:4]}" if name in self._names.values() else name
        gpus = 0 if settings.device == "cpu" else gpus
        stubs = settings.stubs or min(max(int(gpus or cpus // settings.threads), 1), settings.per_round)
        return Allocation(id, self._names[id], stubs, min(stubs * settings.threads, cpus), gpus)

    def _add_nodes(self, allocations: list[Allocation]) -> None:
        """More stubs than clients at a time would only idle, so the other nodes are kept as spares."""
        stubs = sum(node.client.allocation.stubs for node in self._active.values() if node.is_counted)
        for allocation in sorted(allocations, key=lambda each: (self._losses[each.id], -each.stubs, each.name)):
            is_spare = allocation.id not in self._active and allocation.id not in self._unusable
            if is_spare and stubs < self._settings.per_round:
                node = self._active[allocation.id] = _ActiveNode(NodeClient(allocation, self._settings, self._shared))
                self._spawn(node, self._start(node))
                stubs += allocation.stubs

    def _fail_without_nodes(self, allocations: list[Allocation]) -> None:
        if any(node.state != "requested" for node in self._active.values()):
            self._no_nodes_since = None
            return
        self._no_nodes_since = self._no_nodes_since or time.monotonic()
        wait_s = self._settings.wait_s
        if allocations and all(allocation.id in self._unusable for allocation in allocations):
            self._fail(self._unusable[allocations[0].id])
        elif time.monotonic() > self._no_nodes_since + wait_s:
            wanted = "a GPU" if self._settings.device == "cuda" else "free CPUs"
            self._fail(RunError(f"Ray has had no node with {wanted} for {wait_s:g} s, which is runtime.wait_s"))

    async def _start(self, node: _ActiveNode) -> None:
        client, ours = node.client, self._platform
        theirs = await client.platform()
        if node.state == "removed":
            return
        node.state = "starting"
        no_stubs = NodeUnusable(_failure("its stubs have used up their restarts"))
        self._spawn(node, client.serve(partial(self._on_results, node), partial(self._on_node_lost, node, no_stubs)))
        if theirs.pbbackend != ours.pbbackend:
            raise NodeUnusable(_failure(f"it has pbbackend {theirs.pbbackend}, but this machine has {ours.pbbackend}"))
        await client.start()
        if node.state != "starting":
            return
        node.state = "ready"
        self.stubs += client.allocation.stubs
        log.info("node %s joins the run with %d stubs", client.allocation.name, client.allocation.stubs)
        if theirs != ours:
            log.warning(
                "node %s has torch %s on %s, but this machine has torch %s on %s: the same seed may give other bits",
                *(client.allocation.name, theirs.torch, theirs.cpu, ours.torch, ours.cpu),
            )
        self._warn_of_unusable()
        self._dispatch()

    def _spawn(self, node: _ActiveNode, work: Coroutine[Any, Any, None]) -> None:
        """Runs it in the background. If it fails because of the node, the node counts as lost."""

        def ended(task: asyncio.Task[None]) -> None:
            node.coroutines.discard(task)
            if not task.cancelled() and (error := task.exception()) is not None:
                if not isinstance(error, NodeUnusable | NodeHung | RayError):
                    raise error
                self._on_node_lost(node, error)

        node.coroutines.add(task := asyncio.create_task(work))
        task.add_done_callback(ended)

    def _on_node_lost(self, node: _ActiveNode, error: NodeUnusable | NodeHung | RayError) -> None:
        client, state = node.client, node.state
        if state == "removed":
            return
        self._remove(node, gracefully=isinstance(error, NodeUnusable))
        id, name, cause = client.allocation.id, client.allocation.name, _cause(error)
        self._losses[id] += 1
        self._shared.drop_references()
        if state == "ready" and self._failure is None:
            until = datetime.fromtimestamp(client.complete_until_s, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
            log.warning(
                "node %s is lost with %d unfinished tasks: %s. The log has all of its finished tasks, and may lack "
                "what it logged or tracked after %s",
                *(name, len(client.calls), cause, until),
            )
        for call in client.calls.values():
            call.set_outcome(None, _messages.Failure.of(StubDied(f"node {name} is lost")))
        if isinstance(error, NodeUnusable) or self._losses[id] >= _MAX_LOSSES_IN_A_ROW:
            failure = error.failure if isinstance(error, NodeUnusable) else _failure(cause)
            self._unusable[id] = failure._replace(message=f"node {name} cannot be used: {failure.message}")
            self._unreported.append((name, cause))
            self._warn_of_unusable()

    def _warn_of_unusable(self) -> None:
        """Waits until some node works. If none can, the run fails with the cause, and a warning would repeat it."""
        while self.stubs and self._unreported:
            log.warning("node %s is left out of the run: %s", *self._unreported.pop(0))

    def _remove(self, node: _ActiveNode, *, gracefully: bool) -> None:
        """Kills its actor. `gracefully` first lets that send its last log records and remove its files."""

        async def stop() -> None:
            if gracefully:
                with contextlib.suppress(TimeoutError, RayError):
                    await asyncio.wait_for(node.client.stop(), _STOP_TIMEOUT_S)
            for task in node.coroutines:
                task.cancel()
            with contextlib.suppress(RayError):
                node.client.kill()

        self.stubs -= node.client.allocation.stubs if node.state == "ready" else 0
        node.state = "removed"
        del self._active[node.client.allocation.id]
        self._stopping.add(stopping := asyncio.create_task(stop()))
        stopping.add_done_callback(self._stopping.discard)


def _failure(message: str) -> _messages.Failure:
    return _messages.Failure.of(RunError(message))


def _cause(error: NodeUnusable | NodeHung | RayError) -> str:
    if isinstance(error, NodeUnusable):
        return error.failure.message.partition("\n")[0]
    if isinstance(error, NodeHung):
        return str(error)
    if isinstance(error, ActorUnavailableError):
        return "Ray cannot reach it"
    if isinstance(error, RayTaskError):
        return f"{type(error.cause).__name__}: {error.cause}"
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {lines[-1].rstrip('.')}"
