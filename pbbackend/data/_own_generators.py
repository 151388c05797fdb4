"""Random generators that a user's data set holds. Unseeded, their draws depend on what a stub did before."""

import itertools
import random
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import numpy as np

from pbbackend._util.lazy_types import is_instance

_DEPTH = 8
_ITEMS = 64  # A longer list holds samples, and not transforms.


def find(datasets: Iterable[object]) -> list[Any]:
    """Those among the data sets' attributes, and their attributes' attributes, in a fixed order."""
    found, seen, level = [], set(), list(datasets)
    for _ in range(_DEPTH):
        below: list[object] = []
        for value in level:
            if id(value) in seen or isinstance(value, type | ModuleType):
                continue
            seen.add(id(value))
            if _is_generator(value):
                found.append(value)
            elif isinstance(value, dict | list | tuple):
                below += itertools.islice(value.values() if isinstance(value, dict) else value, _ITEMS)
            else:
                below += getattr(value, "__dict__", {}).values()
        level = below
    return found


def _is_generator(value: object) -> bool:
    kinds = np.random.Generator, np.random.RandomState, random.Random
    return isinstance(value, kinds) or is_instance(value, "torch", "Generator")


def reseed(generators: Iterable[Any]) -> None:
    """From the global generator of `random`."""
    for generator in generators:
        seed = random.getrandbits(32)
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        elif isinstance(generator, np.random.RandomState | random.Random):
            generator.seed(seed)
        else:
            generator.manual_seed(seed)
