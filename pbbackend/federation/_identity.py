"""A run's identity: all that decides its result. A resume must have the same one."""

import functools
import json
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

from pbbackend._runfolder import names
from pbbackend._runfolder.settings import (
    DATA_KEY,
    ENGINE_KEY,
    MODEL_KEY,
    TEST_KEY,
    WEIGHTS_KEY,
    argument_key,
    by_dotted_key,
    read_identity,
)
from pbbackend._util.addresses import hide_in_text
from pbbackend.config import Config
from pbbackend.errors import ConfigError, RunError
from pbbackend.federation._passed import REPLACED_KEYS, naming_passed

if TYPE_CHECKING:
    from pbbackend.training.task import EngineChoice

# Changing these changes no weights. The data and the first weights are compared by content, so they may move.
_MAY_CHANGE = (
    "runtime.engine",  # Compared by what it stands for.
    ENGINE_KEY,
    TEST_KEY,  # The data's checksum covers it.
    "runtime.stubs",
    "runtime.executor",
    "runtime.address",
    "runtime.wait_s",
    "runtime.files",
    "log.",
    "tracking.",
    "checkpoint.",
    "clients.min_reports",
    "clients.retries",
    "clients.timeout_s",
    "data.source",
    "data.encoding",
    "data.separator",
    "data.decimal",
    "data.header",
    "data.sheet",
    "model.weights",
)
_HELD_OUT_KEYS = ("data.seed", "data.validation_share")  # A run that began before they existed has no value for them.


class Identity:
    """`config` and `settings` are what the run's folder keeps: with the strategy's defaults, and with no password."""

    def __init__(self, config: Config, given: Mapping[str, Any], *, data_checksum: str) -> None:
        """`given` is what was passed in Python. A strategy among it has defaults of its own."""
        given = _deciding_weights(given)
        self._passed = {name: _name_of(value) for name, value in given.items()}
        passed = {argument_key(name): value for name, value in self._passed.items()}
        others = {DATA_KEY: data_checksum} | passed
        self.config = (config if "strategy" in given else config.with_strategy_defaults()).without_secrets()
        self.settings = by_dotted_key(self.config.to_dict()) | _hidden(others)
        self._as_in_format_1 = by_dotted_key(config.to_dict()) | others

    def add_model(self, tensors: Mapping[str, str]) -> None:
        self.settings[MODEL_KEY] = dict(tensors)

    def add_engine(self, engine: "EngineChoice") -> None:
        self.engine, self.settings[ENGINE_KEY] = engine, engine.cohort_size

    def _keep_engine(self, folder: Path, cohort_size: int | None) -> None:
        """A run goes on with the engine that it began with, whatever "auto" would choose now."""
        if cohort_size is not None and self.engine.cohort_size is None:
            raise ConfigError(f"cannot resume {folder}: it began on the fused engine, but now {self.engine.reason}")
        if cohort_size is None and self.engine.cohort_size is not None:
            runtime = self.config.runtime.model_copy(update={"engine": "reference"})
            self.config = self.config.model_copy(update={"runtime": runtime})
        self.add_engine(
            self.engine._replace(cohort_size=cohort_size, reason=self.engine.reason or "the run began on it")
        )

    def add_test_inputs(self, checksum: str | None) -> None:
        self.settings[TEST_KEY] = checksum

    def add_first_weights(self, description: str) -> None:
        self.settings[WEIGHTS_KEY] = description

    def keep_without_data_seed(self) -> None:
        """So that later resumes also find that the run began before `data.seed`."""
        self.settings |= dict.fromkeys(_HELD_OUT_KEYS)

    def name_strategy_as_selection(self) -> None:
        clients = self.config.clients.model_copy(update={"selection": "strategy"})
        self.config = self.config.model_copy(update={"clients": clients})
        self.settings["clients.selection"] = "strategy"

    def saved_config(self, data: object) -> dict[str, Any]:
        """For config.json. `data` is what was passed as that."""
        passed = dict(self._passed)
        if isinstance(data, str | PurePath):
            passed["data"] = str(data)
        elif data is not None:
            passed["data"] = getattr(data, "__qualname__", type(data).__qualname__)
        return naming_passed(self.config.to_dict(), passed)

    def check_resume(self, folder: Path) -> None:
        """Raises ConfigError, naming the first key in which the folder's run differs."""
        try:
            stored = read_identity(folder)
        except FileNotFoundError:
            if (folder / names.HISTORY).exists() or any((folder / names.CHECKPOINTS).glob("round-*")):
                raise RunError(
                    f"cannot resume {folder}: {names.IDENTITY}, which has its settings, is missing"
                ) from None
            return  # The run was killed before it wrote anything that depends on its settings.
        if MODEL_KEY not in stored:
            stored |= {key: self.settings[key] for key in ("model.unfrozen", "link.model_only")}
        # A key that is newer than the run had its default.
        stored = by_dotted_key(Config().to_dict()) | dict.fromkeys(_HELD_OUT_KEYS) | stored
        replaced = {REPLACED_KEYS.get(name) for name in self._passed}
        unused = {None if self.config.clients.do_test else "clients.test_partition"}  # FLSim's configs now drop it.
        may_grow = self.config.train.lr_schedule != "cosine"  # Its rates depend on the number of rounds.
        # A passed strategy comes first, since it also decides which defaults are filled in.
        for key in sorted(stored | self.settings, key=lambda key: key != argument_key("strategy")):
            if key == MODEL_KEY:
                continue
            old: Any = stored.get(key)
            new: Any = self.settings.get(key)
            is_same = key in replaced | unused or old in (new, self._as_in_format_1.get(key))
            has_grown = key == "train.rounds" and may_grow and new > old
            if not is_same and not may_change(key) and not has_grown:
                raise ConfigError(
                    f"cannot resume {folder}: {key} was {hide_in_text(json.dumps(old))}, and is now {json.dumps(new)}. "
                    f"The run's settings are in {names.IDENTITY}, and in {names.CONFIG} unless that has changed"
                )
        if MODEL_KEY in stored:
            _check_model(folder, stored[MODEL_KEY], self.settings[MODEL_KEY])
        self._keep_engine(folder, stored.get(ENGINE_KEY))


def may_change(key: str) -> bool:
    return key.startswith(_MAY_CHANGE) or key == "data.test"


def began_in_format_1(folder: Path) -> bool:
    """Such a run keeps that release's ways, on which its bits depend: in reading data, and in what travels."""
    try:
        return MODEL_KEY not in read_identity(folder)
    except (OSError, RunError):  # `check_resume` reports these.
        return False


def began_without_data_seed(folder: Path) -> bool:
    try:
        return read_identity(folder).get("data.seed") is None
    except (OSError, RunError):
        return False


def as_without_data_seed(config: Config, folder: Path) -> Config:
    """For such a run: its own seed picked the held-out rows, and it stopped by the test set and kept its last model."""
    data, refusal = config.data, f"cannot resume {folder}: it began"
    if data.seed not in (config.seed, Config().data.seed):
        raise ConfigError(f"{refusal} with the held-out rows of seed {config.seed}, but data.seed is {data.seed}")
    if data.validation_share:
        raise ConfigError(f"{refusal} with no validation part, but data.validation_share is {data.validation_share:g}")
    return config.model_copy(update={"data": data.model_copy(update={"seed": config.seed, "validation_share": 0.0})})


def _check_model(folder: Path, old: Mapping[str, str], new: Mapping[str, str]) -> None:
    changed = f"cannot resume {folder}: the model has changed"
    for name in {**old, **new}:
        if old.get(name) != new.get(name):
            raise ConfigError(f"{changed}: {name} was {old.get(name, 'absent')}, and is now {new.get(name, 'absent')}")
    for name, found in zip(old, new, strict=True):
        if name != found:
            raise ConfigError(f"{changed}: {found} now comes before {name}")


def _deciding_weights(given: Mapping[str, Any]) -> dict[str, Any]:
    """Of the metrics, only an accuracy can: it may weight the updates, or end the run."""
    deciding = {name: value for name, value in given.items() if name not in ("callbacks", "metrics")}
    if isinstance(metrics := given.get("metrics"), Mapping) and "accuracy" in metrics:
        deciding["metrics"] = metrics["accuracy"]
    return deciding


def _hidden(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _hidden(item) for key, item in value.items()}
    return list(map(_hidden, value)) if isinstance(value, list) else hide_in_text(value)


def _name_of(value: Any) -> Any:
    """Enough to notice, on a resume, that something else was passed."""
    if isinstance(value, list):
        return list(map(_name_of, value))
    if isinstance(value, functools.partial):
        settings = dict(enumerate(value.args)) | value.keywords
        name = _name_of(value.func)
    elif hasattr(value, "__qualname__"):
        return value.__qualname__
    else:
        name, settings = type(value).__qualname__, getattr(value, "__dict__", {})
        settings = {key: item for key, item in settings.items() if not str(key).startswith("_")}
    plain = [f"{key}={item!r}" for key, item in settings.items() if isinstance(item, int | float | str)]
    return f"{name}({', '.join(plain)})"
