"""pb_utils' requests, responses and errors."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from pbbackend.serving._errors import ErrorCode
from pbbackend.serving.triton._tensor import Tensor, TritonModelException

_RESERVED_PARAMETERS = {"sequence_id", "sequence_start", "sequence_end", "priority", "timeout", "binary_data_output"}


class Unsupported(TritonModelException):
    """The model used a feature of Triton's that is not supported."""


def refuse_bls(*_: object, **__: object) -> NoReturn:
    raise Unsupported("BLS (business logic scripting) is not supported: a model cannot call, load or unload another")


class TritonError:
    UNKNOWN, INTERNAL, NOT_FOUND, INVALID_ARG, UNAVAILABLE, UNSUPPORTED, ALREADY_EXISTS, CANCELLED, *_ = ErrorCode

    def __init__(self, message: str, code: int = ErrorCode.INTERNAL) -> None:
        self._message = str(message)
        self._code = ErrorCode(code)

    def message(self) -> str:
        return self._message

    def code(self) -> int:
        return self._code


class PreferredMemory:
    """Only BLS uses it. It exists so that such a model reaches the error that says BLS is not supported."""

    def __init__(self, *_: object, **__: object) -> None:
        pass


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
        preferred_memory: object = None,
        trace: object = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        self._id = request_id
        self._correlation_id = correlation_id
        self._inputs = list(inputs)
        self._output_names = list(requested_output_names)
        self._flags = flags
        self._timeout = timeout
        self._parameters = parameters or {}

    def inputs(self) -> list[Tensor]:
        return list(self._inputs)

    def request_id(self) -> str:
        return self._id

    def correlation_id(self) -> int | str:
        return self._correlation_id

    def requested_output_names(self) -> list[str]:
        return list(self._output_names)

    def parameters(self) -> str:
        """The client's own parameters, as JSON."""
        return json.dumps({key: value for key, value in self._parameters.items() if key not in _RESERVED_PARAMETERS})

    def flags(self) -> int:
        return self._flags

    def set_flags(self, flags: int) -> None:
        self._flags = flags

    def timeout(self) -> int:
        return self._timeout

    def is_cancelled(self) -> bool:
        return False

    def trace(self) -> NoReturn:
        raise Unsupported("tracing, and the BLS calls that pass a trace on, are not supported")

    def get_response_sender(self) -> NoReturn:
        raise Unsupported("decoupled responses are not supported: execute() must return one response for each request")

    exec = async_exec = refuse_bls


class InferenceResponse:
    def __init__(
        self,
        output_tensors: Iterable[Tensor] = (),
        error: TritonError | str | None = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        self._tensors = list(output_tensors)
        for tensor in self._tensors:
            if not isinstance(tensor, Tensor):
                raise TritonModelException(f"output_tensors must hold pb_utils.Tensor, not {type(tensor).__name__}")
        self._error = error if error is None or isinstance(error, TritonError) else TritonError(error)
        self._parameters = dict(parameters or {})
        for key, value in self._parameters.items():
            if not isinstance(key, str) or not isinstance(value, str | int | float):
                raise TritonModelException(f"response parameter {key!r} must be text, a number or a bool")

    def output_tensors(self) -> list[Tensor]:
        return list(self._tensors)

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        return json.dumps(self._parameters)
