"""Reading Python's state so that the native log call can tell when an answer that was worked out from it is stale."""

from collections.abc import Iterable
from typing import Any

from pbbackend._core import native

ABSENT: Any = ...


class Reader:
    """Each method returns what it has noted, so a change by another thread is either in the answer or noticed."""

    def __init__(self) -> None:
        self.is_blind = False  # A class has been changed so often that Python gives it no more versions.
        self._dicts: dict[int, tuple[dict[str, Any], dict[Any, Any]]] = {}
        self._lists: dict[int, tuple[list[Any], tuple[Any, ...]]] = {}
        self._types: dict[type, tuple[object, int]] = {}

    def item(self, mapping: dict[Any, Any], key: object) -> Any:
        """The value, or ABSENT."""
        _, noted = self._dicts.setdefault(id(mapping), (mapping, {}))
        return noted.setdefault(key, mapping.get(key, ABSENT))

    def attribute(self, owner: object, name: str) -> Any:
        """One that the object or module holds itself, or ABSENT."""
        return self.item(vars(owner), name)

    def has_any(self, owner: object, names: Iterable[str]) -> bool:
        return any(self.attribute(owner, name) is not ABSENT for name in names)

    def all_items(self, mapping: dict[Any, Any]) -> dict[Any, Any]:
        items = {key: self.item(mapping, key) for key in list(mapping)}
        self._dicts.setdefault(id(mapping), (mapping, {}))[1].setdefault(ABSENT, len(items))
        return items

    def members(self, items: list[Any]) -> tuple[Any, ...]:
        return self._lists.setdefault(id(items), (items, tuple(items)))[1]

    def class_of(self, instance: object) -> type:
        """Call it before looking at the class's attributes. It watches those of its bases too."""
        _, version = self._types.setdefault(type(instance), (instance, native.type_version(instance)))
        self.is_blind |= not version
        return type(instance)

    def watch(self) -> native.Watch:
        return native.Watch(tuple(self._dicts.values()), tuple(self._lists.values()), tuple(self._types.values()))
