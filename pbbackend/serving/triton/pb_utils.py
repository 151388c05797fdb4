"""What a Triton-style model.py imports, usually as pb_utils. Its names and arguments are Triton's."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pbbackend.serving import _messages, _tensors
from pbbackend.serving.triton import _requests, _sender
from pbbackend.serving.triton._bls import ResponseIterator as ResponseIterator
from pbbackend.serving.triton._bls import is_model_ready as is_model_ready
from pbbackend.serving.triton._bls import load_model as load_model
from pbbackend.serving.triton._bls import unload_model as unload_model
from pbbackend.serving.triton._logger import Logger as Logger
from pbbackend.serving.triton._metrics import Metric as Metric
from pbbackend.serving.triton._metrics import MetricFamily as MetricFamily
from pbbackend.serving.triton._model_config import ModelConfig as ModelConfig
from pbbackend.serving.triton._requests import InferenceRequest as InferenceRequest
from pbbackend.serving.triton._requests import InferenceTrace as InferenceTrace
from pbbackend.serving.triton._requests import PreferredMemory as PreferredMemory
from pbbackend.serving.triton._responses import InferenceResponse as InferenceResponse
from pbbackend.serving.triton._responses import TritonError as TritonError
from pbbackend.serving.triton._sender import InferenceResponseSender as InferenceResponseSender
from pbbackend.serving.triton._tensor import Tensor as Tensor
from pbbackend.serving.triton._tensor import TritonModelException as TritonModelException
from pbbackend.serving.triton._tensor import numpy_to_triton_type as numpy_to_triton_type

TRITON_STRING_TO_NUMPY = {name: _tensors.DTYPES[datatype].type for name, datatype in _tensors.CONFIG_TYPES.items()}
TRITON_STRING_TO_NUMPY["TYPE_BOOL"] = bool
TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = _messages.SEQUENCE_START
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = _messages.SEQUENCE_END
TRITONSERVER_REQUEST_RELEASE_ALL = _requests.RELEASE_ALL
TRITONSERVER_REQUEST_RELEASE_RESCHEDULE = _requests.RELEASE_RESCHEDULE
TRITONSERVER_RESPONSE_COMPLETE_FINAL = _sender.COMPLETE_FINAL
TRITONSERVER_MEMORY_GPU, TRITONSERVER_MEMORY_CPU = 0, 1

_model_dir = ""  # The worker sets it.


def get_model_dir() -> str:
    """The folder that holds model.py."""
    return _model_dir


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    return _named(inference_request._inputs, name)


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    return _named(inference_response._tensors, name)


def _named(tensors: list[Tensor], name: str) -> Tensor | None:
    for tensor in tensors:
        if tensor._name == name:
            return tensor
    return None


def get_input_config_by_name(model_config: Mapping[str, Any], name: str) -> dict[str, Any] | None:
    return next((entry for entry in model_config.get("input", ()) if entry["name"] == name), None)


def get_output_config_by_name(model_config: Mapping[str, Any], name: str) -> dict[str, Any] | None:
    return next((entry for entry in model_config.get("output", ()) if entry["name"] == name), None)


def using_decoupled_model_transaction_policy(model_config: Mapping[str, Any]) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled"))


def triton_string_to_numpy(triton_type_string: str) -> Any:
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: int) -> Any:
    return dict(enumerate((dtype.type for dtype in _tensors.DTYPES.values()), 1)).get(data_type)


def serialize_byte_tensor(input_tensor: _tensors.Array) -> bytes:
    return _tensors.join_strings(input_tensor.ravel().tolist())


def deserialize_bytes_tensor(encoded_tensor: bytes) -> _tensors.Array:
    return np.array(_tensors.split_strings(bytes(encoded_tensor)), object)
