"""Business logic scripting: a model calls, loads and unloads other models, through the server."""

import contextvars
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import pbbackend as pb
from pbbackend.serving import _tensors
from pbbackend.serving._errors import RequestError
from pbbackend.serving._messages import unpack_result
from pbbackend.serving._threads import in_thread
from pbbackend.serving.triton._responses import InferenceResponse, TritonError
from pbbackend.serving.triton._tensor import Tensor, TritonModelException, as_text

# A list that is emptied when the call of `execute` ends. Its tasks inherit it, and threads of the model's own do not.
execution: contextvars.ContextVar[list[bool] | None] = contextvars.ContextVar("execution", default=None)
initializing: str | None = None  # The model's name, until it is ready. The worker sets it.


def is_execute_waiting() -> bool:
    """Whether a call made from here keeps the instance busy. The server looks for deadlocks among such calls."""
    return bool(execution.get())


class Call(NamedTuple):
    model_name: str
    model_version: str
    request: list[Any]  # Packed.
    is_blocking: bool
    initializing: str | None


def _response_of(packed: list[Any] | None) -> InferenceResponse:
    result = unpack_result(packed)
    if result is None:
        return InferenceResponse()
    if isinstance(result, RequestError):
        return InferenceResponse(error=TritonError(str(result), result.code))
    tensors = [Tensor._of(tensor.name, _tensors.to_array(tensor)) for tensor in result.outputs]
    return InferenceResponse(tensors, parameters=result.parameters)


def infer(call: Call) -> InferenceResponse:
    return _response_of(pb.parent.call("infer", *call))


async def infer_async(call: Call) -> InferenceResponse:
    return _response_of(await pb.parent.acall("infer", *call))


class ResponseIterator:
    """As in Triton, the last response may have no tensors, and an iterator that has ended can be read again."""

    def __init__(self, call: Call) -> None:
        self._parts = pb.parent.stream("stream", *call)
        self._responses: list[InferenceResponse] = []
        self._position = 0
        self._has_ended = self._is_cancelled = False

    def started(self) -> Self:
        self._receive()
        return self

    def _receive(self) -> None:
        try:
            self._responses.append(_response_of(next(self._parts)))
        except StopIteration:
            self._has_ended = True
            if self._is_cancelled:
                self._responses.append(InferenceResponse(error=TritonError("it was cancelled", TritonError.CANCELLED)))

    def __iter__(self) -> Self:
        if self._has_ended and self._position == len(self._responses):
            self._position = 0
        return self

    def __next__(self) -> InferenceResponse:
        if self._position == len(self._responses) and not self._has_ended:
            self._receive()
        if self._position == len(self._responses):
            raise StopIteration
        self._position += 1
        return self._responses[self._position - 1]

    def cancel(self) -> None:
        self._is_cancelled = True
        self._parts.close()


async def start_stream(call: Call) -> ResponseIterator:
    return await in_thread(ResponseIterator(call).started)


def load_model(model_name: str, config: str = "", files: Mapping[str, bytes] | None = None) -> None:
    if config or files:
        raise TritonModelException(f"{'config' if config else 'files'} is not supported: a model loads from its folder")
    if (failure := pb.parent.call("load_model", as_text(model_name), initializing)) is not None:
        raise TritonModelException(failure)


def unload_model(model_name: str, unload_dependents: bool = False) -> None:
    if (failure := pb.parent.call("unload_model", as_text(model_name), unload_dependents, initializing)) is not None:
        raise TritonModelException(failure)


def is_model_ready(model_name: str, model_version: str = "") -> bool:
    return bool(pb.parent.call("is_model_ready", as_text(model_name), as_text(model_version)))
