"""pb_utils' responses and errors."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from pbbackend.serving._errors import ErrorCode
from pbbackend.serving.triton._tensor import Tensor, TritonModelException, as_text


class TritonError:
    UNKNOWN, INTERNAL, NOT_FOUND, INVALID_ARG, UNAVAILABLE, UNSUPPORTED, ALREADY_EXISTS, CANCELLED, *_ = ErrorCode

    def __init__(self, message: str, code: int = ErrorCode.INTERNAL) -> None:
        self._message = as_text(message, "backslashreplace")
        self._code = ErrorCode(code)

    def message(self) -> str:
        return self._message

    def code(self) -> int:
        return self._code


def checked_tensors(tensors: Iterable[Tensor], argument: str) -> list[Tensor]:
    found = list(tensors)
    for tensor in found:
        if not isinstance(tensor, Tensor):
            raise TritonModelException(f"{argument} must hold pb_utils.Tensor, not {type(tensor).__name__}")
    return found


def checked_parameters(parameters: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(parameters, Mapping):
        raise TritonModelException(f"parameters must be a dict, not {type(parameters).__name__}")
    for key, value in parameters.items():
        if not isinstance(key, str) or not isinstance(value, str | int | float):
            raise TritonModelException(f"the parameter {key!r} must be text, a number or a bool")
    return dict(parameters)


class InferenceResponse:
    def __init__(
        self,
        output_tensors: Iterable[Tensor] = (),
        error: TritonError | str | None = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        self._tensors = checked_tensors(output_tensors, "output_tensors")
        self._error = error if error is None or isinstance(error, TritonError) else TritonError(error)
        self._parameters = checked_parameters(parameters) if parameters else {}

    def output_tensors(self) -> list[Tensor]:
        return list(self._tensors)

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        return json.dumps(self._parameters, separators=(",", ":"))
