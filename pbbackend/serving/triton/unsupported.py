"""The parts of a Triton config that are refused, and those that are accepted without effect."""

from collections.abc import Mapping
from typing import Any

from pbbackend.errors import ConfigError

_REFUSED = {
    "sequence_batching": "sequence batching is",
    "batch_input": "ragged batching is",
    "batch_output": "ragged batching is",
    "model_repository_agents": "repository agents are",
}
# These tune Triton, and do not change any response.
_WITHOUT_EFFECT = ("dynamic_batching", "model_warmup", "optimization", "response_cache", "model_metrics", "metric_tags")


def refuse_unsupported(config: Mapping[str, Any]) -> None:
    if config["platform"] == "ensemble" or "ensemble_scheduling" in config:
        raise ConfigError("ensembles are not supported: call the steps from one model.py, or from the client")
    if config.get("model_transaction_policy", {}).get("decoupled"):
        raise ConfigError("decoupled models are not supported: execute() must return one response for each request")
    for key, feature in _REFUSED.items():
        if config.get(key, []) != []:
            raise ConfigError(f"{feature} not supported ({key})")
    if config["backend"] not in ("", "python") or (config["platform"] and not config["backend"]):
        key = "backend" if config["backend"] else "platform"
        raise ConfigError(f'{key} {config[key]!r} is not supported: only backend "python" is')


def without_effect(config: Mapping[str, Any]) -> list[str]:
    found = [key for key in _WITHOUT_EFFECT if config.get(key) or (key == "dynamic_batching" and key in config)]
    found += ["rate_limiter"] if any("rate_limiter" in group for group in config["instance_group"]) else []
    return found + [key for key in config["parameters"] if key == "EXECUTION_ENV_PATH"]
