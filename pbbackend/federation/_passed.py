"""Parts that are passed in Python take the place of config keys. config.json names them there."""

from collections.abc import Collection, Mapping
from typing import Any

from pbbackend._runfolder.settings import by_dotted_key
from pbbackend._util.addresses import hide_in_text
from pbbackend.config import Config
from pbbackend.config.paths import FROM_FLOWER, is_passed_marker, passed_marker
from pbbackend.errors import ConfigError

REPLACED_KEYS = {
    "data": "data.source",
    "collate": "data.collate",
    "model": "model.name",
    "client": "clients.class",
    "selection": "clients.selection",
    "loss": "train.loss",
    "optimizer": "train.optimizer",
    "strategy": "strategy.name",
    "flower": "flower.client",
    "on_fit_config_fn": "flower.on_fit_config_fn",
    "on_evaluate_config_fn": "flower.on_evaluate_config_fn",
}


def check_passed_again(config: Config, passed: Collection[str]) -> None:
    """Raises ConfigError if the config is that of a run with a passed part, and the part is now missing."""
    settings = by_dotted_key(config.to_dict())
    for argument, key in REPLACED_KEYS.items():
        comes_from_flower = settings[key] == FROM_FLOWER and (config.flower.client or "flower" in passed)
        if is_passed_marker(settings[key]) and argument not in passed and not comes_from_flower:
            raise ConfigError(
                f"{key} is {settings[key]}, since the run that saved this config got it from Python: "
                f"pass {argument}= again, or set {key}"
            )


def naming_passed(sections: dict[str, Any], passed: Mapping[str, str]) -> dict[str, Any]:
    """Changes a config's dict in place. `passed` has a name for each argument."""
    for argument in passed.keys() & REPLACED_KEYS.keys():
        section, key = REPLACED_KEYS[argument].split(".")
        sections[section][key] = passed_marker(hide_in_text(passed[argument]))
    return sections
