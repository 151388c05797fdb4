"""The repository that the tests of schedulers and of the model's API share: one small model for each feature."""

from pathlib import Path

from support.serving import write_model
from support.serving_scripts import ASYNC, DECOUPLED, TWO_INSTANCES, write_script

NEVER_US = 3_600_000_000

_BATCHING = """
    max_batch_size: 4
    input { name: "even" data_type: TYPE_INT32 dims: -1 optional: true }
    input { name: "ragged" data_type: TYPE_INT32 dims: -1 optional: true allow_ragged_batch: true }
    dynamic_batching {
      priority_levels: 5
      default_priority_level: 2
      priority_queue_policy { key: 3 value { max_queue_size: 2 allow_timeout_override: true } }
      priority_queue_policy { key: 4 value { default_timeout_microseconds: 1000 timeout_action: REJECT } }
      priority_queue_policy {
        key: 5 value { default_timeout_microseconds: 3600000000 allow_timeout_override: true timeout_action: DELAY }
      }
    }
    model_warmup {
      name: "zeros" batch_size: 3 count: 2
      inputs { key: "code" value { data_type: TYPE_STRING dims: 1 input_data_file: "code" } }
      inputs { key: "even" value { data_type: TYPE_INT32 dims: 2 zero_data: true } }
      inputs { key: "ragged" value { data_type: TYPE_INT32 dims: 3 random_data: true } }
    }
"""
_WARMUP = b"""
tensors = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
self.state.setdefault("warmup", []).append([len(requests), tensors["even"].tolist(), tensors["ragged"].shape])
"""
_CONTROLS = """
    control_input { name: "START" control { kind: CONTROL_SEQUENCE_START int32_false_true: [5, 6] } }
    control_input { name: "END" control { kind: CONTROL_SEQUENCE_END fp32_false_true: [0, 1] } }
    control_input { name: "READY" control { kind: CONTROL_SEQUENCE_READY bool_false_true: [false, true] } }
    control_input { name: "ID" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_UINT64 } }
"""
_LASTING = f"max_sequence_idle_microseconds: {NEVER_US}"

_NUMBERS = """
    backend: "python"
    input { name: "x" data_type: TYPE_INT32 dims: 1 }
    input { name: "plus" data_type: TYPE_INT32 dims: 1 optional: true }
    output { name: "y" data_type: TYPE_INT32 dims: 1 }
    max_batch_size: 8
"""
_DOUBLE = """
    class TritonPythonModel:
        def execute(self, requests):
            return [self.answer(**{each.name(): each.as_numpy() for each in request.inputs()}) for request in requests]

        def answer(self, x, plus=0):
            if x.min() < 0:
                return pb_utils.InferenceResponse(error=pb_utils.TritonError("it is negative"))
            return pb_utils.InferenceResponse([pb_utils.Tensor("y", 2 * x + plus)])
"""


def ensemble(inputs, outputs, *steps, more=""):
    """A step is a model's name, its input map and its output map. A tensor is INT32, except `code` and `result`."""
    lines = ['platform: "ensemble"', more]
    for kind, names in ("input", inputs), ("output", outputs):
        for name in names:
            datatype = "STRING" if name in ("code", "result") else "INT32"
            optional = " optional: true" * name.endswith("?")
            lines.append(f'{kind} {{ name: "{name.rstrip("?")}" data_type: TYPE_{datatype} dims: 1{optional} }}')
    lines.append("ensemble_scheduling {")
    for model, *maps in steps:
        kinds = zip(("input_map", "output_map"), maps, strict=True)
        entries = [f'{kind} {{ key: "{k}" value: "{v}" }}' for kind, each in kinds for k, v in each.items()]
        lines.append(f'step {{ model_name: "{model}" model_version: -1 {" ".join(entries)} }}')
    return "\n".join([*lines, "}"])


def script_ensemble(*models):
    """Each model's result is the next one's code. JSON text is Python too."""
    names = ["code", *(f"between{index}" for index in range(len(models) - 1)), "result"]
    steps = [(model, {"code": names[index]}, {"result": names[index + 1]}) for index, model in enumerate(models)]
    return ensemble(["code"], ["result"], *steps)


def write_features(repository: Path) -> None:
    write_script(repository, "plain")
    write_script(repository, "awaiting", source=ASYNC)
    write_script(repository, "streaming", DECOUPLED)
    write_script(repository, "async_streaming", DECOUPLED, ASYNC)

    warmup = write_script(repository, "batching", _BATCHING) / "warmup"
    warmup.mkdir()
    (warmup / "code").write_bytes(len(_WARMUP).to_bytes(4, "little") + _WARMUP)
    patient = f"preferred_batch_size: [2] max_queue_delay_microseconds: {NEVER_US} preserve_ordering: true"
    write_script(repository, "patient", f"max_batch_size: 4 dynamic_batching {{ {patient} }} {TWO_INSTANCES}")

    write_script(repository, "direct", f"max_batch_size: 2 sequence_batching {{ {_LASTING} {_CONTROLS} }}")
    oldest = "oldest { max_candidate_sequences: 3 max_queue_delay_microseconds: 1000 }"
    write_script(repository, "oldest", f"max_batch_size: 2 sequence_batching {{ {_LASTING} {oldest} }} {TWO_INSTANCES}")
    full = f"direct {{ minimum_slot_utilization: 1 max_queue_delay_microseconds: {NEVER_US} }}"
    write_script(repository, "thrifty", f"max_batch_size: 2 sequence_batching {{ {_LASTING} {full} }}")
    write_script(repository, "forgetful", "sequence_batching { max_sequence_idle_microseconds: 50000 }")
    write_script(repository, "iterative", f"sequence_batching {{ {_LASTING} iterative_sequence: true }} {DECOUPLED}")

    write_model(repository, "double", _NUMBERS, _DOUBLE)
    diamond = [
        ("double", {"x": "left", "plus": "right"}, {"y": "joined"}),
        ("double", {"x": "a", "plus": "c"}, {"y": "left"}),
        ("double", {"x": "b"}, {"y": "right"}),
        ("double", {"x": "a"}, {"y": "first"}),
    ]
    ensembles = {
        "diamond": ensemble(["a", "b", "c?"], ["joined", "first"], *diamond, more="max_batch_size: 8"),
        "unbatched": ensemble(["a"], ["b"], ("diamond", {"a": "a", "b": "a"}, {"joined": "b"})),
        "around_plain": script_ensemble("plain"),
        "around_direct": script_ensemble("direct"),
        "pipeline": script_ensemble("streaming", "plain"),
    }
    for name, config in ensembles.items():
        write_model(repository, name, config)
