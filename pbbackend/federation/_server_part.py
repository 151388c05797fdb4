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
from pbbackend.log import Logger
from pbbackend.tracking import LogWriter

_KEPT = (Tensor, np.ndarray, np.number, np.bool_, int, float, str, bytes, list, tuple, dict, type(None))
_STATELESS = (Config, PurePath, Logger, logging.Logger, LogWriter, FunctionType, torch.dtype, torch.device)


class ServerPart:
    """Attributes that hold what a client's state can are checkpointed.

    `class Mine(Strategy, pure=True)` says that it draws nothing from the global generators, and neither keeps nor
    changes the tensors that it is given. The server then skips the seeding and the copies. It is not inherited.
    """

    _is_pure = True

    def __init_subclass__(cls, *, pure: bool = False, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        cls._is_pure = pure

    def state_dict(self) -> dict[str, Any]:
        """Leaves out text that holds a password. On a resume, such an attribute stays as it was made."""
        return {
            name: value for name, value in vars(self).items() if isinstance(value, _KEPT) and not _has_password(value)
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, value in state.items():
            if isinstance(made := vars(self).get(name), dict) and isinstance(value, dict) and made is not value:
                made.clear()  # A defaultdict or a Counter stays one.
                made.update(value)
            else:
                vars(self)[name] = value


def _has_password(value: object) -> bool:
    return isinstance(value, str) and hide_in_text(value) != value


def overrides(part: ServerPart, base: type[ServerPart], method: str) -> bool:
    return getattr(type(part), method) is not getattr(base, method)


def unsaved_attributes(part: ServerPart, base: type[ServerPart]) -> list[str]:
    """The attributes that may hold state, and that a checkpoint leaves out."""
    if overrides(part, base, "state_dict"):
        return []
    return [name for name, value in vars(part).items() if not isinstance(value, _KEPT + _STATELESS)]
