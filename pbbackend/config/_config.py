"""Config: all the sections, with loading from a file or a mapping and conversion to a dict."""

import os
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, ValidationError, model_validator

from pbbackend._util.addresses import without_password
from pbbackend._util.wording import printable, show
from pbbackend.config import _sections
from pbbackend.config._case import normalize_case
from pbbackend.config._errors import ConfigWarning, config_error, explain
from pbbackend.config._files import read_file
from pbbackend.config._flower import FlowerSection
from pbbackend.config._flsim import Translation, is_flsim
from pbbackend.config._overrides import apply_overrides, describe_origin
from pbbackend.config._privacy import PrivacySection, check_private
from pbbackend.config._schema import Section, keys_of
from pbbackend.config._strategy import ASYNCHRONOUS, StrategySection
from pbbackend.config._values import MOST_SAMPLES
from pbbackend.config.paths import ALREADY_CHECKED, anchor_paths, locate

_VALIDATION_SHARE = 0.1


class Config(Section):
    """The settings of one run: checked, frozen, and with every path absolute.

    Make one with `load` or `from_dict`. `Config()` holds the defaults.
    """

    seed: Annotated[int, Field(ge=0)] = 1
    data: _sections.DataSection = _sections.DataSection()
    model: _sections.ModelSection = _sections.ModelSection()
    clients: _sections.ClientsSection = _sections.ClientsSection()
    link: _sections.LinkSection = _sections.LinkSection()
    train: _sections.TrainSection = _sections.TrainSection()
    strategy: StrategySection = StrategySection()
    privacy: PrivacySection = PrivacySection()
    compression: _sections.CompressionSection = _sections.CompressionSection()
    flower: FlowerSection = FlowerSection()
    runtime: _sections.RuntimeSection = _sections.RuntimeSection()
    checkpoint: _sections.CheckpointSection = _sections.CheckpointSection()
    tracking: _sections.TrackingSection = _sections.TrackingSection()
    log: _sections.LogSection = _sections.LogSection()

    @model_validator(mode="after")
    def _check_strategy(self) -> Self:
        name, train = self.strategy.name, self.train
        if self.strategy.weighting == "accuracy" and not self.clients.do_test:
            raise ValueError('strategy.weighting is "accuracy", which needs clients.do_test = true')
        if name in ASYNCHRONOUS and train.deadline_s is not None:
            raise ValueError(f"train.deadline_s is set, but strategy.name is {show(name)}, which waits for no client")
        if name == "scaffold" and (train.optimizer in ("adam", "adamw") or train.momentum):
            found = f"momentum is {train.momentum:g}" if train.momentum else f"optimizer is {show(train.optimizer)}"
            raise ValueError(f'train.{found}, but strategy.name is "scaffold", which needs "sgd" with no momentum')
        return self

    @model_validator(mode="after")
    def _check_privacy(self) -> Self:
        if self.privacy.is_on:
            check_private(self.clients, self.train, self.strategy)
        return self

    @model_validator(mode="after")
    def _check_shards(self) -> Self:
        if self.data.partition == "shard" and self.clients.total * self.data.shards_per_client > MOST_SAMPLES:
            raise ValueError(f"clients.total times data.shards_per_client is over the limit of {MOST_SAMPLES:,} shards")
        return self

    @property
    def validation_share(self) -> float:
        """The share of the training samples that is held out for validation, also where `data` leaves it unset."""
        if self.data.validation_share is not None:
            return self.data.validation_share
        return 0.0 if self.train.patience is None else _VALIDATION_SHARE

    @classmethod
    def load(cls, path: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Self:
        """Read a TOML or JSON file, then apply "section.key=value" overrides. Raises a one-line ConfigError.

        Paths in the file are relative to the file; those in overrides, to the working directory.
        A config of FLSim's is translated, with one ConfigWarning for the keys that have no effect.
        """
        file = locate(Path(os.path.expanduser(path)))
        values, is_json = read_file(file)
        if is_json and is_flsim(values):
            return cls._from_flsim(values, file, overrides if isinstance(overrides, str) else list(overrides))
        values = normalize_case(values, keys_of(cls), origin=str(file))
        anchor_paths(values, keys_of(cls), file.parent)
        return cls._build(values, overrides, origin=str(file))

    @classmethod
    def from_dict(cls, mapping: Mapping[str, Any], overrides: Iterable[str] = ()) -> Self:
        """As `load`, from a mapping of sections, which is left unchanged. Paths follow the working directory."""
        if not isinstance(mapping, Mapping):
            raise config_error("", f"the config is {show(mapping)}, but must be a mapping of sections")
        return cls._build(normalize_case(_copy(mapping), keys_of(cls), origin=""), overrides, origin="")

    def to_dict(self) -> dict[str, Any]:
        """Every setting as JSON-ready data, which `from_dict` and `load` read back to an equal config."""
        return self.model_dump(mode="json", by_alias=True)

    def without_secrets(self, *, keep_args: bool = False) -> Self:
        """A copy in which no address has a password.

        `keep_args` leaves `model.args` and `strategy.args` whole, for a process that calls the user's code with them.
        """
        update: dict[str, Section] = {}
        if self.tracking.mlflow is not None:
            update["tracking"] = self.tracking.model_copy(update={"mlflow": without_password(self.tracking.mlflow)})
        if not keep_args:
            update["model"] = self.model.model_copy(update={"args": self.model.args.without_secrets()})
            update["strategy"] = self.strategy.model_copy(update={"args": self.strategy.args.without_secrets()})
            update["flower"] = self.flower.without_secrets()
        return self.model_copy(update=update)

    def with_strategy_defaults(self) -> Self:
        """A copy in which each unset option of a built-in strategy has the value that the strategy would use."""
        return self.model_copy(update={"strategy": self.strategy.with_defaults(is_private=self.privacy.is_on)})

    @classmethod
    def from_checked_dict(cls, values: Mapping[str, Any]) -> Self:
        """From `to_dict`, in a stub. The paths are the parent's, and need not exist here, or any more."""
        return cls.model_validate(values, context=ALREADY_CHECKED)

    @classmethod
    def _from_flsim(cls, flsim_values: dict[str, Any], file: Path, overrides: Sequence[str]) -> Self:
        overridden: dict[str, Any] = {}
        apply_overrides(overridden, overrides, keys_of(cls), origin=str(file))
        translation = Translation(flsim_values, file, overridden)
        values = normalize_case(translation.values, keys_of(cls), origin=str(file))
        config = cls._build(values, overrides, origin=str(file), flsim_names=translation.flsim_names)
        if translation.ignored:
            message = printable(f"{file}: ignoring {', '.join(translation.ignored)}")
            warnings.warn(message, ConfigWarning, stacklevel=3)
        return config

    @classmethod
    def _build(
        cls, values: dict[str, Any], overrides: Iterable[str], *, origin: str, flsim_names: dict[str, str] | None = None
    ) -> Self:
        """`flsim_names` maps our keys to the file's names for them, which an error then uses."""
        keys = keys_of(cls)
        applied = apply_overrides(values, overrides, keys, origin=origin)
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            name, sentence = explain(error, keys)
        written = {key: spelling for key, spelling in (flsim_names or {}).items() if key not in applied}
        sentence = re.sub(r"\w+\.\w+", lambda match: written.get(match[0], match[0]), sentence)
        involved = [text for key, text in applied.items() if not name or f"{key}.".startswith(f"{name}.")]
        raise config_error(describe_origin(origin, involved), sentence)


def _copy(value: Any) -> Any:
    if isinstance(value, Section):
        return value.model_dump(by_alias=True)
    if isinstance(value, Mapping):
        return {name: _copy(item) for name, item in value.items()}
    return value
