"""Sorts a model's tensors into those that travel, those that stay with each client, and those that are frozen."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from pbbackend._util.wording import shorten
from pbbackend.errors import ConfigError
from pbbackend.training import _extra_state, _spectral_norm


def tensors_of(model: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its state_dict, and the parameters and buffers that this leaves out."""
    saved = model.state_dict(keep_vars=True)
    known = set(map(id, saved.values()))
    registered = *model.named_parameters(), *model.named_buffers()
    return saved, {name: tensor for name, tensor in registered if id(tensor) not in known and name not in saved}


class Sorting:
    """`local` and `frozen` hold names. A tied tensor is in them under all of its names, or none."""

    def __init__(self, model: nn.Module, *, local: Sequence[str], unfrozen: Sequence[str]) -> None:
        self.saved, hidden = tensors_of(model)
        self.values = values = self.saved | hidden
        self.extra = _extra_state.owners(model).keys() & self.saved.keys()
        self._modules = dict(model.named_modules(remove_duplicate=False))
        firsts: dict[int, str] = {}
        self.first_names = {
            name: name if name in self.extra else firsts.setdefault(id(value), name) for name, value in values.items()
        }
        self.singular_vectors = list(_spectral_norm.find(model, firsts))

        parameters = {name for name in values.keys() - self.extra if isinstance(values[name], nn.Parameter)}
        untrained = {name for name in parameters if not values[name].requires_grad}
        # What trains and is left out of the state_dict is personal, and so are the hidden buffers beside it.
        personal = {_owner(name) for name in (parameters - untrained) & hidden.keys()}
        chosen = self._matching("model.local", local) | {
            name for name in hidden.keys() - untrained if _owner(name) in personal
        }
        self.local = self._with_ties(chosen)
        self.local |= self._with_ties(
            {name for each in self.singular_vectors if each.weight in self.local for name in (each.u, each.v)}
        )
        self.frozen = untrained - self.local - (self._matching("model.unfrozen", unfrozen) - hidden.keys())

    def _with_ties(self, names: set[str]) -> set[str]:
        firsts = {self.first_names[name] for name in names}
        return {name for name, first in self.first_names.items() if first in firsts}

    def _matching(self, key: str, patterns: Sequence[str]) -> set[str]:
        names: set[str] = set()
        for pattern in patterns:
            if not (found := {name for name in self.values if self._matches(name, pattern)}):
                known = shorten(", ".join(self.values))
                raise ConfigError(f'{key} has "{pattern}", which matches none of the model\'s tensors: {known}')
            names |= found
        return self._with_ties(names)

    def _matches(self, name: str, pattern: str) -> bool:
        if name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*"):
            return True
        module = self._modules.get(_owner(name))
        return module is not None and pattern[0].isupper() and fnmatchcase(type(module).__name__, pattern)


def _owner(name: str) -> str:
    return name.rpartition(".")[0]
