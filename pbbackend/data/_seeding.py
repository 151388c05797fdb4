"""Seeding the global generators around a user's code, which may be the first to import torch."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from pbbackend._util.seeds import borrowed, derive, reseed


@contextlib.contextmanager
def seeded(seed: int, purpose: str) -> Iterator[None]:
    """The draws inside are the same whether or not torch was loaded before, and the host's generators are put back."""
    with borrowed(), contextlib.ExitStack() as undo:
        reseed(seed, purpose)
        if "torch" not in sys.modules:
            watch = _TorchWatch(derive(seed, purpose), undo)
            sys.meta_path.insert(0, watch)
            undo.callback(sys.meta_path.remove, watch)
        yield


class _TorchWatch:
    """An import finder that finds nothing of its own, but seeds torch the moment that its import ends."""

    def __init__(self, seed: int, undo: contextlib.ExitStack) -> None:
        self._seed = seed
        self._undo = undo

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "torch":
            return None
        finders = (finder for finder in sys.meta_path if not isinstance(finder, _TorchWatch))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec is None or (loader := spec.loader) is None:
            return spec
        execute = loader.exec_module

        def execute_and_seed(torch: ModuleType) -> None:
            del vars(loader)["exec_module"]
            execute(torch)
            self._undo.callback(torch.set_rng_state, torch.get_rng_state())
            torch.default_generator.manual_seed(self._seed)

        vars(loader)["exec_module"] = execute_and_seed
        return spec
