"""Reading a config.pbtxt: what it says, what Triton would fill in, and what cannot be served.

Only the host imports this. The generated classes bring in protobuf and gRPC, which a stub has no use for.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from google.protobuf.message import Message
from tritonclient.grpc.model_config_pb2 import ModelConfig, ModelInstanceGroup  # type: ignore[import-untyped]

from pbbackend.errors import ConfigError
from pbbackend.serving._source import Config
from pbbackend.serving.triton.unsupported import refuse_unsupported

_MAX_INSTANCES = 1024
_IDLE_US = 1_000_000


def read_config(folder: Path, config_name: str = "") -> Config:
    """The file is optional, since `auto_complete_config` can stand in for it."""
    file = f"configs/{config_name}.pbtxt"
    if not config_name or not (folder / file).exists():
        file = "config.pbtxt"
    config = parse_config(_read_text(folder, file) if (folder / file).exists() else "", name=folder.name, file=file)
    if "ensemble_scheduling" in config:
        return config
    filename = config["default_model_filename"]
    if Path(filename).name != filename or not filename.endswith(".py"):
        raise ConfigError(f"default_model_filename is {filename!r}, but must be a .py file in the version's folder")
    return config


def read_labels(folder: Path, config: Config) -> dict[str, list[str]]:
    """For each output that has a `label_filename`, the lines of that file."""
    files = {entry["name"]: entry["label_filename"] for entry in config["output"] if entry.get("label_filename")}
    texts = {name: _read_text(folder, file).rstrip() for name, file in files.items()}
    return {name: [line.strip() for line in text.split("\n")] if text else [] for name, text in texts.items()}


def _read_text(folder: Path, file: str) -> str:
    try:
        return (folder / file).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{file}:{line} is not UTF-8: save the file in that encoding") from None
    except OSError as error:
        raise ConfigError(f"{file} cannot be read: {error.strerror}") from None


def parse_config(text: str, *, name: str, file: str = "config.pbtxt") -> Config:
    try:
        config = _as_dict(text_format.Parse(text, ModelConfig()))
    except text_format.ParseError as error:
        raise ConfigError(f"{file}:{error}") from None
    refuse_unsupported(config)
    if config["name"] not in ("", name):
        raise ConfigError(f"{file} names the model {config['name']!r}, but its folder is {name!r}")
    config |= {"name": name, "version_policy": config.get("version_policy") or {"latest": {"num_versions": 1}}}
    if "ensemble_scheduling" in config:
        return config
    if (sequences := config.get("sequence_batching")) is not None:
        sequences["max_sequence_idle_microseconds"] = sequences["max_sequence_idle_microseconds"] or _IDLE_US
    for batching in config.get("dynamic_batching"), (sequences or {}).get("oldest"):
        if batching is not None and not batching["preferred_batch_size"] and config["max_batch_size"] > 0:
            batching["preferred_batch_size"] = [config["max_batch_size"]]
    groups = config["instance_group"] or [_as_dict(ModelInstanceGroup(name=name))]
    return config | {
        "backend": "python",
        "default_model_filename": config["default_model_filename"] or "model.py",
        "instance_group": [_complete_group(group, f"{name}_{index}") for index, group in enumerate(groups)],
    }


def _as_dict(message: Message) -> Config:
    """Triton's JSON form. Unlike protobuf's own, it has every default, and 64-bit integers as numbers."""
    return {
        field.name: _as_json(getattr(message, field.name), field.enum_type)
        for field in message.DESCRIPTOR.fields
        if not field.has_presence or message.HasField(field.name)
    }


def _as_json(value: Any, enum: Any = None) -> Any:
    if isinstance(value, Message):
        return _as_dict(value)
    if isinstance(value, Mapping):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [_as_json(item) for item in value]
    return enum.values_by_number[value].name if enum is not None and value in enum.values_by_number else value


def _complete_group(group: Config, name: str) -> Config:
    if not 0 <= group["count"] <= _MAX_INSTANCES:
        raise ConfigError(f"an instance_group has count {group['count']}, but it must be from 1 to {_MAX_INSTANCES}")
    kind = group["kind"]
    if kind not in ("KIND_CPU", "KIND_GPU", "KIND_MODEL"):
        kind = "KIND_GPU" if group["gpus"] else "KIND_CPU"
    gpus = (group["gpus"] or [0]) if kind == "KIND_GPU" else []
    return group | {"name": group["name"] or name, "kind": kind, "count": group["count"] or 1, "gpus": gpus}


def instance_args(config: Config) -> list[dict[str, str]]:
    """For each instance, the entries of `initialize`'s args that are its alone."""
    found = [
        {
            "model_instance_name": f"{group['name']}_{index}",
            "model_instance_kind": group["kind"].removeprefix("KIND_"),
            "model_instance_device_id": str(device),
        }
        for group in config["instance_group"]
        if not group["passive"]
        for index, device in enumerate((group["gpus"] or [0]) * group["count"])
    ]
    if not found:
        raise ConfigError("every instance_group is passive, so nothing could answer")
    return found


def choose_versions(config: Config, present: list[int]) -> list[int]:
    policy = config["version_policy"]
    if "specific" in policy:
        chosen = sorted(set(policy["specific"]["versions"]))
        for version in chosen:
            if version not in present:
                raise ConfigError(f"version_policy asks for version {version}, which has no folder")
    else:
        chosen = sorted(present)[-(policy["latest"]["num_versions"] or 1) :] if "latest" in policy else sorted(present)
    if not chosen:
        raise ConfigError(f"it has no version to serve, such as 1/{config['default_model_filename']}")
    return chosen
