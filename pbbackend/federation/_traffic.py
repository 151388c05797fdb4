"""The size of what a strategy and its clients send beside the model."""

from collections.abc import Mapping


def bytes_in(value: object) -> int:
    """Of the values alone, with no names or framing. A plain number takes 8."""
    if isinstance(value, Mapping):
        return sum(map(bytes_in, value.values()))
    if isinstance(value, list | tuple):
        return sum(map(bytes_in, value))
    if isinstance(value, str | bytes):
        return len(value.encode(errors="replace") if isinstance(value, str) else value)
    return 0 if value is None else getattr(value, "nbytes", 8)
