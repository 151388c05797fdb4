"""What a model's `auto_complete_config` is given."""

import json
from collections.abc import Mapping
from typing import Any

_REQUIRED = ("name", "data_type", "dims")
# What the same entries have when they come from config.pbtxt. A stub has no protobuf to ask.
_TENSOR_DEFAULTS = {"is_shape_tensor": False, "is_non_linear_format_io": False}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "input": {"format": "FORMAT_NONE", "allow_ragged_batch": False, "optional": False, **_TENSOR_DEFAULTS},
    "output": {"label_filename": "", **_TENSOR_DEFAULTS},
    "dynamic_batching": {
        "preferred_batch_size": [],
        "max_queue_delay_microseconds": 0,
        "preserve_ordering": False,
        "priority_levels": 0,
        "default_priority_level": 0,
        "priority_queue_policy": {},
    },
}


def with_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    """Fills in what `auto_complete_config` has added, since models and clients read those keys."""
    filled = {**config, **{kind: [_DEFAULTS[kind] | each for each in config[kind]] for kind in ("input", "output")}}
    if "dynamic_batching" in config:
        batching = filled["dynamic_batching"] = _DEFAULTS["dynamic_batching"] | config["dynamic_batching"]
        if not batching["preferred_batch_size"] and config["max_batch_size"]:
            batching["preferred_batch_size"] = [config["max_batch_size"]]
    return filled


class ModelConfig:
    """It can add to what config.pbtxt says. A change that contradicts the file raises ValueError."""

    def __init__(self, model_config: str) -> None:
        self._config: dict[str, Any] = json.loads(model_config)

    def __str__(self) -> str:
        return json.dumps(self._config)

    def as_dict(self) -> dict[str, Any]:
        return self._config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        if (in_file := self._config["max_batch_size"]) > max_batch_size:
            raise ValueError(f"config.pbtxt has max_batch_size {in_file}, but the model takes only {max_batch_size}")
        self._config["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        if "sequence_batching" in self._config:
            raise ValueError("config.pbtxt has sequence_batching, but the model asks for dynamic_batching")
        self._config.setdefault("dynamic_batching", {})

    def set_model_transaction_policy(self, transaction_policy_dict: Mapping[str, bool]) -> None:
        policy = self._config.setdefault("model_transaction_policy", {})
        for key, value in transaction_policy_dict.items():
            if key != "decoupled":
                raise ValueError(f"the transaction policy has {key!r}, but can have only 'decoupled'")
            if policy.setdefault(key, bool(value)) != bool(value):
                raise ValueError(f"decoupled is {policy[key]} in config.pbtxt, but {value} in the model")

    def add_input(self, input: Mapping[str, Any]) -> None:
        self._add("input", input, {"optional": False})

    def add_output(self, output: Mapping[str, Any]) -> None:
        self._add("output", output, {})

    def _add(self, kind: str, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        title = f"{kind} {given.get('name', '')!r}"
        if missing := [key for key in _REQUIRED if key not in given]:
            raise ValueError(f"{title} has no {missing[0]}")
        if unknown := [key for key in given if key not in (*_REQUIRED, *defaults)]:
            raise ValueError(f"{title} has {unknown[0]!r}, but can have only {', '.join([*_REQUIRED, *defaults])}")
        entry = {**given, "dims": list(given["dims"])}
        in_file = next((each for each in self._config[kind] if each["name"] == given["name"]), None)
        if in_file is None:
            self._config[kind].append({**defaults, **entry})
            return
        for key, value in entry.items():
            if in_file[key] and in_file[key] not in ("TYPE_INVALID", value):
                raise ValueError(f"{title} has {key} {in_file[key]} in config.pbtxt, but {value} in the model")
        in_file.update(entry)
