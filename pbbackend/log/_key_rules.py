"""Where fields go in a schema that has keys of its own. _core/log/attributes.h applies the rules."""

from collections.abc import Iterable

from pbbackend._util.text import to_utf8

_PREFIX, _SKIP = 1, 2
_ASIDE = "fields."
_CONVENTIONAL = {"service": "service.name", "version": "service.version"}


def _rule(bits: int, name: str, replacement: str = "") -> bytes:
    return bytes([bits]) + b"".join(
        len(each).to_bytes(4, "little") + each for each in map(to_utf8, (name, replacement))
    )


def conventional_names(hub_fields: tuple[str, ...]) -> dict[str, str]:
    """What ECS and OpenTelemetry both call those of a hub's fields."""
    return {old: new for old, new in _CONVENTIONAL.items() if old in hub_fields and new not in hub_fields}


def rename(names: dict[str, str]) -> bytes:
    return b"".join(_rule(0, old, new) for old, new in names.items())


def skip(names: Iterable[str]) -> bytes:
    return b"".join(_rule(_SKIP, name) for name in names)


def skip_the_rest() -> bytes:
    return _rule(_PREFIX | _SKIP, "")


def set_aside(names: Iterable[str], prefixes: Iterable[str] = ()) -> bytes:
    """Puts `fields.` before these keys, and before those that have it already, so that no two become one."""
    exact = b"".join(_rule(0, name, _ASIDE + name) for name in names)
    return exact + b"".join(_rule(_PREFIX, prefix, _ASIDE + prefix) for prefix in [*prefixes, _ASIDE])


def aside(name: str, reserved: Iterable[str]) -> str:
    """The key that `set_aside(reserved)` gives a field."""
    return _ASIDE + name if name in reserved or name.startswith(_ASIDE) else name
