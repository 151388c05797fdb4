"""A stub's copy-on-write view of the tensors that do not travel, which a machine holds once."""

import mmap
import os

import numpy as np
from torch import Tensor

from pbbackend.ipc import Arena, arena_bytes
from pbbackend.training._snapshot import same_bits
from pbbackend.training.exchange import Initial

# The top bits of a page's entry in /proc/self/pagemap.
_PRESENT_OR_SWAPPED = 0b11 << 62
_SHARED = 1 << 61


class PrivateView:
    """What is written to `tensors` reaches no other process, and no later view."""

    def __init__(self, initial: Arena) -> None:
        self._shared = Initial.from_message(initial.view()).fixed
        value, self._memory = arena_bytes.private_view(initial)
        self.tensors = Initial.from_message(value).fixed

    def may_be_written(self) -> bool:
        """Asks the kernel which pages it has copied, which is hundreds of times quicker than comparing them."""
        first_page = np.frombuffer(self._memory, np.uint8).ctypes.data // mmap.PAGESIZE
        size = 8 * -(-len(self._memory) // mmap.PAGESIZE)
        try:
            with open("/proc/self/pagemap", "rb", buffering=0) as file:
                entries = np.frombuffer(os.pread(file.fileno(), size, 8 * first_page), np.uint64)
        except OSError:
            return True
        is_copied = (entries & np.uint64(_PRESENT_OR_SWAPPED) != 0) & (entries & np.uint64(_SHARED) == 0)
        return entries.nbytes != size or bool(is_copied.any())

    def changed(self, found: dict[str, object]) -> list[str]:
        """The names of those that differ from the shared tensors by more than a conversion of their dtype."""
        is_clean = not self.may_be_written()

        def is_same(name: str, tensor: object) -> bool:
            if not isinstance(tensor, Tensor):
                return False
            if is_clean and _memory_of(tensor) == _memory_of(self.tensors[name]):
                return True
            return same_bits(tensor, self._shared[name].to(tensor.dtype))

        return [name for name, tensor in found.items() if not is_same(name, tensor)]


def _memory_of(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
