"""A message of the user's own, from the command line."""

import argparse
import json
import logging
import re
import unicodedata
from collections.abc import Callable
from typing import Any

from logbench.messages import Message, render

_MAX_CHARACTERS = 100_000
_MAX_DEPTH = 8
_TAKEN_NAMES = {*vars(logging.makeLogRecord({})), "message", "asctime", "taskName"}
_CONVERSION = re.compile(r"%(?:\([^)]*\))?[-#0+]*\d*(?:\.\d+)?[sdifegrxa]")


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("your own message, logged with the same values each time").add_argument
    add("--message", metavar="TEXT", help='as for logging: "user %%s paid %%.2f"')
    add("--args", type=_json(list, "list", '["ann", 3.5]'), metavar="JSON", help="""its arguments: '["ann", 3.5]'""")
    add("--fields", type=_json(dict, "object", '{"region": "eu"}'), metavar="JSON", help="an object, given as extra=")


def _json(kind: type, name: str, example: str) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            value = json.loads(text, object_pairs_hook=_without_repeats)
        except (ValueError, RecursionError) as error:
            raise argparse.ArgumentTypeError(
                f"received {text[:200]!a}, which is not JSON ({error}). Put straight double quotes around each text, "
                f"and single quotes around the whole, so that the shell leaves it alone: '{example}'"
            ) from None
        if not isinstance(value, kind):
            raise argparse.ArgumentTypeError(f"received {text[:200]!a}, but needs a JSON {name}, such as '{example}'")
        return value

    return parse


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise argparse.ArgumentTypeError(f"the key {repeated[0]!r} is given twice")
    return dict(pairs)


def _check_text(text: str, what: str) -> None:
    """Each logger escapes these in its own way, or not at all, so there would be no one line to check for."""
    for character in text:
        if (category := unicodedata.category(character)) == "Cs":
            raise ValueError(f"{what} is not valid Unicode: it holds {character!a}")
        if category in ("Cc", "Zl", "Zp"):
            raise ValueError(f"{what} holds the control character {character!a}, but the check needs one plain line")
    if len(text) > _MAX_CHARACTERS:
        raise ValueError(f"{what} has {len(text):,} characters, and the benchmark takes {_MAX_CHARACTERS:,}")


def _check_field(value: Any, what: str, depth: int = 0) -> None:
    if depth > _MAX_DEPTH:
        raise ValueError(f"{what} is nested more than {_MAX_DEPTH} deep")
    if isinstance(value, str):
        _check_text(value, what)
    elif isinstance(value, dict | list):
        for member in [*value, *value.values()] if isinstance(value, dict) else value:
            _check_field(member, what, depth + 1)
    elif value is not None and not -(2**63) <= value < 2**63:
        raise ValueError(f"{what} holds {value}, but the benchmark takes finite numbers under 2**63: give it as text")


def from_options(options: argparse.Namespace) -> Message | None:
    """None without --message. Raises ValueError, with the reason for the user."""
    template, arguments, fields = options.message, options.args or [], options.fields or {}
    if template is None:
        if options.args is not None or options.fields is not None:
            raise ValueError("--args and --fields need a --message")
        return None
    if not template.strip():
        raise ValueError("--message is empty")
    if options.args is None and (found := _CONVERSION.search(template.replace("%%", ""))):
        raise ValueError(f"--message has {found[0]}, but there are no --args. To log it as it is, add --args '[]'")
    try:
        text = render(template, arguments)
    except (TypeError, ValueError, KeyError, OverflowError, MemoryError) as error:
        reason = f"the key {error} is missing" if isinstance(error, KeyError) else str(error)
        hint = ". Places are written as for logging, %s and not {}" if re.search(r"\{[^}]*\}", template) else ""
        raise ValueError(f"--message {template!r} does not fit --args {arguments!r}: {reason}{hint}") from None
    _check_text(text, "--message with its --args" if arguments else "--message")
    for key, value in fields.items():
        if key in _TAKEN_NAMES:
            raise ValueError(f"--fields has {key!r}, which logging keeps for itself and refuses in extra=")
        if not re.fullmatch(r"[^\W\d][\w.-]*", key):
            raise ValueError(
                f"--fields has {key!r}, but a name in a format needs a letter, then letters, digits or _.-"
            )
        _check_field(value, f"{key!r} of --fields")
    named = {f"argument_{number}": value for number, value in enumerate(arguments)}
    extra = {key: f"field_{number}" for number, key in enumerate(fields)}
    constants = named | {name: fields[key] for key, name in extra.items()}
    return Message("own", "your message", template, tuple(named), extra=extra, constants=constants)
