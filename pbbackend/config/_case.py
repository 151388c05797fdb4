"""Keys and choices in any letter case, rewritten as the schema spells them."""

from typing import Any

from pbbackend._util.wording import show, spelt_as
from pbbackend.config._faults import fault
from pbbackend.config._schema import Key


def respell(values: dict[str, Any], keys: dict[str, Key], *, origin: str, prefix: str = "") -> dict[str, Any]:
    """A copy of `values`. What is unknown stays for validation to report, and the inside of `args` is the user's."""
    result: dict[str, Any] = {}
    written: dict[str, str] = {}
    for name, value in values.items():
        key = keys.get(prefix + name.strip().lower()) if isinstance(name, str) and "." not in name else None
        if key is None:
            result[name] = value
            continue
        if (other := written.setdefault(key.name, name)) != name:
            raise fault(origin, f"{key.name} is set twice, as {show(other)} and as {show(name)}")
        if key.section and isinstance(value, dict):
            value = respell(value, keys, origin=origin, prefix=f"{key.name}.")
        result[key.name.removeprefix(prefix)] = respell_choice(value, key)
    return result


def respell_choice(value: object, key: Key) -> object:
    return spelt_as(value, key.choices + key.builtins) if isinstance(value, str) else value
