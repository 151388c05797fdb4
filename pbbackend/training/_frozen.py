"""A stub's copy-on-write view of the tensors that do not travel, which a machine holds once."""

import mmap
import os

import numpy as np
import torch
from torch import Tensor

from pbbackend.ipc import Arena, arena_bytes
from pbbackend.training._devices import kept_on
from pbbackend.training._snapshot import bits_of, same_bits
from pbbackend.training.exchange import Initial

# The top bits of a page's entry in /proc/self/pagemap.
_PRESENT_OR_SWAPPED = 0b11 << 62
_SHARED = 1 << 61


class PrivateView:
    """What is written to `tensors` reaches no other process, and lasts until `renew`. `originals` are only read."""

    def __init__(self, initial: Arena, device: torch.device) -> None:
        shared = Initial.from_message(initial.view()).fixed
        self.originals = dict(zip(shared, kept_on(device, list(shared.values())), strict=True))
        self._initial = initial
        self.renew()

    def renew(self) -> None:
        """Replaces `tensors` with ones that have not been written."""
        value, self._memory = arena_bytes.private_view(self._initial)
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
        if self._are_unchanged_on_gpu(found):
            return []
        is_clean = not self.may_be_written()

        def is_same(name: str, tensor: object) -> bool:
            if not isinstance(tensor, Tensor):
                return False
            if is_clean and _memory_of(tensor) == _memory_of(self.tensors[name]):
                return True
            return same_bits(tensor, self.originals[name].to(tensor.dtype))

        return [name for name, tensor in found.items() if not is_same(name, tensor)]

    def _are_unchanged_on_gpu(self, found: dict[str, object]) -> bool:
        """Waits for the GPU once, and not for each tensor."""
        differences = []
        for name, tensor in found.items():
            original = self.originals[name]
            if not isinstance(tensor, Tensor) or tensor.is_cpu or _form_of(tensor) != _form_of(original):
                return False
            on_gpu = original.to(tensor.device, non_blocking=True)
            differences.append((bits_of(tensor) != bits_of(on_gpu)).any())
        return not torch.stack(differences).any()


def _form_of(tensor: Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.shape


def _memory_of(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
