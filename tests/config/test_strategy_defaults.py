"""The config's copy of the built-in strategies' defaults."""

import inspect
import re
from pathlib import Path

import pytest

from pbbackend.config import Config
from pbbackend.config._strategy import OPTIONS
from pbbackend.federation import strategies

CLASSES = {re.sub("(?<=Trimmed)", "_", name).lower(): getattr(strategies, name) for name in strategies.__all__}


@pytest.mark.parametrize("name", sorted({*CLASSES, *OPTIONS}))
def test_the_defaults_are_those_of_the_class(name):
    filled = Config.from_dict({"strategy": {"name": name}}).with_strategy_defaults()
    parameters = inspect.signature(CLASSES[name]).parameters
    assert filled.strategy.options() == {option: each.default for option, each in parameters.items()}
    assert Config.from_dict(filled.to_dict()) == filled


def test_an_option_that_is_set_is_kept():
    config = Config.from_dict({"strategy": {"name": "fedprox", "mu": 0}})
    assert config.with_strategy_defaults().strategy.options() == {"mu": 0, "weighting": "samples"}


def test_a_strategy_of_the_users_gets_no_defaults():
    Path("mine.py").touch()
    config = Config.from_dict({"strategy": {"name": "mine.py:Mine", "args": {"k": 2}}})
    assert config.with_strategy_defaults() == config
