"""Every random draw of a run is a pure function of the seed, a purpose and a few numbers, never of what ran before."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import hashlib
import os
import random
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

_global_generators_lock = threading.RLock()
_is_host = contextvars.ContextVar("pbbackend.is_host", default=False)  # Inside `preserved`.


def _renew_lock() -> None:
    global _global_generators_lock
    _global_generators_lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def derive(seed: int, purpose: str, *numbers: int) -> int:
    return _hashed("/".join(map(str, (seed, purpose, *numbers))))


def derive_each(seed: int, purpose: str, draw: int, clients: Iterable[int]) -> list[int]:
    """`derive(seed, purpose, draw, client)` for each client."""
    start = f"{seed}/{purpose}/{draw}/"
    return [_hashed(f"{start}{client}") for client in clients]


def _hashed(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) >> 1


def generator(seed: int, purpose: str, *numbers: int) -> np.random.Generator:
    import numpy as np

    return np.random.Generator(np.random.PCG64(derive(seed, purpose, *numbers)))


def reseed(seed: int, purpose: str, *numbers: int) -> None:
    """Seeds the global generators of `random`, numpy and, if it is loaded, torch, with those of its GPUs."""
    import numpy as np

    derived = derive(seed, purpose, *numbers)
    random.seed(derived)
    np.random.seed(derived >> 31)
    if (torch := sys.modules.get("torch")) is not None:
        torch.default_generator.manual_seed(derived)  # torch.manual_seed also formats a stack for each backend.
        # Until CUDA starts, torch only queues the seed. In a host that would replace a seed which cannot be read.
        if torch.cuda.is_initialized() or (not _is_host.get() and _has_gpus()):
            torch.cuda.manual_seed_all(derived)


@functools.cache
def _has_gpus() -> bool:
    return bool(sys.modules["torch"].cuda.device_count())


def torch_states() -> list[Tensor]:
    """Those of torch's global generators: the CPU's, and once CUDA has started each GPU's."""
    if (torch := sys.modules.get("torch")) is None:
        return []
    return [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else ())]


def set_torch_states(states: list[Tensor]) -> None:
    if states:
        sys.modules["torch"].set_rng_state(states[0])
        sys.modules["torch"].cuda.set_rng_state_all(states[1:])


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Restores the host's global generators afterwards. A run on another thread waits until then."""
    import numpy as np

    with _global_generators_lock:
        states, token = (random.getstate(), np.random.get_state(), torch_states()), _is_host.set(True)
        try:
            yield
        finally:
            _is_host.reset(token)
            random.setstate(states[0])
            np.random.set_state(states[1])
            set_torch_states(states[2])


@contextlib.contextmanager
def seeded(seed: int, purpose: str, *numbers: int) -> Iterator[None]:
    """Seeds the global generators for users' code in the host's process, and restores them afterwards."""
    with preserved():
        reseed(seed, purpose, *numbers)
        yield
