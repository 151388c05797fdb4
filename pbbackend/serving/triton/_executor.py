"""Runs a batch through a model's `execute`: packed requests in, packed results out."""

import asyncio
import contextlib
import threading
import time
import types
from collections.abc import Coroutine, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import pbbackend as pb
from pbbackend._util.raised import Raised
from pbbackend.serving import _tensors
from pbbackend.serving._errors import ErrorCode, RequestError
from pbbackend.serving._messages import Tensor as WireTensor
from pbbackend.serving._messages import pack_result
from pbbackend.serving._signature import Signature
from pbbackend.serving.triton import _bls
from pbbackend.serving.triton._requests import RELEASE_RESCHEDULE, InferenceRequest
from pbbackend.serving.triton._responses import InferenceResponse
from pbbackend.serving.triton._sender import InferenceResponseSender, Outbox
from pbbackend.serving.triton._tensor import Tensor

_OURS = (f"{Path(__file__).parent}/", f"{Path(asyncio.__file__).parents[1]}/concurrent/")
_MAX_ID_CHARACTERS = 200  # Of a request's id, in each of its log records.

log = pb.get_logger("pbbackend.serving")


class Coroutines:
    """As in Triton, a model's async methods share one loop, which runs between calls too. Others have none."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None

    def start(self, coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            threading.Thread(target=self._run, args=(self._loop,), name="pbbackend-async", daemon=True).start()
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def result_of(self, returned: Any) -> Any:
        return self.start(returned).result() if isinstance(returned, types.CoroutineType) else returned

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        while True:
            with contextlib.suppress(SystemExit, KeyboardInterrupt):  # The task that raised it has it as its result.
                loop.run_forever()


class Executor:
    def __init__(self, model: Any, signature: Signature, outbox: Outbox, coroutines: Coroutines) -> None:
        self.rescheduled: dict[int, InferenceResponseSender] = {}  # A request keeps its sender when it runs again.
        self._model, self._signature, self._outbox, self._coroutines = model, signature, outbox, coroutines

    def run(self, entries: Sequence[list[Any]]) -> list[Any]:
        """Returns the results, as `Instance` takes them, and the seconds before and in `execute`.

        A request whose inputs are malformed does not reach the model.
        """
        began_at = time.monotonic()
        requests, malformed = [], {}
        for index, entry in enumerate(entries):
            try:
                requests.append(self._request_of(entry))
            except RequestError as error:
                malformed[index] = pack_result(error)
        called_at = time.monotonic()
        if len(requests) == 1 and requests[0]._id:  # Records have a request's id only if the batch has no other.
            with pb.context(request_id=requests[0]._id[:_MAX_ID_CHARACTERS]):
                results, returned_at = self._execute(requests)
        else:
            results, returned_at = self._execute(requests) if requests else ([], called_at)
        for index, result in malformed.items():
            results.insert(index, result)
        return [results, called_at - began_at, returned_at - called_at]

    def _request_of(self, entry: list[Any]) -> InferenceRequest:
        job_id, specs, inputs = entry[0], self._signature.inputs, []
        for packed in entry[4]:
            spec = specs.get(packed[0])  # A control input has none.
            array = _tensors.input_array(WireTensor(*packed)) if spec is None else spec.unpack_input(packed)
            inputs.append(Tensor._of(packed[0], array))
        sender = self.rescheduled.pop(job_id, None) if self.rescheduled else None
        sender = sender or InferenceResponseSender(self._outbox, job_id, entry[5] or self._signature.outputs)
        return InferenceRequest._received(entry, inputs, sender)

    def _execute(self, requests: list[InferenceRequest]) -> tuple[list[Any], float]:
        _bls.execution.set(execution := [True])
        try:
            returned = self._model.execute(requests.copy())
            if type(returned) is types.CoroutineType:
                returned = self._await(returned, requests, execution)
        except (Exception, SystemExit) as error:
            return self._fail(requests, self._report(error)), time.monotonic()
        finally:
            execution.clear()
        returned_at = time.monotonic()
        if (fault := self._check(returned, requests)) is not None:
            return self._fail(requests, fault), returned_at
        return list(map(self._result_of, requests, returned or [None] * len(requests))), returned_at

    def _await(self, coroutine: Any, requests: list[InferenceRequest], execution: list[bool]) -> Any:
        """A decoupled model's coroutine is left running, and the instance takes the next batch."""
        if not self._outbox.is_decoupled:
            return self._coroutines.result_of(coroutine)

        async def run() -> None:
            try:
                returned = await coroutine
            except (Exception, SystemExit) as error:
                self._fail(requests, self._report(error))
            else:
                if (fault := self._check(returned, requests)) is not None:
                    self._fail(requests, fault)

        execution.clear()
        self._coroutines.start(run())
        return None

    def _check(self, returned: Any, requests: list[InferenceRequest]) -> list[Any] | None:
        """A packed error, if `execute` must not return this."""
        fault = self._fault_of(returned, requests)
        return None if fault is None else self._outbox.failure(f"execute() of {self._outbox.title} {fault}")

    def _fault_of(self, returned: Any, requests: list[InferenceRequest]) -> str | None:
        if returned is None:
            return None
        if self._outbox.is_decoupled:
            return f"returned {type(returned).__name__}, but a decoupled model must return None"
        wanted = "not one InferenceResponse for each request"
        if not isinstance(returned, (list, tuple)):
            return f"returned {type(returned).__name__}, {wanted}"
        if len(returned) != len(requests):
            return f"returned a list of {len(returned)}, {wanted}"
        for request, response in zip(requests, returned, strict=True):
            if response is None:
                continue
            if not isinstance(response, InferenceResponse):
                return f"returned a list that holds {type(response).__name__}, {wanted}"
            if request._release_flags == RELEASE_RESCHEDULE:
                return "returned a response for a request that it rescheduled, where it must return None"
        return None

    def _result_of(self, request: InferenceRequest, response: InferenceResponse | None) -> Any:
        sender = request.get_response_sender()
        if response is not None and not sender._has_responded:
            sender._is_closed = True
            return sender._pack(response)
        if response is not None:
            self._outbox.failure(f"{self._outbox.title} returned a response for a request that it had already answered")
        elif request._release_flags == RELEASE_RESCHEDULE and not sender._is_closed:
            self.rescheduled[sender._job_id] = sender
            return True
        return None

    def _report(self, error: BaseException) -> list[Any] | None:
        log.error("execute() raised", exc_info=error)
        raised = Raised.of(error, ours=_OURS)
        raised = raised._replace(file=Path(raised.file).name)  # Clients must not learn the server's paths.
        return pack_result(RequestError(f"{self._outbox.title} raised {raised}", ErrorCode.INTERNAL))

    def _fail(self, requests: list[InferenceRequest], packed: list[Any] | None) -> list[Any]:
        """Where a sender may have been used, the error goes the same way, so that it comes after the responses."""
        results: list[Any] = []
        for sender in (request.get_response_sender() for request in requests):
            if is_sent := self._outbox.is_decoupled or sender._has_responded:
                sender._fail(packed)
            sender._is_closed = True
            results.append(None if is_sent else packed)
        return results
