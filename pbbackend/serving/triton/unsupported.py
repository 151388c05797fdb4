"""The parts of a Triton config that are refused, and those that are accepted without effect."""

from collections.abc import Mapping
from typing import Any

from pbbackend.errors import ConfigError

_REFUSED = {
    "batch_input": "inputs that describe a ragged batch are",
    "batch_output": "outputs that are split over a ragged batch are",
    "model_repository_agents": "repository agents are",
    "model_operations": "libraries of custom operations are",
    "cc_model_filenames": "files for each compute capability are",
}
# These tune Triton, and do not change any response.
_WITHOUT_EFFECT = ("optimization", "response_cache", "model_metrics", "metric_tags")
_GROUP_WITHOUT_EFFECT = ("rate_limiter", "host_policy", "profile", "secondary_devices")


def refuse_unsupported(config: Mapping[str, Any]) -> None:
    for key, feature in _REFUSED.items():
        if config.get(key):
            raise ConfigError(f"{feature} not supported ({key})")
    if config.get("sequence_batching", {}).get("state"):
        raise ConfigError("implicit state is not supported (sequence_batching.state): keep the state in the model")
    for entry in *config["input"], *config["output"]:
        for key in "is_shape_tensor", "is_non_linear_format_io":
            if entry.get(key):
                raise ConfigError(f"{key} is not supported, but tensor {entry['name']!r} has it")
    if config["platform"] == "ensemble" or "ensemble_scheduling" in config:
        _check_ensemble(config)
    elif config["backend"] not in ("", "python") or (config["platform"] and not config["backend"]):
        key = "backend" if config["backend"] else "platform"
        raise ConfigError(f'{key} {config[key]!r} is not supported: only backend "python" is, and ensembles')
    elif config.get("runtime", "") != "":
        raise ConfigError(f"runtime {config['runtime']!r} is not supported: a model runs its own model.py")


def _check_ensemble(config: Mapping[str, Any]) -> None:
    steps = config.get("ensemble_scheduling", {}).get("step")
    if config["platform"] != "ensemble" or not steps:
        raise ConfigError('an ensemble needs both platform: "ensemble" and the steps of ensemble_scheduling')
    for key in "backend", "instance_group", "model_warmup":
        if config[key]:
            raise ConfigError(f"an ensemble cannot have {key}: give it to the models of its steps")
    if any(step.get("model_namespace") for step in steps):
        raise ConfigError("namespaces of models are not supported (model_namespace)")


def without_effect(config: Mapping[str, Any]) -> list[str]:
    found = [key for key in _WITHOUT_EFFECT if config.get(key)]
    found += [key for key in _GROUP_WITHOUT_EFFECT if any(group.get(key) for group in config["instance_group"])]
    found += ["max_inflight_requests"] if config.get("ensemble_scheduling", {}).get("max_inflight_requests") else []
    return found + [key for key in config["parameters"] if key == "EXECUTION_ENV_PATH"]
