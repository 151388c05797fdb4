"""A generator for each of many clients. They are those of `seeds.generator`, made in a quarter of the time.

Most of that time is numpy's SeedSequence, which spreads one seed over a generator's state. Here the same arithmetic
runs on all the seeds at once. numpy promises never to change it.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import permutations
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISeedSequence
from numpy.typing import NDArray

from pbbackend._util import seeds

_LEAST_CLIENTS = 16  # For fewer, the calls on arrays cost more than they save.

_Words = NDArray[np.uint32]


class _Spread(ISeedSequence):
    def __init__(self, state: NDArray[np.uint64]) -> None:
        self._state = state

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        return self._state


def generators(seed: int, purpose: str, draw: int, clients: Sequence[int]) -> Iterator[np.random.Generator]:
    if len(clients) < _LEAST_CLIENTS:
        return (seeds.generator(seed, purpose, draw, client) for client in clients)
    states = _spread(np.array(seeds.derive_each(seed, purpose, draw, clients), np.uint64))
    return (np.random.Generator(np.random.PCG64(_Spread(state))) for state in states)  # type: ignore[arg-type]


def _spread(numbers: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """For each number, a row with `SeedSequence(number).generate_state(4, np.uint64)`."""
    take_in, give_out = _hasher(0x43B0D7E5, 0x931E8875), _hasher(0x8B51F9DD, 0x58F38DED)
    zeros = np.zeros(len(numbers), np.uint32)
    pool = list(map(take_in, (numbers.astype(np.uint32), (numbers >> 32).astype(np.uint32), zeros, zeros)))
    for source, target in permutations(range(4), 2):
        pool[target] = _fold(pool[target] * np.uint32(0xCA01F9DD) - take_in(pool[source]) * np.uint32(0x4973F715))
    words = np.stack(list(map(give_out, pool * 2)), axis=1).astype(np.uint64)
    return words[:, 0::2] | words[:, 1::2] << np.uint64(32)


def _hasher(key: int, step: int) -> Callable[[_Words], _Words]:
    """Each call has the next key."""

    def hashed(words: _Words) -> _Words:
        nonlocal key
        used, key = key, key * step & 0xFFFFFFFF
        return _fold((words ^ np.uint32(used)) * np.uint32(key))

    return hashed


def _fold(words: _Words) -> _Words:
    return words ^ words >> np.uint32(16)
