"""Random numbers that cannot be guessed without a key.

They are SHAKE-256 of the key and a label. torch's generator keeps 32 bits of a seed, and numpy's can be worked out from
what they give.
"""

import hashlib
import itertools
import math
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

KEY_BYTES = 32
_NOISE_BLOCK = 1 << 16
_SAMPLING_BLOCK = 256


def key_from_seeds(*seeds: int) -> bytes:
    return hashlib.shake_256(f"key/{'/'.join(map(str, seeds))}".encode()).digest(KEY_BYTES)


def _uniform(key: bytes, label: str, count: int) -> NDArray[np.float64]:
    """Strictly between 0 and 1."""
    bits = np.frombuffer(hashlib.shake_256(key + label.encode()).digest(8 * count), "<u8")
    return np.asarray(((bits >> np.uint64(12)).astype(np.float64) + 0.5) * 2.0**-52)


def poisson_sample(key: bytes, round: int, *, total: int, rate: float) -> Iterator[int]:
    """Each of `total` clients, independently, with the chance `rate`. It draws the gaps, so few cost little."""
    if rate == 1:
        yield from range(total)
        return
    client = -1
    for block in itertools.count():
        for uniform in _uniform(key, f"clients/{round}/{block}", _SAMPLING_BLOCK):
            client += 1 + math.floor(math.log(uniform) / math.log1p(-rate))
            if client >= total:
                return
            yield client


def add_noise(vector: Tensor, key: bytes, label: str, *, std: float) -> None:
    """Adds Gaussian noise in place. The sum is made in float64, and then rounded to the vector's type."""
    for block, part in enumerate(torch.split(vector, _NOISE_BLOCK)):
        uniform = torch.from_numpy(_uniform(key, f"noise/{label}/{block}", len(part)))
        part.copy_(torch.special.ndtri(uniform).mul_(std).add_(part))
