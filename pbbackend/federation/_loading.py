"""Reads a run's data, and checks that it fits the weights that the run starts from."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pbbackend._runfolder.model_file import ModelInfo, read_model_info
from pbbackend.config import Config
from pbbackend.data import Dataset
from pbbackend.data.lazy import LazyData
from pbbackend.data.sources import load_for
from pbbackend.errors import ConfigError, RunError
from pbbackend.federation._unused import check_shares

# They decide which client gets a sample, and nothing of the samples.
_PARTITION_KEYS = {
    *("partition", "size", "size_range", "loading", "primary", "secondary"),
    *("label_distribution", "shards_per_client", "alpha"),
}


def has_own_model(config: Config, given: Mapping[str, Any]) -> bool:
    return "model" in given or ":" in config.model.name


def has_collate(config: Config, given: Mapping[str, Any]) -> bool:
    return "collate" in given or config.data.collate is not None


def load_data(
    config: Config, source: object, given: Mapping[str, Any], trained: ModelInfo | None
) -> Dataset | LazyData:
    """`source` is what was passed as `data`, and `trained` describes the samples that the first weights know."""
    own = {"has_collate": has_collate(config, given), "has_own_model": has_own_model(config, given)}
    dataset = load_for(config, source, has_own_loss="loss" in given, trained=trained, **own)
    check_shares(config, dataset)
    return dataset


def loading_key(config: Config) -> object:
    """Equal for two configs if `load_data` gives both the same Dataset."""
    reading = config.data.model_dump_json(exclude=_PARTITION_KEYS)
    return (
        reading,
        config.validation_share,
        config.train.loss,
        config.model.name,
        config.model.weights,
        bool(config.model.fresh),
    )


def info_of_first_weights(config: Config) -> ModelInfo | None:
    """None unless a run saved them. A file that cannot be read is reported when its tensors are loaded."""
    with contextlib.suppress(OSError, RunError):
        return None if config.model.weights is None else read_model_info(Path(config.model.weights))
    return None


def check_encoding(trained: ModelInfo, info: ModelInfo, *, has_new_head: bool) -> None:
    """Raises ConfigError if a number would mean something else to the first weights than it did in their training."""
    inputs = {"feature_names": "has other columns", "x_scaling": "is standardized otherwise"}
    targets = {"class_names": "has other classes", "y_scaling": "has targets that are standardized otherwise"}
    for field, difference in (inputs | ({} if has_new_head else targets)).items():
        then, now = (_plain(getattr(each, field)) for each in (trained, info))
        if then != now and (field.endswith("scaling") or None not in (then, now)):
            remedy = "name the output layer in model.fresh" if field in targets else "give it in the same form"
            raise ConfigError(f"the data {difference} than that which model.weights was trained on: {remedy}")


def _plain(value: Any) -> Any:
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value
