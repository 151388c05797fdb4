"""Pieces of messages: values as a user would type them, counts, and the name that was probably meant."""

import json
import unicodedata
from collections.abc import Iterable
from difflib import get_close_matches

_LONGEST_VALUE = 80


def printable(text: str) -> str:
    """Spell out control and invisible characters."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def show(value: object) -> str:
    """Spell a value as a config file would, cut to a readable length."""
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError):
        text = repr(value)
    return shorten(text)


def shorten(text: str) -> str:
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."


def suggestion(word: str, choices: Iterable[str]) -> str:
    """The ending of a message that offers the nearest choice, or nothing if none is near."""
    match = nearest(word, choices)
    return f"; did you mean {show(match)}?" if match else ""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def fold(name: str) -> str:
    """What two spellings of a name share when they differ in case, in spacing, or in how an accent is stored."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


def spelt_as(name: str, names: Iterable[str]) -> str:
    """The one of `names` that `name` is a spelling of, or else `name` itself."""
    folded = fold(name)
    matches = [other for other in names if fold(other) == folded]
    return matches[0] if len(matches) == 1 else name


def nearest(word: str, choices: Iterable[str]) -> str | None:
    by_folded = {fold(choice): choice for choice in choices}
    matches = get_close_matches(fold(word)[:200], by_folded, n=3)
    # By letters in common alone, "asinc" is nearer to "basic" than to "async". People rarely get the first one wrong.
    matches.sort(key=lambda match: match[:1] != fold(word)[:1])
    return by_folded[matches[0]] if matches else None
