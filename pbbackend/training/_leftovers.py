"""What one client would leave for the next in `collate`, or on its own class.

Unlike a model, these often hold data, and libraries' objects with their caches. So large values are not looked into,
and some objects are left alone for as long as they hold the same tensors.
"""

import contextlib
import functools
import itertools
import sys
from collections import deque
from collections.abc import Iterable
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from pbbackend._util.user_code import is_installed
from pbbackend.log import Logger
from pbbackend.training._snapshot import Snapshot, is_machinery, same_items

_MOST_ITEMS, _MOST_BYTES = 256, 1 << 24  # In one attribute.
_DEPTH = 4  # Of objects in objects.
_STATE = Tensor, np.ndarray, nn.Module
_CONTAINERS = dict, list, set, deque, tuple
_UNSET = object()


class Leftovers:
    """A change to one of the user's own objects puts all of them back, so that a flag such as `is_loaded` stays true.

    With `shares_process`, only a change of tensors does, since the user's program may read what clients note there.
    The run's `model` is left alone: it has a client's weights by the time of `remove`.
    """

    def __init__(
        self, root: object, *, shares_process: bool, model: nn.Module | None = None, log: Logger | None = None
    ) -> None:
        self._root, self._shares_process, self._log = root, shares_process, log
        self._of_model = [] if model is None else [*model.modules(), *model.parameters(), *model.buffers()]
        self._told: set[str] = set()
        self.record()

    def record(self) -> None:
        """From now on, `remove` goes back to how things are now."""
        self._holders: list[_Holder] = []
        found, seen, level = list[object](), set[int](), _within(self._root)
        for depth in range(_DEPTH + 1):
            values, level = [each.__self__ if isinstance(each, MethodType) else each for each in level], []
            for value in (each for each in values if id(each) not in seen):
                seen.add(id(value))
                if isinstance(value, _STATE):
                    found.append(value)
                elif depth < _DEPTH and _can_hold(value):
                    self._holders.append(holder := _Holder(value, is_own=not depth or _is_own(value)))
                    level += holder.held
        self._values = Snapshot(found, managed=(), most_bytes=_MOST_BYTES, skipped=self._of_model) if found else None

    def remove(self) -> None:
        changes = [each.changed(only_tensors=self._shares_process or not each.is_own) for each in self._holders]
        for holder, names in zip(self._holders, changes, strict=True) if any(changes) else ():
            if names or holder.is_own:
                holder.restore()
            for name in names:
                self._tell(f"{holder.name}.{name}")
        if self._values is not None:
            self._values.restore()

    def _tell(self, name: str) -> None:
        if self._log is not None and name not in self._told:
            self._told.add(name)
            self._log.warning(
                "%s is put back after each task, so that no client finds another's: keep a client's own in self.state, "
                "and a cache in a function with functools.cache",
                name,
            )


class _Holder:
    """An object, a class or a function, with its attributes or variables and the containers in them."""

    def __init__(self, owner: Any, *, is_own: bool) -> None:
        self.is_own = is_own
        self.name = _definition_of(owner).__name__
        self._owner = owner
        self._attributes = _attributes(owner)
        contents = {name: _within(value) for name, value in self._attributes.items()}
        self._large = {name for name, found in contents.items() if len(found) > _MOST_ITEMS}
        self._contents = {name: found[:1] if name in self._large else found for name, found in contents.items()}
        small = [found for name, found in contents.items() if name not in self._large]
        self._containers = [
            (each, list(_items(each))) for found in small for each in found if isinstance(each, _CONTAINERS)
        ]
        # What a method refers to belongs to the program around the class.
        apart = (type, FunctionType) if isinstance(owner, type) else type
        self.held = [
            each for found in small if _bytes_in(found) <= _MOST_BYTES for each in found if not isinstance(each, apart)
        ]
        self.held += owner.__mro__[1:] if isinstance(owner, type) else [type(owner)]

    def changed(self, *, only_tensors: bool) -> list[str]:
        now, names = _attributes(self._owner), []
        for name in self._attributes | now:
            before, value = self._contents.get(name, [_UNSET]), now.get(name, _UNSET)
            after = [value] if name in self._large and value is before[0] else _within(value)
            if not same_items(after, before) and not (only_tensors and same_items(_state(after), _state(before))):
                names.append(name)
        return names

    def restore(self) -> None:
        now = _attributes(self._owner)
        for name in self._attributes | now:
            if now.get(name, _UNSET) is not (value := self._attributes.get(name, _UNSET)):
                _assign(self._owner, name, value)
        for container, items in self._containers:
            if not same_items(list(_items(container)), items):
                _refill(container, items)


def _within(value: object) -> list[object]:
    """The value and all that is in its containers, up to one more than _MOST_ITEMS."""
    found = [value]
    for each in found:  # It grows meanwhile.
        if isinstance(each, _CONTAINERS):
            found.extend(itertools.islice(_items(each), _MOST_ITEMS + 1 - len(found)))
    return found


def _items(container: Any) -> Iterable[object]:
    return itertools.chain.from_iterable(container.items()) if isinstance(container, dict) else iter(container)


def _refill(container: Any, items: list[object]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            container[key] = value
    else:
        container.update(items) if isinstance(container, set) else container.extend(items)


def _state(values: Iterable[object]) -> list[object]:
    return [each for each in values if isinstance(each, _STATE)]


def _bytes_in(values: Iterable[object]) -> int:
    arrays = (each for each in values if isinstance(each, Tensor | np.ndarray))
    return sum(each.itemsize * (each.numel() if isinstance(each, Tensor) else each.size) for each in arrays)


def _can_hold(value: object) -> bool:
    if isinstance(value, FunctionType | functools.partial):
        return True
    return not isinstance(value, (*_CONTAINERS, ModuleType)) and not is_machinery(_definition_of(value))


def _definition_of(value: object) -> Any:
    return value if isinstance(value, type | FunctionType) else type(value)


def _is_own(value: object) -> bool:
    return isinstance(value, functools.partial) or not _is_library(_definition_of(value).__module__)


@functools.cache
def _is_library(module: str) -> bool:
    return module != "__main__" and is_installed(getattr(sys.modules.get(module), "__file__", None) or "")


def _attributes(owner: Any) -> dict[str, Any]:
    found = dict(getattr(owner, "__dict__", {}))
    if isinstance(owner, FunctionType):
        found["defaults"] = owner.__defaults__
        for name, cell in _cells(owner).items():
            with contextlib.suppress(ValueError):  # The variable has no value.
                found[name] = cell.cell_contents
    elif isinstance(owner, functools.partial):
        found |= {"func": owner.func, "args": owner.args, "keywords": owner.keywords}
    elif not isinstance(owner, type):
        members = (each for kind in type(owner).__mro__ if "__slots__" in vars(kind) for each in vars(kind).items())
        slots = [name for name, each in members if isinstance(each, MemberDescriptorType)]
        found |= {name: getattr(owner, name) for name in slots if hasattr(owner, name)}
    return {name: value for name, value in found.items() if not name.startswith("__")}


def _cells(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _assign(owner: Any, name: str, value: object) -> None:
    if isinstance(owner, FunctionType) and name in (cells := _cells(owner)):
        owner, name = cells[name], "cell_contents"
    kind: Any = type if isinstance(owner, type) else object
    kind.__delattr__(owner, name) if value is _UNSET else kind.__setattr__(owner, name, value)
