"""The one repository that both servers load."""

import itertools
import textwrap
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

LOG_LINES = 10
LOG_MARK = "is at step"
TOKENS = 100

_LAYERS = (16, 2048, 2048, 16)
_HEAD = "import os, pathlib\nimport numpy as np\nimport triton_python_backend_utils as pb_utils\n"
_TENSORS = """
    backend: "python"
    input { name: "x" data_type: TYPE_FP32 dims: %(size)d }
    output { name: "y" data_type: TYPE_FP32 dims: %(size)d }
    instance_group { kind: KIND_CPU count: 1 }
"""
_ECHO = """
    class TritonPythonModel:
        def initialize(self, args):
            pathlib.Path(__file__).with_name("pid").write_text(str(os.getpid()))

        def execute(self, requests):
            arrays = [pb_utils.get_input_tensor_by_name(request, "x").as_numpy() for request in requests]
            return [pb_utils.InferenceResponse([pb_utils.Tensor("y", x)]) for x in arrays]
"""
_MLP = """
    class TritonPythonModel:
        def initialize(self, args):
            self.weights = list(np.load(pathlib.Path(__file__).with_name("weights.npz")).values())

        def execute(self, requests):
            arrays = [pb_utils.get_input_tensor_by_name(request, "x").as_numpy() for request in requests]
            x = np.concatenate(arrays)
            for weights in self.weights[:-1]:
                x = np.maximum(x @ weights, 0)
            parts = np.split(x @ self.weights[-1], np.cumsum([len(array) for array in arrays])[:-1])
            return [pb_utils.InferenceResponse([pb_utils.Tensor("y", y)]) for y in parts]
"""
_CHATTY = f"""
    class TritonPythonModel:
        def execute(self, requests):
            responses = []
            for request in requests:
                x = pb_utils.get_input_tensor_by_name(request, "x").as_numpy()
                for step in range({LOG_LINES}):
                    pb_utils.Logger.log_info(f"a request of {{len(x)}} values {LOG_MARK} {{step}}")
                responses.append(pb_utils.InferenceResponse([pb_utils.Tensor("y", x)]))
            return responses
"""
_TOKENS = f"""
    class TritonPythonModel:
        def execute(self, requests):
            for request in requests:
                x, sender = pb_utils.get_input_tensor_by_name(request, "x").as_numpy(), request.get_response_sender()
                for _ in range({TOKENS}):
                    sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("y", x)]))
                sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
_MODELS = {
    "echo": (_TENSORS % {"size": -1}, _ECHO),
    "mlp": (_TENSORS % {"size": _LAYERS[0]} + "max_batch_size: 32 dynamic_batching {}", _MLP),
    "chatty": (_TENSORS % {"size": -1}, _CHATTY),
    "tokens": (_TENSORS % {"size": -1} + "model_transaction_policy { decoupled: true }", _TOKENS),
}


def _weights() -> list[NDArray[np.float32]]:
    generator = np.random.default_rng(0)
    shapes = itertools.pairwise(_LAYERS)
    return [generator.standard_normal(shape, np.float32) / np.float32(shape[0] ** 0.5) for shape in shapes]


def write_repository(repository: Path, names: set[str]) -> None:
    for name in names:
        config, source = _MODELS[name]
        (repository / name / "1").mkdir(parents=True)
        (repository / name / "config.pbtxt").write_text(textwrap.dedent(config))
        (repository / name / "1" / "model.py").write_text(_HEAD + textwrap.dedent(source))
    if "mlp" in names:
        np.savez(repository / "mlp" / "1" / "weights.npz", *_weights())


def expected_output(model: str, x: NDArray[np.float32]) -> NDArray[np.float32]:
    if model == "mlp":
        *hidden, last = _weights()
        for weights in hidden:
            x = np.maximum(x @ weights, 0)
        x = x @ last
    return x
