"""Tensors that one client would leave for the next in the `collate` object, or on its own class.

Unlike a model, these often hold data and caches. So dicts, long lists and large arrays are not looked into, and an
object is left alone for as long as it holds the same tensors.
"""

import operator
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from pbbackend.training._snapshot import Snapshot, is_machinery

_MOST_ITEMS = 64
_MOST_BYTES = 1 << 24
_STATE = Tensor, np.ndarray, nn.Module
_DEPTH = 4


class Leftovers:
    def __init__(self, roots: Iterable[object]) -> None:
        self._owners: list[tuple[Any, dict[str, Any]]] = []  # With their attributes.
        self._lists: list[tuple[Any, list[Any]]] = []
        self._skipped: set[int] = set()
        self._found: list[object] = []
        seen, level = set[int](), list(roots)
        for _ in range(_DEPTH):
            level = list({id(value): value for value in level if id(value) not in seen}.values())
            seen.update(map(id, level))
            level = [held for value in level for held in self._record(value)]
        self._states = [list(self._state_in(attributes.values())) for _, attributes in self._owners]
        self._values = Snapshot(self._found, managed=(), most_bytes=_MOST_BYTES)

    def _record(self, value: Any) -> Iterable[object]:
        """Returns what it holds."""
        if isinstance(value, (*_STATE, FunctionType)):
            self._found.append(value)
        elif isinstance(value, list | tuple | deque):
            if len(value) <= _MOST_ITEMS:
                self._lists += [] if isinstance(value, tuple) else [(value, list(value))]
                return [each for each in value if not isinstance(each, type)]
            self._skipped.add(id(value))
        elif isinstance(value, MethodType):
            return [value.__self__]
        elif isinstance(value, partial):
            return [value.func, *value.args, *value.keywords.values()]
        elif _is_users(value):
            self._owners.append((value, attributes := _attributes(value)))
            held = [each for each in attributes.values() if not isinstance(each, type | FunctionType)]
            return [*held, *(value.__mro__[1:] if isinstance(value, type) else [type(value)])]
        return ()

    def _state_in(self, values: Iterable[Any]) -> Iterator[object]:
        for each in values:
            if isinstance(each, _STATE):
                yield each
            elif isinstance(each, list | tuple | deque) and id(each) not in self._skipped:
                yield from self._state_in(each if len(each) <= _MOST_ITEMS else [each[0], each[-1]])

    def remove(self) -> None:
        """An object gets all its attributes back, so that a flag such as `is_loaded` stays true to its tensor."""
        has_changed = False
        for (owner, attributes), state in zip(self._owners, self._states, strict=True):
            found = list(self._state_in((now := _attributes(owner)).values()))
            if len(found) != len(state) or not all(map(operator.is_, found, state)):
                has_changed = True
                kind: Any = type if isinstance(owner, type) else object
                for name in now.keys() - attributes.keys():
                    kind.__delattr__(owner, name)
                for name in (name for name, held in attributes.items() if name not in now or now[name] is not held):
                    kind.__setattr__(owner, name, attributes[name])
        for held, items in self._lists if has_changed else ():
            held.clear()
            held.extend(items)
        if self._found:
            self._values.restore()


def _is_users(value: object) -> bool:
    kind = value if isinstance(value, type) else type(value)
    return hasattr(value, "__dict__") and not isinstance(value, dict | ModuleType) and not is_machinery(kind)


def _attributes(owner: object) -> dict[str, Any]:
    return {name: held for name, held in vars(owner).items() if not name.startswith("__")}
