"""Random generators that users' objects hold. Unseeded, their draws depend on what a stub did before."""

import contextlib
import itertools
import random
from collections.abc import Iterable, Iterator
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from pbbackend._util.lazy_types import is_instance

_DEPTH = 8
_ITEMS = 64  # A longer list holds samples, and not transforms.


def find(holders: Iterable[object]) -> list[Any]:
    """Those among their attributes and closures, and among those objects' in turn, in a fixed order."""
    found, seen, level = [], set(), list(holders)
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
            elif isinstance(value, FunctionType):
                below += _in_closure(value)
            elif isinstance(value, MethodType):
                below.append(value.__self__)
            elif isinstance(value, partial):
                below += [value.func, value.args, value.keywords]
            else:
                below += getattr(value, "__dict__", {}).values()
        level = below
    return found


def _in_closure(function: FunctionType) -> Iterator[object]:
    """Only generators. The rest of a closure belongs to the program around the function."""
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            if _is_generator(cell.cell_contents):
                yield cell.cell_contents


def _is_generator(value: object) -> bool:
    kinds = np.random.Generator, np.random.RandomState, random.Random
    return isinstance(value, kinds) or is_instance(value, "torch", "Generator")


def reseed(generators: Iterable[Any], source: random.Random | None = None) -> None:
    """From `source`, or else the global generator of `random`."""
    for generator in generators:
        seed = (source or random).getrandbits(32)
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        elif isinstance(generator, np.random.RandomState | random.Random):
            generator.seed(seed)
        else:
            generator.manual_seed(seed)
