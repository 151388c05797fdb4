"""A published version of a model's weights, and how a stub loads it.

Each version has an arena of its own, which is written once, before anyone else can see it, and travels with every
call. So there is nothing to lock and nothing for a dead reader to leave held: the kernel frees the memory when the
last descriptor of it closes.
"""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, NamedTuple

from pbbackend.errors import BadType
from pbbackend.ipc import Arena

if TYPE_CHECKING:
    from torch import nn


class Published(NamedTuple):
    """Arrives in a stub as a plain tuple."""

    version: int
    identity: bytes  # Numbers repeat: between runs, and after a resume from an older checkpoint.
    arena: Arena


_loaded: weakref.WeakKeyDictionary[nn.Module, bytes] = weakref.WeakKeyDictionary()


def load_version(model: nn.Module, published: object) -> int:
    """Gives `model` the weights that `LiveModel.newest` returned, unless it has them already. Returns their version.

    The weights are copied, so later versions do not change them.
    """
    match published:
        case (int(version), bytes(identity), Arena() as arena):
            if _loaded.get(model) != identity:
                _loaded.pop(model, None)  # A load that fails may leave the weights of two versions.
                model.load_state_dict(arena.view())
                _loaded[model] = identity
            return version
    raise BadType(f"load_version needs what LiveModel.newest() returned, not {type(published).__name__}")
