"""Every random draw of a run is a pure function of the seed, a purpose and a few numbers, never of what ran before."""

from __future__ import annotations

import contextlib
import hashlib
import os
import random
import sys
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np

_global_generators_lock = threading.RLock()


def _renew_lock() -> None:
    global _global_generators_lock
    _global_generators_lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def derive(seed: int, purpose: str, *numbers: int) -> int:
    text = "/".join(map(str, (seed, purpose, *numbers)))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) >> 1


def generator(seed: int, purpose: str, *numbers: int) -> np.random.Generator:
    import numpy as np

    return np.random.Generator(np.random.PCG64(derive(seed, purpose, *numbers)))


def reseed(seed: int, purpose: str, *numbers: int) -> None:
    """Seeds the global generators of `random`, numpy and, if it is loaded, torch."""
    import numpy as np

    derived = derive(seed, purpose, *numbers)
    random.seed(derived)
    np.random.seed(derived >> 31)
    if (torch := sys.modules.get("torch")) is not None:
        torch.default_generator.manual_seed(derived)  # torch.manual_seed also formats a stack for each backend.
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(derived)


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Restores the host's global generators afterwards. A run on another thread waits until then."""
    import numpy as np

    with _global_generators_lock:
        torch = sys.modules.get("torch")
        states = random.getstate(), np.random.get_state(), None if torch is None else torch.get_rng_state()
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
            if torch is not None:
                torch.set_rng_state(states[2])


@contextlib.contextmanager
def seeded(seed: int, purpose: str, *numbers: int) -> Iterator[None]:
    """Seeds the global generators for users' code in the host's process, and restores them afterwards."""
    with preserved():
        reseed(seed, purpose, *numbers)
        yield
