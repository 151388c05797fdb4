"""Refuses settings that would have no effect in this run, where the config alone cannot tell.

A stored config has every key, so only a value that differs from the default counts. A run that 0.1.0 began is spared.
"""

from collections.abc import Sequence

from pbbackend._util.wording import show
from pbbackend.config import Config
from pbbackend.data import Dataset
from pbbackend.data.lazy import LazyData
from pbbackend.errors import ConfigError

_DEFAULTS = Config()


def check_shares(config: Config, dataset: Dataset | LazyData) -> None:
    data = config.data
    if data.test_share != _DEFAULTS.data.test_share and "test" not in dataset.held_out:
        raise ConfigError(f"data.test_share is {data.test_share:g}, but the data has its own test part: remove the key")
    if data.validation_share and "validation" not in dataset.held_out:
        raise ConfigError(
            f"data.validation_share is {data.validation_share:g}, but the data has its own validation part: "
            "unset it, or set it to 0 to use none"
        )


def check_test_partition(config: Config, *, has_own_tests: bool) -> None:
    clients = config.clients
    if clients.test_partition == _DEFAULTS.clients.test_partition:
        return
    found = f"clients.test_partition is {clients.test_partition:g}"
    if not clients.do_test:
        raise ConfigError(f"{found}, but only clients.do_test = true uses it")
    if has_own_tests:
        raise ConfigError(f"{found}, but each client has a test set of its own: remove the key")


def check_own_optimizers(config: Config, dropped: Sequence[Sequence[str]]) -> None:
    """Takes a round's `Trained.dropped`. Some clients, such as attackers, may differ from the rest."""
    for name in dropped[0] if dropped else ():
        if all(name in each for each in dropped):
            raise ConfigError(
                f"train.{name} is {show(getattr(config.train, name))}, but the optimizer that the client makes does "
                f"not use it: unset it, or make the optimizer with self.config.train.{name}"
            )
