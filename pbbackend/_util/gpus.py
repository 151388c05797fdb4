"""What a process needs to know of its GPUs, whether or not it trains on them."""

import sys

_used: list[int] = []  # GPUs on which this process has had memory. Asking another would make a context on it.


def count(device: str) -> int:
    """How many GPUs a run with this `runtime.device` has on this machine. It imports torch, except for "cpu"."""
    if device == "cpu":
        return 0
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def start(device: str) -> None:
    """Starts CUDA if the run has GPUs here, so that their generators can be saved and seeded. It makes no context."""
    if count(device):
        sys.modules["torch"].cuda.init()


def fault() -> RuntimeError | None:
    """The error that CUDA will give this process for as long as it lives, as after an illegal address or an assertion.

    It waits for no queued work, and leaves alone a process that has not used CUDA.
    """
    cuda = sys.modules.get("torch.cuda")
    if not (is_initialized := getattr(cuda, "is_initialized", None)) or cuda is None or not is_initialized():
        return None
    for is_second_try in False, True:  # Any lesser error is reported once, which clears it.
        try:
            _used[:] = _used or [index for index in range(cuda.device_count()) if cuda.memory_reserved(index)]
            for index in _used:
                cuda.default_stream(index).query()
            break
        except RuntimeError as error:
            if is_second_try:
                return error
    return None
