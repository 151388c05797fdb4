"""Noticing that a run would be scored on rows that it, or the run of its first weights, has trained on."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pbbackend._runfolder.model_file import weights_file
from pbbackend._runfolder.settings import DATA_KEY, MODEL_KEY, TEST_KEY, read_identity
from pbbackend.config import Config
from pbbackend.errors import ConfigError, RunError
from pbbackend.federation._data_info import DataInfo
from pbbackend.log import Logger

_MOVED = "the run of model.weights held out other rows, so it was trained on some that are held out now"


def check_held_out_rows(data: DataInfo, log: Logger) -> None:
    """Raises ConfigError if only a default moved the test rows. What was chosen on purpose is a warning."""
    config = data.config
    if config.data.test == config.data.source:
        log.warning("data.test is data.source, so the test score is of the rows that the model trains on")
    if (earlier := _earlier_run_on_same_source(config)) is None:
        return
    if config.data.test is None and _have_test_rows_moved(earlier, data):
        changed = _changed_keys(earlier, config)
        settings = " and ".join(f"data.{key} = {json.dumps(then, ensure_ascii=False)}" for key, then in changed.items())
        if changed and all(getattr(config.data, key) == getattr(Config().data, key) for key in changed):
            raise ConfigError(f"{_MOVED}: set {settings}")
        remedy = f"set {settings}" if changed else "give both runs the same rows, data.label and data.client"
        log.warning("%s: %s", _MOVED, remedy)
    elif MODEL_KEY not in earlier and data.is_lazy and data.is_test_held_out and not data.model_info.outputs:
        log.warning(
            "version 0.1.0 held out rows by their labels, which this data set does not list, so the run of "
            "model.weights may have trained on some that are held out now: give it the attribute `targets`"
        )
    elif config.validation_share and config.validation_share != _validation_share(earlier):
        log.warning(
            "the run of model.weights was trained on rows that are for validation now, which favours its weights: "
            "give both runs the same data.validation_share"
        )


def _earlier_run_on_same_source(config: Config) -> Mapping[str, Any] | None:
    # The shipped digits have a test part. Their name also stands in the identity for data that was passed in Python.
    if config.model.weights is None or config.data.source == Config().data.source:
        return None
    try:
        earlier = read_identity(weights_file(Path(config.model.weights)).parent)
    except (OSError, RunError):
        return None
    return earlier if earlier["data.source"] == config.data.source else None


def _have_test_rows_moved(earlier: Mapping[str, Any], data: DataInfo) -> bool:
    if earlier.get(TEST_KEY) and data.test_checksum:
        return bool(earlier[TEST_KEY] != data.test_checksum)
    return earlier[DATA_KEY] != data.checksum and bool(_changed_keys(earlier, data.config))


def _changed_keys(earlier: Mapping[str, Any], config: Config) -> dict[str, Any]:
    """The earlier values of the keys that decide the test rows, where they differ."""
    if earlier.get("data.test") is not None:
        return {"test": earlier["data.test"]}
    seed = earlier["seed"] if earlier.get("data.seed") is None else earlier["data.seed"]
    then = {"seed": seed, "test_share": earlier["data.test_share"]}
    return {key: value for key, value in then.items() if getattr(config.data, key) != value}


def _validation_share(earlier: Mapping[str, Any]) -> float:
    if earlier.get("data.seed") is None:  # It began before there were validation parts.
        return 0.0
    sections = {"data": {"validation_share": earlier["data.validation_share"]}}
    return Config.from_dict(sections | {"train": {"patience": earlier["train.patience"]}}).validation_share
