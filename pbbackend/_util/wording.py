"""Pieces of messages: values as a user would type them, counts, and the name that was probably meant."""

import json
import unicodedata
from collections.abc import Iterable, Sequence
from difflib import get_close_matches

from pbbackend._util.addresses import hide_in_value

_LONGEST_VALUE = 80


def printable(text: str) -> str:
    """Escape control and invisible characters."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def show(value: object) -> str:
    """Format a value as a config file would, cut to a readable length."""
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError):
        text = repr(value)
    return shorten(text)


def shorten(text: str) -> str:
    """Cut a value to a readable length. A password in it is hidden first, since a cut one cannot be found."""
    text = hide_in_value(text)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."


def suggestion(word: str, choices: Iterable[str]) -> str:
    """The ending of a message that offers the nearest choice, or nothing if none is near."""
    match = nearest(word, choices)
    return f"; did you mean {show(match)}?" if match else ""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Sequence[str], most: int = 12) -> str:
    shown = ", ".join(map(shorten, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def normalize_name(name: str) -> str:
    """Make names equal that differ only in case, in spacing, or in how an accent is stored."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


def match_name(name: str, names: Iterable[str]) -> str:
    """The one of `names` that equals `name` after `normalize_name`. If none does, or several do, `name` itself."""
    normalized = normalize_name(name)
    matches = [other for other in names if normalize_name(other) == normalized]
    return matches[0] if len(matches) == 1 else name


def nearest(word: str, choices: Iterable[str]) -> str | None:
    by_normalized = {normalize_name(choice): choice for choice in choices}
    matches = get_close_matches(normalize_name(word)[:200], by_normalized, n=3)
    # Prefer the same first letter, which is rarely mistyped: difflib puts "asinc" nearer to "basic" than to "async".
    matches.sort(key=lambda match: match[:1] != normalize_name(word)[:1])
    return by_normalized[matches[0]] if matches else None
