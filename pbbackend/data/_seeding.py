"""Seeding the global generators around a user's code, which may be the first to import torch."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType

from pbbackend._util.seeds import derive, preserved, reseed


@contextlib.contextmanager
def seeded(seed: int, purpose: str) -> Iterator[None]:
    """The draws inside are the same whether or not torch was loaded before, and the host's generators are put back."""
    with preserved(), contextlib.ExitStack() as undo:
        reseed(seed, purpose)
        if "torch" not in sys.modules:
            finder = _TorchFinder(derive(seed, purpose), undo)
            sys.meta_path.insert(0, finder)
            undo.callback(sys.meta_path.remove, finder)
        yield


class _TorchFinder(Loader):
    """Finds and loads torch through the usual finder and loader, and seeds it as soon as its import ends."""

    _loader: Loader

    def __init__(self, seed: int, undo: contextlib.ExitStack) -> None:
        self._seed = seed
        self._undo = undo

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "torch":
            return None
        finders = (finder for finder in sys.meta_path if not isinstance(finder, _TorchFinder))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec is not None and spec.loader is not None:
            self._loader, spec.loader = spec.loader, self
        return spec

    def exec_module(self, torch: ModuleType) -> None:
        assert torch.__spec__ is not None
        torch.__spec__.loader = torch.__loader__ = self._loader  # Libraries use it to find torch's files.
        self._loader.exec_module(torch)
        self._undo.callback(torch.set_rng_state, torch.get_rng_state())
        torch.default_generator.manual_seed(self._seed)
