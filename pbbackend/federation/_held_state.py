"""The state of a strategy or a selection that is more than plain values: objects, and tensors that share memory."""

import random
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pbbackend._runfolder import state_files
from pbbackend.errors import BadType

Path = tuple[Any, ...]  # An attribute's name, and then keys and indexes.


def state_of(held: Any) -> Any:
    """Of an optimizer, a module, a generator, a set or a deque. None for what a checkpoint cannot hold."""
    if isinstance(held, set | deque):
        state: Any = list(held)
    elif isinstance(held, np.random.Generator):
        state = held.bit_generator.state
    elif isinstance(held, np.random.RandomState | torch.Generator):
        state = held.get_state()
    elif type(held) is random.Random:
        state = held.getstate()
    elif hasattr(held, "state_dict") and hasattr(held, "load_state_dict") and not isinstance(held, type):
        state = held.state_dict()
    else:
        return None
    try:
        state_files.dumps(state)
    except BadType:
        return None
    return state


def load_into(held: Any, state: Any) -> bool:
    """False if it is not such an object, as when the run made it only after `start`."""
    if isinstance(held, set | deque):
        held.clear()
        held.update(state) if isinstance(held, set) else held.extend(state)
    elif isinstance(held, np.random.Generator):
        held.bit_generator.state = state
    elif isinstance(held, np.random.RandomState | torch.Generator):
        held.set_state(state)
    elif isinstance(held, random.Random):
        held.setstate(state)
    elif hasattr(held, "load_state_dict"):
        held.load_state_dict(state)
    else:
        return False
    return True


class SharedTensors:
    """The attributes' tensors that `start` left tied to something: views of the weights or of each other, and
    parameters, which an optimizer holds. A resume must fill these in place, for as long as the part has kept them.
    """

    def __init__(self, attributes: Mapping[str, Any], weights: Tensor) -> None:
        found = dict(_tensors_in(attributes, ()))
        users = Counter(map(_memory_of, [weights, *found.values()]))
        self._made = {path: each for path, each in found.items() if each.requires_grad or users[_memory_of(each)] > 1}

    def still_held(self, attributes: Mapping[str, Any]) -> list[Path]:
        found = dict(_tensors_in(attributes, ())) if self._made else {}
        return [path for path, made in self._made.items() if found.get(path) is made]

    @torch.no_grad()
    def tie_again(self, attributes: dict[str, Any], paths: list[Path]) -> None:
        """`attributes` hold the loaded copies."""
        for path in filter(self._made.__contains__, paths):
            holder = attributes
            for key in path[:-1]:
                holder = holder[key]
            holder[path[-1]] = self._made[path].copy_(holder[path[-1]])


def _tensors_in(value: Any, path: Path) -> Iterator[tuple[Path, Tensor]]:
    if isinstance(value, Tensor) and value.layout == torch.strided:
        yield path, value
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tensors_in(item, (*path, key))


def _memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
