"""Recognising a library's types without importing it."""

import sys


def is_instance(value: object, module: str, name: str) -> bool:
    """Like isinstance, without importing a module that the value then cannot be from."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(value, kind)
