"""pb_utils.InferenceRequest, both as `execute` is given it and as a model makes it to call another."""

import asyncio
import json
from collections.abc import Iterable, Mapping
from typing import Any

from pbbackend.serving import _tensors
from pbbackend.serving._messages import SEQUENCE_END, SEQUENCE_START, InferRequest
from pbbackend.serving.triton import _bls
from pbbackend.serving.triton._responses import InferenceResponse, checked_parameters, checked_tensors
from pbbackend.serving.triton._sender import InferenceResponseSender
from pbbackend.serving.triton._tensor import Tensor, TritonModelException, as_text

RELEASE_ALL, RELEASE_RESCHEDULE = 1, 2
_RESERVED_PARAMETERS = {"sequence_id", "sequence_start", "sequence_end", "priority", "timeout", "binary_data_output"}


class PreferredMemory:
    """It has no effect, since every tensor is on the CPU."""

    def __init__(self, preferred_memory_type: int, preferred_device_id: int = 0) -> None:
        pass


class InferenceTrace:
    """The server does not trace, so this is what Triton gives while its tracing is off."""

    def get_context(self) -> str | None:
        return None


class InferenceRequest:
    def __init__(
        self,
        request_id: str = "",
        correlation_id: int | str = 0,
        inputs: Iterable[Tensor] = (),
        requested_output_names: Iterable[str] = (),
        model_name: str = "",
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: PreferredMemory | None = None,
        trace: InferenceTrace | None = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(correlation_id, str):
            correlation_id = _whole_number("correlation_id", correlation_id)
        self._id = as_text(request_id)
        self._correlation_id = correlation_id
        self._inputs = checked_tensors(inputs, "inputs")
        self._output_names: Iterable[str] = list(dict.fromkeys(map(as_text, requested_output_names)))
        self._flags = _whole_number("flags", flags)
        self._timeout = _whole_number("timeout", timeout)
        self._parameters = checked_parameters(parameters or {})
        self._release_flags = RELEASE_ALL
        self._sender: InferenceResponseSender | None = None
        version = _whole_number("model_version", model_version)
        self._model = as_text(model_name), "" if version == -1 else str(version)

    @classmethod
    def _received(cls, entry: list[Any], inputs: list[Tensor], sender: InferenceResponseSender) -> "InferenceRequest":
        """`entry` is as `Instance.execute` sends it. The server has checked it."""
        self = cls.__new__(cls)
        _, self._flags, self._correlation_id, self._timeout, _, _, self._id, self._parameters = entry
        self._inputs, self._output_names, self._sender = inputs, sender._output_names, sender
        self._release_flags, self._model = RELEASE_ALL, ("", "")
        return self

    def inputs(self) -> list[Tensor]:
        return list(self._inputs)

    def request_id(self) -> str:
        return self._id

    def correlation_id(self) -> int | str:
        return self._correlation_id

    def requested_output_names(self) -> set[str]:
        return set(self._output_names)

    def parameters(self) -> str:
        """The client's own parameters, as JSON."""
        own = (key for key in self._parameters if key not in _RESERVED_PARAMETERS and not key.startswith("triton_"))
        return json.dumps({key: self._parameters[key] for key in own}, separators=(",", ":"))

    def flags(self) -> int:
        return self._flags

    def set_flags(self, flags: int) -> None:
        self._flags = _whole_number("flags", flags)

    def set_release_flags(self, flags: int) -> None:
        if flags not in (RELEASE_ALL, RELEASE_RESCHEDULE):
            raise TritonModelException(f"flags is {flags!r}, but must be ..._RELEASE_ALL or ..._RELEASE_RESCHEDULE")
        self._release_flags = flags

    def timeout(self) -> int:
        return self._timeout

    def trace(self) -> InferenceTrace:
        return InferenceTrace()

    def is_cancelled(self) -> bool:
        return self._sender is not None and self._sender.is_cancelled()

    def get_response_sender(self) -> InferenceResponseSender:
        if self._sender is None:
            raise TritonModelException("only a request that execute() was given has a response sender")
        return self._sender

    def exec(self, decoupled: bool = False) -> InferenceResponse | _bls.ResponseIterator:
        """Blocks until the model's first response. A failure is a response that `has_error`."""
        call = self._call()
        return _bls.ResponseIterator(call).started() if decoupled else _bls.infer(call)

    def async_exec(self, decoupled: bool = False) -> asyncio.Future[Any]:
        """Like `exec`. The call is made whether or not the result is awaited."""
        loop, call = asyncio.get_running_loop(), self._call()
        return loop.create_task(_bls.start_stream(call) if decoupled else _bls.infer_async(call))

    def _call(self) -> _bls.Call:
        marks = {
            "sequence_id": self._correlation_id,
            "sequence_start": bool(self._flags & SEQUENCE_START),
            "sequence_end": bool(self._flags & SEQUENCE_END),
            "timeout": self._timeout,
        }
        parameters = self._parameters | {key: value for key, value in marks.items() if value}
        inputs = [_tensors.from_array(tensor._name, tensor._array) for tensor in self._inputs]
        request = InferRequest(inputs, list(self._output_names), self._id, parameters)
        return _bls.Call(*self._model, request.pack(), _bls.is_execute_waiting(), _bls.initializing)


def _whole_number(argument: str, value: Any) -> int:
    if not hasattr(value, "__index__"):
        raise TritonModelException(f"{argument} must be a whole number, not {value!r}")
    return int(value)
