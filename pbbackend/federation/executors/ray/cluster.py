"""Which nodes work for the run, and which gets each task. All of it runs on one event loop, so nothing is locked."""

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
from pbbackend.federation.executors.ray import wire
from pbbackend.federation.executors.ray.member import Member, Place, Refused, Silent
from pbbackend.federation.executors.ray.store import Store
from pbbackend.ipc import Arena
from pbbackend.log import get_logger

_LOOK_S = 1.0
_PLACING_S = 5.0  # After that, the node's CPUs are taken to be another job's, and a spare node is asked too.
_LOSSES_IN_A_ROW = 3
_LEAVING_S = 4.0

log = get_logger("pbbackend.federation")


@dataclass(eq=False)
class _Hired:
    member: Member
    state: Literal["asked", "starting", "ready", "gone"] = "asked"
    asked_at: float = field(default_factory=time.monotonic)
    work: set[asyncio.Task[None]] = field(default_factory=set)

    @property
    def has_room(self) -> bool:
        return self.state == "ready" and self.member.has_room

    @property
    def is_counted(self) -> bool:
        return self.state != "asked" or time.monotonic() < self.asked_at + _PLACING_S


class Cluster:
    def __init__(self, settings: wire.Settings, setup: bytes) -> None:
        self.stubs = 0  # Of the nodes that are ready.
        self._settings = settings
        self._setup = setup
        self._platform = wire.Platform.here()
        self._hired: dict[str, _Hired] = {}
        self._names: dict[str, str] = {}
        self._losses: Counter[str] = Counter()  # Since the node last finished a task.
        self._refusals: dict[str, wire.Failure] = {}
        self._leaving: set[asyncio.Task[None]] = set()
        self._untold: list[tuple[str, str]] = []
        self._queue: deque[wire.Job] = deque()
        self._alone_since: float | None = time.monotonic()
        self._failure: wire.Failure | None = None

    def open(self) -> None:
        self._store = Store(self._setup)
        self._watching = asyncio.create_task(self._watch())
        self._watching.add_done_callback(lambda task: task.cancelled() or task.result())
        asyncio.get_running_loop().set_exception_handler(self._fail_unexpectedly)

    def share(self, data: Arena) -> None:
        self._store.share(data)

    def add(self, jobs: Iterable[wire.Job]) -> None:
        self._queue.extend(jobs)
        self._dispatch()

    async def close(self) -> None:
        self._watching.cancel()
        self._fail(RunError("the run is over"))
        for hired in list(self._hired.values()):
            self._dismiss(hired, gently=hired.state != "asked")
        await asyncio.gather(*self._leaving)

    # Tasks.

    def _dispatch(self) -> None:
        while self._queue and self._failure is not None:
            self._queue.popleft().end(None, self._failure)
        chosen = set()
        while self._queue and (free := [each for each in self._hired.values() if each.has_room]):
            hired = min(free, key=lambda hired: hired.member.load)
            hired.member.assign(self._queue.popleft())
            chosen.add(hired)
        for hired in chosen:
            self._begin(hired, hired.member.send())

    def _on_results(self, hired: _Hired) -> None:
        self._losses.pop(hired.member.place.id, None)
        self._dispatch()

    def _fail(self, error: RunError | wire.Failure) -> None:
        """The run cannot go on: every task gets this for an answer."""
        self._failure = self._failure or (wire.Failure.of(error) if isinstance(error, RunError) else error)
        for hired in self._hired.values():
            for job in hired.member.jobs.values():
                job.end(None, self._failure)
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
            places = [place for node in nodes if node["Alive"] and (place := self._place(node))]
            self._hire(places)
            self._check_alone(places)
            await asyncio.sleep(_LOOK_S)

    def _place(self, node: Mapping[str, Any]) -> Place | None:
        settings, id = self._settings, node["NodeID"]
        cpus, gpus = node["Resources"].get("CPU", 0), node["Resources"].get("GPU", 0)
        if not cpus or (settings.device == "cuda" and not gpus and settings.address):
            return None
        if id not in self._names:
            name = node["NodeName"]
            self._names[id] = f"{name}-{id[:4]}" if name in self._names.values() else name
        stubs = settings.stubs or min(max(int(cpus // settings.threads), 1), settings.per_round)
        return Place(id, self._names[id], stubs, min(stubs * settings.threads, cpus), gpus * (settings.device != "cpu"))

    def _hire(self, places: list[Place]) -> None:
        """More stubs than clients at a time would only idle, so the other nodes are kept as spares."""
        stubs = sum(hired.member.place.stubs for hired in self._hired.values() if hired.is_counted)
        for place in sorted(places, key=lambda place: (self._losses[place.id], -place.stubs, place.name)):
            if stubs < self._settings.per_round and place.id not in self._hired and place.id not in self._refusals:
                hired = self._hired[place.id] = _Hired(Member(place, self._settings, self._store))
                self._begin(hired, self._start(hired))
                stubs += place.stubs

    def _check_alone(self, places: list[Place]) -> None:
        if any(hired.state != "asked" for hired in self._hired.values()):
            self._alone_since = None
            return
        self._alone_since = self._alone_since or time.monotonic()
        wait_s = self._settings.wait_s
        if places and all(place.id in self._refusals for place in places):
            self._fail(self._refusals[places[0].id])
        elif time.monotonic() > self._alone_since + wait_s:
            wanted = "a GPU" if self._settings.device == "cuda" else "free CPUs"
            self._fail(RunError(f"Ray has had no node with {wanted} for {wait_s:g} s, which is runtime.wait_s"))

    async def _start(self, hired: _Hired) -> None:
        member, ours = hired.member, self._platform
        theirs = await member.greet()
        if hired.state == "gone":
            return
        hired.state = "starting"
        spent = Refused(_failure("its stubs have used up their restarts"))
        self._begin(hired, member.serve(partial(self._on_results, hired), partial(self._lose, hired, spent)))
        if theirs.pbbackend != ours.pbbackend:
            raise Refused(_failure(f"it has pbbackend {theirs.pbbackend}, but this machine has {ours.pbbackend}"))
        await member.start()
        if hired.state != "starting":
            return
        hired.state = "ready"
        self.stubs += member.place.stubs
        log.info("node %s joins the run with %d stubs", member.place.name, member.place.stubs)
        if theirs != ours:
            log.warning(
                "node %s has torch %s on %s, but this machine has torch %s on %s: the same seed may give other bits",
                *(member.place.name, theirs.torch, theirs.cpu, ours.torch, ours.cpu),
            )
        self._tell_of_refusals()
        self._dispatch()

    def _begin(self, hired: _Hired, work: Coroutine[Any, Any, None]) -> None:
        def ended(task: asyncio.Task[None]) -> None:
            hired.work.discard(task)
            if not task.cancelled() and (error := task.exception()) is not None:
                if not isinstance(error, Refused | Silent | RayError):
                    raise error
                self._lose(hired, error)

        hired.work.add(task := asyncio.create_task(work))
        task.add_done_callback(ended)

    def _lose(self, hired: _Hired, error: Refused | Silent | RayError) -> None:
        member, state = hired.member, hired.state
        if state == "gone":
            return
        self._dismiss(hired, gently=isinstance(error, Refused))
        id, name, cause = member.place.id, member.place.name, _cause(error)
        self._losses[id] += 1
        self._store.forget()
        if state == "ready" and self._failure is None:
            until = datetime.fromtimestamp(member.complete_until_s, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
            log.warning(
                "node %s is lost with %d unfinished tasks: %s. The log has all of its finished tasks, and may lack "
                "what it logged or tracked after %s",
                *(name, len(member.jobs), cause, until),
            )
        for job in member.jobs.values():
            job.end(None, wire.Failure.of(StubDied(f"node {name} is lost")))
        if isinstance(error, Refused) or self._losses[id] >= _LOSSES_IN_A_ROW:
            failure = error.failure if isinstance(error, Refused) else _failure(cause)
            self._refusals[id] = failure._replace(message=f"node {name} cannot be used: {failure.message}")
            self._untold.append((name, cause))
            self._tell_of_refusals()

    def _tell_of_refusals(self) -> None:
        """Only while some node works. If none can, the run ends with the cause, told once."""
        while self.stubs and self._untold:
            log.warning("node %s is left out of the run: %s", *self._untold.pop(0))

    def _dismiss(self, hired: _Hired, *, gently: bool) -> None:
        """`gently` lets it send its last records and clear up."""

        async def leave() -> None:
            if gently:
                with contextlib.suppress(TimeoutError, RayError):
                    await asyncio.wait_for(hired.member.stop(), _LEAVING_S)
            for task in hired.work:
                task.cancel()
            with contextlib.suppress(RayError):
                hired.member.dismiss()

        self.stubs -= hired.member.place.stubs if hired.state == "ready" else 0
        hired.state = "gone"
        del self._hired[hired.member.place.id]
        self._leaving.add(leaving := asyncio.create_task(leave()))
        leaving.add_done_callback(self._leaving.discard)


def _failure(message: str) -> wire.Failure:
    return wire.Failure.of(RunError(message))


def _cause(error: Refused | Silent | RayError) -> str:
    if isinstance(error, Refused):
        return error.failure.message.partition("\n")[0]
    if isinstance(error, Silent):
        return str(error)
    if isinstance(error, ActorUnavailableError):
        return "Ray cannot reach it"
    if isinstance(error, RayTaskError):
        return f"{type(error.cause).__name__}: {error.cause}"
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {lines[-1].rstrip('.')}"
