"""Keys and choices in any letter case, rewritten as the schema spells them."""

from typing import Any

from pbbackend._util.wording import match_name, show
from pbbackend.config._errors import config_error
from pbbackend.config._schema import Key


def normalize_case(values: dict[str, Any], keys: dict[str, Key], *, origin: str, prefix: str = "") -> dict[str, Any]:
    """A copy of `values`. Unknown keys are left for validation to report, and keys in `args` are not changed."""
    result: dict[str, Any] = {}
    written: dict[str, str] = {}
    for name, value in values.items():
        key = keys.get(prefix + name.strip().lower()) if isinstance(name, str) and "." not in name else None
        if key is None:
            result[name] = value
            continue
        if (other := written.setdefault(key.name, name)) != name:
            raise config_error(origin, f"{key.name} is set twice, as {show(other)} and as {show(name)}")
        if key.section and isinstance(value, dict):
            value = normalize_case(value, keys, origin=origin, prefix=f"{key.name}.")
        result[key.name.removeprefix(prefix)] = normalize_choice(value, key)
    return result


def normalize_choice(value: object, key: Key) -> object:
    return match_name(value, key.choices + key.builtins) if isinstance(value, str) else value
