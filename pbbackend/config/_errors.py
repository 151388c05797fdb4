"""The wording of a ConfigError: one line that says where, which key, what is wrong and what was probably meant."""

import re

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from pbbackend._util.addresses import hide_in_text
from pbbackend._util.wording import nearest, printable, shorten, show, suggestion
from pbbackend.config._schema import Key
from pbbackend.errors import ConfigError

_NUMERAL = re.compile(r"\s*[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?\s*")

# By pydantic's error type; the braces are filled from the error's context.
_EXPECTED = {
    "bool_type": "true or false",
    "finite_number": "a finite number",
    "float_type": "a number",
    "greater_than": "greater than {gt:g}",
    "greater_than_equal": "at least {ge:g}",
    "int_type": "a whole number",
    "less_than": "less than {lt:g}",
    "less_than_equal": "at most {le:,.10g}",
    "model_type": "a section of keys",
    "string_too_short": "text that is not empty",
    "string_type": "text",
    "tuple_type": "a list, written in square brackets",
}


class ConfigWarning(UserWarning):
    """A config loads, but some of its keys have no effect."""


def config_error(where: str, what: str) -> ConfigError:
    return ConfigError(printable(": ".join(hide_in_text(part) for part in (where, what) if part)))


def unknown_key(name: str, keys: dict[str, Key]) -> str:
    """Say that the dotted `name` does not exist, and what does."""
    section, _, leaf = name.rpartition(".")
    siblings = {_leaf(key): key for key in keys if key.rpartition(".")[0] == section}
    # The right key in the wrong section is as common as a typo.
    elsewhere = [key for key in keys if _leaf(key) == leaf]
    if not siblings and (match := nearest(name, keys)):
        advice = f"did you mean {match}?"
    elif elsewhere:
        advice = f"did you mean {' or '.join(elsewhere)}?"
    elif match := nearest(leaf, siblings):
        advice = f"did you mean {siblings[match]}?"
    elif siblings:
        advice = f"{section or 'the top level'} has {', '.join(siblings)}"
    else:
        advice = f"the top level has {', '.join(key for key in keys if '.' not in key)}"
    return f"unknown key {shorten(name)}; {advice}"


def explain(error: ValidationError, keys: dict[str, Key]) -> tuple[str, str]:
    """Return the dotted key of the first error, and a sentence about it."""
    errors = error.errors(include_url=False)
    first = next((details for details in errors if details["type"] == "extra_forbidden"), errors[0])
    name = ".".join(str(part) for part in first["loc"] if isinstance(part, str) or first["type"] == "invalid_key")
    more = f" (and {len(errors) - 1} more)" if len(errors) > 1 else ""
    return name, _sentence(name, first, keys) + more


def _sentence(name: str, details: ErrorDetails, keys: dict[str, Key]) -> str:
    kind, value, context = details["type"], details["input"], details.get("ctx", {})
    if kind in ("extra_forbidden", "invalid_key"):
        if name in keys:
            return f"{name} is written as one key; put {_leaf(name)} inside the section {name.rpartition('.')[0]}"
        return unknown_key(name, keys)
    key = keys.get(name)
    if kind == "string_type" and isinstance(details["loc"][-1], int):
        return f"{name} holds {show(value)}, but must hold only text"
    if kind == "value_error":
        return f"{name} {context['error']}" if key and not key.section else str(context["error"])
    found = f"{name} is {show(value)}"
    if kind == "literal_error" and key:
        *others, last = map(show, key.choices)
        allowed = f"{', '.join(others)} or {last}" if others else last
        return f"{found}, but must be {allowed}{suggestion(str(value), key.choices)}"
    if kind not in _EXPECTED:
        return f"{found}: {details['msg']}"
    hint = ""
    if kind in ("int_type", "float_type") and isinstance(value, str) and _NUMERAL.fullmatch(value):
        hint = f", written like {'10' if kind == 'int_type' else '0.5'} and without quotes"
    elif kind == "int_type" and isinstance(value, float) and value.is_integer():
        hint = ", written without a point or an exponent"
    return f"{found}, but must be {_EXPECTED[kind].format(**context)}{hint}"


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]
