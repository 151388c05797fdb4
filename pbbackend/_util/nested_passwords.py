"""Passwords in the URLs that settings and saved state hold, at any depth, as values or as keys."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pbbackend._util.addresses import hide_in_text, without_password


def without_passwords(value: Any) -> Any:
    """For settings. An address loses its password and still works, and one inside other text gets "***"."""
    return _change_urls(value, _without_password)


def with_hidden_passwords(state: Any) -> Any:
    """URLs that differ only in their passwords stay apart, as "***", "****" and so on."""
    alike: dict[str, dict[str, int]] = defaultdict(dict)

    def hide(text: str) -> str:
        if (hidden := hide_in_text(text)) == text:
            return text
        number = alike[hidden].setdefault(text, len(alike[hidden]))
        return hidden.replace("***", "***" + "*" * number, 1)

    return _change_urls(state, hide)


def with_passwords_from(state: Any, live: object) -> Any:
    """Undoes `with_hidden_passwords`, for each URL that `live` has too. Its password there may be another, or none."""
    found = defaultdict(list)
    for text in dict.fromkeys(_urls_in(live, set())):
        found[_without_password(text)].append(text)

    def restore(text: str) -> str:
        if not (stars := re.search(r"\*\*\*(\**)", text)) or not (alike := found.get(_without_password(text))):
            return text
        with_password = [each for each in alike if hide_in_text(each) != each] or alike
        return with_password[len(stars[1]) % len(with_password)]

    return _change_urls(state, restore) if found else state


def _without_password(text: str) -> str:
    return hide_in_text(without_password(text) if re.match(r"[\w+.-]+://", text) else text)


def _change_urls(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value) if ":/" in value else value
    if isinstance(value, Mapping):
        return {_change_urls(key, change): _change_urls(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)([_change_urls(item, change) for item in value])
    return value


def _urls_in(value: object, seen: set[int]) -> Iterator[str]:
    if isinstance(value, str) and ":/" in value:
        yield value
    elif isinstance(value, Mapping | list | tuple) and id(value) not in seen:
        seen.add(id(value))
        for item in itertools.chain(*value.items()) if isinstance(value, Mapping) else value:
            yield from _urls_in(item, seen)
