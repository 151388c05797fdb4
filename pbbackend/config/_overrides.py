"""Overrides: "section.key=value" strings that replace the values from a file or a mapping."""

import re
import tomllib
from collections.abc import Iterable
from typing import Any

from pbbackend._util.wording import show
from pbbackend.config._case import normalize_choice
from pbbackend.config._errors import config_error, unknown_key
from pbbackend.config._schema import Key


def apply_overrides(
    values: dict[str, Any], overrides: Iterable[str], keys: dict[str, Key], *, origin: str
) -> dict[str, str]:
    """Set each override in `values`, in order. Returns the last override of each key."""
    if isinstance(overrides, str):
        raise config_error(origin, f"overrides must be a list of strings, such as [{show(overrides)}]")
    applied = {}
    for override in overrides:
        where = describe_origin(origin, [override])
        name, equals, text = (part.strip() for part in override.partition("="))
        if not name or not equals or "://" in name:  # There the "=" may be a part of a password.
            raise config_error(where, "an override must have the form section.key=value")
        words = name.split(".")
        name = ".".join([*map(str.lower, words[:2]), *words[2:]])  # Further down are the names of a user's arguments.
        in_table = any(key.has_free_keys and name.startswith(f"{key.name}.") for key in keys.values())
        if name not in keys and not in_table:
            raise config_error(where, unknown_key(name, keys))
        if not in_table and keys[name].section:
            example = next(key for key in keys if key.startswith(f"{name}."))
            raise config_error(where, f"{name} is a section; override one of its keys, such as {example}")
        if in_table:
            store(values, name, _parse(text, is_text=False))
        elif not text and keys[name].field.default is None:
            store(values, name, None)  # TOML has no null.
        elif str in keys[name].item_parts:
            store(values, name, _parse_texts(text))
        else:
            store(values, name, normalize_choice(_parse(text, is_text=keys[name].is_text), keys[name]))
        applied[name] = override
    return applied


def describe_origin(origin: str, overrides: list[str]) -> str:
    """Name where a bad value came from: the file, if any, and the overrides that had a part in it."""
    if not overrides:
        return origin
    listed = f"override {', '.join(map(show, overrides))}"
    return f"{origin} with {listed}" if origin else listed


def _parse(text: str, *, is_text: bool) -> object:
    try:
        (value,) = tomllib.loads(f"value = {text}").values()
    except (ValueError, RecursionError):
        return {"true": True, "false": False}.get(text.lower(), text) if not is_text else text
    return text if is_text and not isinstance(value, str) else value


def _parse_texts(text: str) -> object:
    """A list of texts may lack its quotes, which a shell removes."""
    value = _parse(text, is_text=False)
    if isinstance(value, str) and re.fullmatch(r"""\[[^"']*\]""", text):
        return [item.strip() for item in text[1:-1].split(",")]
    return value


def store(values: dict[str, Any], name: str, value: object) -> None:
    *sections, leaf = name.split(".")
    for section in sections:
        values = values.setdefault(section, {})
        if not isinstance(values, dict):
            return  # Validation reports the section itself.
    values[leaf] = value
