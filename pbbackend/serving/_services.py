"""What a model's stub can ask of the server: to pass a response on, and to call, load or unload another model."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Mapping
from typing import TYPE_CHECKING, Any

from pbbackend.pool.managed import Stub, calling_stub
from pbbackend.serving._errors import RequestError
from pbbackend.serving._messages import InferRequest, InferResult, Reply, pack_result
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

    async def infer(self, name: str, version: str, request: list[Any], is_blocking: bool) -> list[Any] | None:
        """Returns a packed result. `is_blocking` says that the caller's `execute` waits for it."""
        results: asyncio.Queue[InferResult | None] = asyncio.Queue()
        try:
            if self._models.find(name, version).is_decoupled:
                raise RequestError(f"model {name!r} is decoupled, so call it with decoupled=True")
            job = self._submit(name, version, request, lambda result, _: results.put_nowait(result), is_blocking)
        except RequestError as error:
            return pack_result(error)
        try:
            return pack_result(await results.get())
        finally:
            self._end(job)

    async def stream(self, name: str, version: str, request: list[Any], is_blocking: bool) -> AsyncIterator[Any]:
        """Yields packed results."""
        results: asyncio.Queue[tuple[InferResult | None, bool]] = asyncio.Queue()

        def reply(result: InferResult | None, is_final: bool) -> None:
            results.put_nowait((result, is_final))
            if results.qsize() > _MAX_UNREAD and not job.is_paused:
                job.pause()

        try:
            job = self._submit(name, version, request, reply, is_blocking)
        except RequestError as error:
            yield pack_result(error)
            return
        try:
            is_final = False
            while not is_final:
                if job.is_paused and results.empty():
                    job.resume()
                result, is_final = await results.get()
                yield pack_result(result)
        finally:
            self._end(job)

    def _submit(self, name: str, version: str, request: list[Any], reply: Reply, is_blocking: bool) -> Job:
        job = self._models.find(name, version).submit(InferRequest.unpack(request), reply)
        if is_blocking and (caller := self._caller()) is not None and not caller.is_free:
            self._deadlocks.add(job, caller)
        return job

    def _end(self, job: Job) -> None:
        self._deadlocks.remove(job)
        job.cancel()

    async def is_model_ready(self, name: str, version: str) -> bool:
        try:
            return await self._models.find(name, version).is_ready()
        except RequestError:
            return False

    async def load_model(self, name: str, waiter: str | None) -> str | None:
        """Returns why it failed, if it did. `waiter` is the caller's name, if that is still initializing."""
        return await _failure_of(self._models.load(name, waiter=waiter))

    async def unload_model(self, name: str, unload_dependents: bool, waiter: str | None) -> str | None:
        return await _failure_of(self._models.unload(name, unload_dependents, waiter=waiter))


async def _failure_of(work: Awaitable[None]) -> str | None:
    try:
        await work
    except RequestError as error:
        return str(error)
    return None
