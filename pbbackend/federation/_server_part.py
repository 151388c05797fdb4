"""What strategies and selections share: their attributes are checkpointed, and they may declare themselves pure."""

import logging
from collections.abc import Mapping
from pathlib import PurePath
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pbbackend._util.addresses import hide_in_text
from pbbackend.config import Config
from pbbackend.federation._held_state import SharedTensors, load_into, state_of
from pbbackend.log import Logger
from pbbackend.tracking import LogWriter

_KEPT = (Tensor, np.ndarray, np.number, np.bool_, int, float, str, bytes, list, tuple, dict, type(None))
_STATELESS = (Config, PurePath, Logger, logging.Logger, LogWriter, FunctionType, torch.dtype, torch.device)
_MORE = "<more>"  # The key for what is not a plain attribute.


class ServerPart:
    """Attributes that hold what a client's state can are checkpointed, as are optimizers and the like.

    `class Mine(Strategy, pure=True)` says that it draws nothing from the global generators, and neither keeps nor
    changes the tensors that it is given. The server then skips the seeding and the copies. It is not inherited.
    """

    __slots__ = ("__dict__", "__weakref__", "_restored", "_shared")  # These two are not in `vars`, which is the state.
    _shared: SharedTensors
    _restored: dict[str, bool]  # For each attribute that held an object at the checkpoint.

    _is_pure = True

    def __init_subclass__(cls, *, pure: bool = False, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        cls._is_pure = pure

    def state_dict(self) -> dict[str, Any]:
        """Leaves out text that holds a password. On a resume, such an attribute stays as it was made."""
        held = vars(self)
        state = {name: value for name, value in held.items() if isinstance(value, _KEPT) and not _has_password(value)}
        objects = {name: state_of(held[name]) for name in _names_of_objects(self)}
        shared = self._shared.still_held(held) if hasattr(self, "_shared") else []
        return state | ({_MORE: {"objects": objects, "shared": shared}} if objects or shared else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        state = dict(state)
        more = state.pop(_MORE, {"objects": {}, "shared": []})
        for name, value in state.items():
            if isinstance(made := vars(self).get(name), dict) and isinstance(value, dict) and made is not value:
                made.clear()  # A defaultdict or a Counter stays one.
                made.update(value)
            else:
                vars(self)[name] = value
        if hasattr(self, "_shared"):
            self._shared.tie_again(vars(self), more["shared"])
        self._restored = {
            name: saved is not None and load_into(vars(self).get(name), saved)
            for name, saved in more["objects"].items()
        }


def note_start(part: ServerPart, weights: Tensor) -> None:
    """Call it after the part's `start`."""
    part._shared = SharedTensors(vars(part), weights)


def _names_of_objects(part: ServerPart) -> list[str]:
    return [name for name, value in vars(part).items() if not isinstance(value, _KEPT + _STATELESS)]


def _has_password(value: object) -> bool:
    return isinstance(value, str) and hide_in_text(value) != value


def overrides(part: ServerPart, base: type[ServerPart], method: str) -> bool:
    return getattr(type(part), method) is not getattr(base, method)


def unsaved_attributes(part: ServerPart, base: type[ServerPart]) -> list[str]:
    """The attributes that may hold state, and that the resume has not brought back."""
    if overrides(part, base, "state_dict"):
        return []
    restored = dict.fromkeys(_names_of_objects(part), False) | getattr(part, "_restored", {})
    return [name for name, is_restored in restored.items() if not is_restored]
