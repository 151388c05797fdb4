"""What a model's stub can ask of the server: to pass a response on, and to call, load or unload another model."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from pbbackend.pool.managed import Stub, calling_stub
from pbbackend.serving._errors import RequestError
from pbbackend.serving._messages import InferRequest, InferResult, pack_result
from pbbackend.serving.scheduler.deadlocks import Deadlocks
from pbbackend.serving.scheduler.instance import Instance
from pbbackend.serving.scheduler.job import Job

if TYPE_CHECKING:
    from pbbackend.serving._models import ModelSet

_MAX_UNREAD = 64  # Of a decoupled model's responses that its caller has not taken, before the model is slowed.


class Services:
    """The `parent` of every model's pool. Its methods run on the server's event loop."""

    def __init__(self, models: ModelSet, by_stub: Mapping[Stub, Instance], deadlocks: Deadlocks) -> None:
        self._models, self._by_stub, self._deadlocks = models, by_stub, deadlocks
        self._calls: dict[Stub | None, set[Job]] = {}

    def _caller(self) -> Instance | None:
        """None while the stub initializes."""
        stub = calling_stub()
        return None if stub is None else self._by_stub.get(stub)

    def respond(self, job_id: int, packed: list[Any] | None, is_final: bool) -> None:
        if (instance := self._caller()) is not None:
            instance.respond(job_id, packed, is_final)

    async def wait_for_room(self, job_id: int, sent_bytes: int) -> None:
        if (instance := self._caller()) is not None:
            await instance.wait_for_room(job_id, sent_bytes)

    async def infer(
        self, name: str, version: str, request: list[Any], is_blocking: bool, waiter: str | None
    ) -> list[Any] | None:
        """Returns a packed result.

        `is_blocking` says that the caller's `execute` waits for it. `waiter` is the caller's name while it initializes.
        """
        results: asyncio.Queue[InferResult | None] = asyncio.Queue()
        try:
            model = await self._models.find_for(waiter, name, version)
            if model.is_decoupled:
                raise RequestError(f"model {name!r} is decoupled, so call it with decoupled=True")
            job = model.submit(InferRequest.unpack(request), lambda result, _: results.put_nowait(result))
        except RequestError as error:
            return pack_result(error)
        with self._open_call(job, is_blocking):
            return pack_result(await results.get())

    async def stream(
        self, name: str, version: str, request: list[Any], is_blocking: bool, waiter: str | None
    ) -> AsyncIterator[Any]:
        """Like `infer`, and yields packed results."""
        results: asyncio.Queue[tuple[InferResult | None, bool]] = asyncio.Queue()

        def reply(result: InferResult | None, is_final: bool) -> None:
            results.put_nowait((result, is_final))
            if results.qsize() > _MAX_UNREAD and not job.is_paused and len(calls) == 1:
                job.pause()

        try:
            job = (await self._models.find_for(waiter, name, version)).submit(InferRequest.unpack(request), reply)
        except RequestError as error:
            yield pack_result(error)
            return
        with self._open_call(job, is_blocking) as calls:
            is_final = False
            while not is_final:
                if job.is_paused and results.empty():
                    job.resume()
                result, is_final = await results.get()
                yield pack_result(result)

    @contextlib.contextmanager
    def _open_call(self, job: Job, is_blocking: bool) -> Iterator[set[Job]]:
        """Yields the caller's open calls. Only a lone one is ever paused, since another may need its instance."""
        stub = calling_stub()
        calls = self._calls.setdefault(stub, set())
        if len(calls) == 1 and (lone := next(iter(calls))).is_paused:
            lone.resume()
        calls.add(job)
        if is_blocking and (caller := self._caller()) is not None and not caller.is_free:
            self._deadlocks.add(job, caller)
        try:
            yield calls
        finally:
            calls.remove(job)
            if not calls:
                del self._calls[stub]
            self._deadlocks.remove(job)
            job.cancel()

    async def is_model_ready(self, name: str, version: str) -> bool:
        try:
            return await self._models.find(name, version).is_ready()
        except RequestError:
            return False

    async def load_model(self, name: str, waiter: str | None) -> str | None:
        """Returns why it failed, if it did."""
        return await _failure_of(self._models.load(name, waiter=waiter))

    async def unload_model(self, name: str, unload_dependents: bool, waiter: str | None) -> str | None:
        return await _failure_of(self._models.unload(name, unload_dependents, waiter=waiter))


async def _failure_of(work: Awaitable[None]) -> str | None:
    try:
        await work
    except RequestError as error:
        return str(error)
    return None
