from pathlib import Path

from support import faulty_gpu
from support.serving import serving
from support.serving_models import write_model

CONFIG = """
backend: "python"
input { name: "faults" data_type: TYPE_INT64 dims: 1 }
output { name: "pid" data_type: TYPE_INT64 dims: 1 }
"""


def test_an_instance_whose_cuda_context_has_faulted_fails_its_request_and_is_replaced(tmp_path):
    write_model(tmp_path / "models", "gpu", CONFIG, Path(faulty_gpu.__file__).read_text())
    faults = {"name": "faults", "datatype": "INT64", "shape": [1]}
    with serving(tmp_path, tmp_path / "models") as host:
        before, faulted, after = (
            host.ask("/v2/models/gpu/infer", {"inputs": [faults | {"data": [it]}]}) for it in (0, 1, 0)
        )
    assert (before.status, faulted.status, after.status) == (200, 503, 200)
    assert "its CUDA context had faulted" in faulted.error
    assert before.json["outputs"][0]["data"] != after.json["outputs"][0]["data"]
