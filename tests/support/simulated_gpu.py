"""Two GPUs, simulated in this process by torch's documented rules for CUDA. The arithmetic is the CPU's.

A tensor is on a GPU if its memory carries that mark. A call that mixes devices raises, and so does `numpy` on a GPU.
"""

import contextlib
import os
import threading
from collections import Counter

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_CPU = torch.device("cpu")
_READS = {"item", "tolist", "equal", "allclose", "__bool__", "__int__", "__float__", "__index__", "__format__"}
_MAY_MIX = {"copy_", "view_as", "expand_as", "reshape_as", "_has_compatible_shallow_copy_type", "_parse_to"}
_PLACES = {"device": lambda at: at, "is_cpu": lambda at: at == _CPU, "is_cuda": lambda at: at != _CPU}


def device_of(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "gpu", _CPU)


def _tensors(value):
    if isinstance(value, Tensor):
        return [value]
    return [each for item in value for each in _tensors(item)] if isinstance(value, list | tuple) else []


def _mark(value, device):
    for tensor in _tensors(value) if device != _CPU else ():
        tensor.untyped_storage().gpu = device
    return value


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.place = torch.device(device)
        return generator


class Gpus:
    """`counts` has the `waits` of the host for a GPU, and the bytes copied `up` to one."""

    def __init__(self):
        self.counts, self.used, self.largest_copy = Counter(), set(), 0
        self.free_bytes, self.is_initialized = 1 << 34, False
        self.generators = [torch.Generator().manual_seed(index) for index in range(2)]
        self._thread, self._pid = threading.local(), os.getpid()

    def current_device(self):
        return getattr(self._thread, "index", 0)

    def set_device(self, device):
        self._thread.index = getattr(device, "index", device)

    def resolve(self, device):
        if (device := torch.device(device)).type != "cuda":
            return _CPU
        assert os.getpid() == self._pid, "Cannot re-initialize CUDA in forked subprocess"
        self.is_initialized = True
        return torch.device("cuda", self.current_device() if device.index is None else device.index)

    def count_copy(self, tensor, source, target, *, non_blocking):
        if source != target:
            assert not (non_blocking and target == _CPU), "the copy may not have arrived when it is read"
            self.counts.update(waits=not non_blocking, up=tensor.nbytes * (source == _CPU))
            self.largest_copy = max(self.largest_copy, tensor.nbytes)
            self.used |= {source, target} - {_CPU}

    @contextlib.contextmanager
    def installed(self, monkeypatch):
        functions = {
            "is_available": lambda: True,
            "device_count": lambda: 2,
            "is_initialized": lambda: self.is_initialized,
            "init": lambda: self.resolve("cuda"),
            "current_device": self.current_device,
            "set_device": self.set_device,
            "mem_get_info": lambda device: (self.free_bytes, 1 << 34),
            "memory_reserved": lambda index: 0,
            "manual_seed_all": lambda seed: [each.manual_seed(seed) for each in self.generators],
            "get_rng_state_all": lambda: [each.get_state() for each in self.generators],
            "set_rng_state_all": lambda states: list(map(_Generator.set_state, self.generators, states)),
        }
        run = threading.Thread.run

        def run_with_mode(thread):
            with _Mode(self):
                run(thread)

        with monkeypatch.context() as patch, _Mode(self):
            for name, function in functions.items():
                patch.setattr(torch.cuda, name, function)
            patch.setattr(torch, "Generator", _Generator)
            patch.setattr(threading.Thread, "run", run_with_mode)
            yield self


class _Mode(TorchFunctionMode):
    def __init__(self, gpus):
        super().__init__()
        self._gpus = gpus

    def __torch_function__(self, func, types, args=(), kwargs=None):
        gpus, kwargs, name = self._gpus, dict(kwargs or {}), func.__name__
        if name in ("__get__", "__set__") and (field := func.__self__.__name__) in _PLACES:
            return _PLACES[field](device_of(args[0]))
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._move(name, args[0], args[1:], kwargs)
        tensors = _tensors([args, list(kwargs.values())])
        if name in ("device", "_parse_to") or (name == "__set__" and field == "data"):
            return func(*args, **kwargs)
        if kwargs.get("device") is not None or name == "new_tensor":
            device = gpus.resolve(kwargs.get("device") or device_of(args[0]))
            result = func(*args, **kwargs | {"device": _CPU})
            if name.endswith("tensor"):
                gpus.count_copy(result, _CPU, device, non_blocking=False)
            return _mark(result, device)
        if name == "register_hook":  # Autograd makes the gradient, unseen by this mode.
            return func(args[0], lambda gradient, at=device_of(args[0]): args[1](_mark(gradient, at)))  # noqa: B008
        if name == "copy_":
            gpus.count_copy(args[1], *map(device_of, args[1::-1]), non_blocking=kwargs.get("non_blocking", False))
        device = self._common_device(name, tensors)
        if device != _CPU:
            assert name not in ("numpy", "__array__") or kwargs.get("force"), "can't convert a cuda tensor to numpy"
            is_masked = name == "__getitem__" and any(each.dtype == torch.bool for each in tensors[1:])
            gpus.counts["waits"] += name in _READS or is_masked
        if (generator := kwargs.get("generator")) is not None:
            assert getattr(generator, "place", _CPU).type == device.type, f"{name} has another device's generator"
        return _mark(func(*args, **kwargs), device)

    def _common_device(self, name, tensors):
        """A number on the CPU may meet any tensor, and an index on the CPU may pick from any."""
        devices = list(map(device_of, tensors))
        if name in _MAY_MIX or (name in ("__getitem__", "__setitem__") and devices[0] != _CPU):
            return devices[0]
        is_changed = name.endswith("_") and not name.endswith("__")
        found = {
            device
            for at, (tensor, device) in enumerate(zip(tensors, devices, strict=True))
            if device != _CPU or tensor.ndim or name in ("stack", "cat") or (is_changed and not at)
        }
        if len(found) > 1:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} has {devices}")
        return found.pop() if found else _CPU

    def _move(self, name, tensor, args, kwargs):
        source, is_copy = device_of(tensor), kwargs.pop("copy", False)
        if name in ("cpu", "cuda"):
            device, dtype, non_blocking, layout = name, None, False, None
        else:
            device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
            device = device_of(args[0]) if args and isinstance(args[0], Tensor) else device
        target = source if device is None else self._gpus.resolve(device)
        self._gpus.count_copy(tensor, source, target, non_blocking=non_blocking)
        is_copy = is_copy or target != source
        return _mark(
            tensor.to(dtype or tensor.dtype, copy=is_copy, memory_format=layout or torch.preserve_format), target
        )
