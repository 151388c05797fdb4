"""What a Triton-style model.py imports, usually as pb_utils. Its names and arguments are Triton's."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pbbackend.serving import _tensors

from .triton_config import ModelConfig as ModelConfig
from .triton_logger import Logger as Logger
from .triton_messages import InferenceRequest as InferenceRequest
from .triton_messages import InferenceResponse as InferenceResponse
from .triton_messages import PreferredMemory as PreferredMemory
from .triton_messages import TritonError as TritonError
from .triton_messages import refuse_bls
from .triton_metrics import Metric as Metric
from .triton_metrics import MetricFamily as MetricFamily
from .triton_tensor import Tensor as Tensor
from .triton_tensor import TritonModelException as TritonModelException
from .triton_tensor import numpy_to_triton_type as numpy_to_triton_type

TRITON_STRING_TO_NUMPY = {name: _tensors.DTYPES[datatype].type for name, datatype in _tensors.CONFIG_TYPES.items()}
TRITONSERVER_REQUEST_FLAG_SEQUENCE_START, TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = 1, 2
TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1
TRITONSERVER_MEMORY_GPU, TRITONSERVER_MEMORY_CPU = 0, 1

load_model = unload_model = is_model_ready = refuse_bls

_model_dir = ""  # The worker sets it.


def get_model_dir() -> str:
    """The folder that holds model.py."""
    return _model_dir


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    return next((tensor for tensor in inference_request.inputs() if tensor.name() == name), None)


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    return next((tensor for tensor in inference_response.output_tensors() if tensor.name() == name), None)


def get_input_config_by_name(model_config: Mapping[str, Any], name: str) -> dict[str, Any] | None:
    return next((entry for entry in model_config.get("input", ()) if entry["name"] == name), None)


def get_output_config_by_name(model_config: Mapping[str, Any], name: str) -> dict[str, Any] | None:
    return next((entry for entry in model_config.get("output", ()) if entry["name"] == name), None)


def using_decoupled_model_transaction_policy(model_config: Mapping[str, Any]) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled"))


def triton_string_to_numpy(triton_type_string: str) -> Any:
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: int) -> Any:
    return dict(enumerate(TRITON_STRING_TO_NUMPY.values(), 1)).get(data_type)


def serialize_byte_tensor(input_tensor: _tensors.Array) -> bytes:
    return _tensors.join_strings(input_tensor)


def deserialize_bytes_tensor(encoded_tensor: bytes) -> _tensors.Array:
    return np.array(_tensors.split_strings(bytes(encoded_tensor)), object)
