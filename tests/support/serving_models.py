"""The repository that most tests of serving share."""

import shutil
from pathlib import Path

from support.serving import EXAMPLES, Address, Answer, write_model

DATATYPES = "BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64 BF16 BYTES".split()  # noqa: SIM905

ECHO = """
    class TritonPythonModel:
        def execute(self, requests):
            return [pb_utils.InferenceResponse(request.inputs()) for request in requests]
"""

SCRIPT_CONFIG = """
    input { name: "code" data_type: TYPE_STRING dims: 1 }
    output { name: "result" data_type: TYPE_STRING dims: 1 }
"""
# Runs the test's code inside execute(). That sets `result`, or `responses` to return those instead.
SCRIPT = """
    class TritonPythonModel:
        def initialize(self, args):
            self.args = args
            self.folder = pathlib.Path(args["model_repository"])
            if (self.folder / "broken").exists():
                raise OSError("it cannot start")

        def execute(self, requests):
            scope = globals() | {"self": self, "request": requests[0], "result": None}
            exec(requests[0].inputs()[0].as_numpy()[0], scope)
            result = pb_utils.Tensor("result", np.array([json.dumps(scope["result"])], object))
            return scope.get("responses", [pb_utils.InferenceResponse([result])])

        def speak(self, text):
            pb_utils.Logger.log_info(f"info {text}")
            pb_utils.Logger.log_warn(f"warn {text}")
            pb_utils.Logger.log_error(f"error {text}")
            pb_utils.Logger.log_verbose(f"verbose {text}")
            pb_utils.Logger.log(f"plain {text} 100%s", pb_utils.Logger.WARNING)

        def hold(self, name):
            (self.folder / f"{name}.held").touch()
            while not (self.folder / f"{name}.released").exists():
                time.sleep(0.005)

        def is_ready(self):
            return not (self.folder / "unready").exists()

        def finalize(self):
            print("finalized", self.args["model_instance_name"])
"""

_AUTOMATIC = """
    from . import beside
    import also_beside

    class TritonPythonModel:
        @staticmethod
        def auto_complete_config(config):
            config.add_input({"name": "x", "data_type": "TYPE_INT32", "dims": [2]})
            config.add_output({"name": "y", "data_type": "TYPE_INT32", "dims": [2]})
            config.set_max_batch_size(4)
            config.set_dynamic_batching()
            return config

        def initialize(self, args):
            output = pb_utils.get_output_config_by_name(json.loads(args["model_config"]), "y")
            self.dtype = pb_utils.triton_string_to_numpy(output["data_type"])

        async def execute(self, requests):
            await asyncio.sleep(0)
            y = pb_utils.get_input_tensor_by_name(requests[0], "x").as_numpy() * beside.FACTOR + also_beside.TERM
            return [pb_utils.InferenceResponse(output_tensors=[pb_utils.Tensor("y", y.astype(self.dtype))])]
"""

_VERSIONED_CONFIG = """
    version_policy { latest { num_versions: 2 } }
    input { name: "x" data_type: TYPE_INT32 dims: [1] reshape { shape: [] } }
    output { name: "y" data_type: TYPE_INT32 dims: [1] reshape { shape: [] } }
"""
_VERSIONED = """
    class TritonPythonModel:
        def initialize(self, args):
            self.version = int(args["model_version"])

        def execute(self, requests):
            x = requests[0].inputs()[0].as_numpy()
            assert x.shape == ()
            return [pb_utils.InferenceResponse([pb_utils.Tensor("y", x * np.int32(self.version))])]
"""


def write_repository(repository: Path) -> None:
    shutil.copytree(EXAMPLES / "models", repository)
    tensors = [f'name: "{name}" data_type: TYPE_{name.replace("BYTES", "STRING")} dims: [-1, -1]' for name in DATATYPES]
    echo = "".join(f"input {{ {tensor} optional: true }}\noutput {{ {tensor} }}\n" for tensor in tensors)
    write_model(repository, "echo", echo, ECHO)
    tensor = 'name: "x" data_type: TYPE_INT16 dims: [-1, 2]'
    write_model(repository, "rows", f"max_batch_size: 4 input {{ {tensor} }} output {{ {tensor} }}", ECHO)
    write_model(repository, "script", SCRIPT_CONFIG, SCRIPT)
    write_model(repository, "pair", SCRIPT_CONFIG + "instance_group [{ count: 1 }, { kind: KIND_GPU gpus: 3 }]", SCRIPT)
    write_model(repository, "versioned", _VERSIONED_CONFIG, _VERSIONED, versions=(1, 2, 10))
    automatic = write_model(repository, "automatic", None, _AUTOMATIC)
    (automatic / "1" / "beside.py").write_text("FACTOR = 10")
    (automatic / "1" / "also_beside.py").write_text("TERM = 1")


def script(server: Address, code: str, *, model: str = "script", prefix: str = "", **more: object) -> Answer:
    inputs = [{"name": "code", "datatype": "BYTES", "shape": [1], "data": [code]}]
    return server.ask(f"{prefix}/v2/models/{model}/infer", {"inputs": inputs, **more})


def result_of(answer: Answer) -> object:
    assert answer.status == 200, answer.body
    return Answer(200, answer.json["outputs"][0]["data"][0]).json
