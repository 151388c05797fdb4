"""A hub's `redact=`. Each writer applies it before a record enters its ring, so nothing that reads a ring, recovery
included, ever has the secret."""

import re
from collections.abc import Iterable, Sequence

from pbbackend._util.text import from_utf8, to_utf8
from pbbackend.errors import BadType, BadValue
from pbbackend.log.fields import pack_fields, unpack_fields

MARK = "[redacted]"
URL_PASSWORDS = "://(?#the password alone)"  # As a compiled entry, it puts "***" for the password of each URL.

# Patterns are compiled on use, since every writer imports this module.
_NAME = r"(?=.{1,32}\Z)(?:(?:[A-Z]+|[A-Z]?[a-z]+(?:[A-Z][a-z]{2,})*)(?:[_-]|\Z))+"  # api_key, X-Api-Key or apiKey.
_COLOR = r"(?:\x1b\[[\d;]{0,16}m){0,4}"
_GAP = rf"{_COLOR}[ \t]{{0,64}}{_COLOR}"
_QUOTED = r"""b?"(?:\\.|[^"\\\n])*+"?|b?'(?:\\.|[^'\\\n])*+'?"""
_LONG = r"""-----BEGIN(?s:.*?)(?:-----END[^\n]*|\Z)|[\[({][ \t]*\n(?s:.*)|(?:[\[({]|\\["'])[^\n]*"""  # In doubt, more.
# What may follow a name: a separator, and in a group the value.
_ASSIGNED = (
    r"[\w-]{0,64}(?:"
    + "|".join(
        [
            rf"""\\?["']?\]?{_GAP}(?:=>|=){_GAP}({_QUOTED}|{_LONG}|(?:(?i:bearer|basic|token) +)?\S+)""",
            rf"""\\?["']?{_GAP}:\s{{0,64}}+{_COLOR}({_QUOTED}|{_LONG}|[^\n]+)""",  # A header takes its line.
            rf"""(?:["'], ?| )({_QUOTED})""",
            r">([^<]+)",
        ]
    )
    + ")"
)
_AFTER_OPTION = rf"[\w-]{{0,64}}[ \t]+({_QUOTED}|\S+)"  # As in `--password x`.
_UNFORMATTED = " (could not be formatted with "  # The arguments follow, apart from the names that they belong to.

Source = tuple[str, int]  # A regular expression and its flags.


def sources(entries: Iterable[str | re.Pattern[str]]) -> list[Source]:
    """What the manifest keeps. Raises BadType or BadValue, and never quotes an entry, which may be the secret."""
    if isinstance(entries, str | bytes | re.Pattern) or not isinstance(entries, Iterable):
        raise BadType(f'redact must be a list, such as ["password"], not {type(entries).__name__}')
    found: list[Source] = []
    for number, entry in enumerate(entries, 1):
        text = entry.pattern if isinstance(entry, re.Pattern) else entry
        if not isinstance(text, str):
            raise BadType(f"entry {number} of redact must be text or a pattern of text, not {type(text).__name__}")
        try:
            pattern = re.compile(entry, re.IGNORECASE if entry is text and re.fullmatch(_NAME, text) else 0)
        except re.error as error:
            reason = f"is not a regular expression ({error.msg}): put literal text through re.escape"
            raise BadValue(f"entry {number} of redact {reason}") from None
        if pattern.search(""):
            raise BadValue(f"entry {number} of redact is empty, or matches empty text")
        found.append((text, pattern.flags))
        if entry is text:
            found += [(re.escape(each), 0) for each in _literal_forms(text)]
    return found


def _literal_forms(text: str) -> set[str]:
    """The entry may be a secret that only looks like a pattern, and a program may log it quoted."""
    import json

    forms = {text, json.dumps(text)[1:-1], repr(text)[1:-1]}
    return forms if re.search(r"[][$^*+?{}()|\\]", text) else forms - {text}


def _is_name(text: str, flags: int) -> bool:
    return bool(flags & re.IGNORECASE and re.fullmatch(_NAME, text))


def _clue(text: str, flags: int) -> bytes | None:
    """The literal text that every match starts with, in lower case. None if it is too short, or could be a number."""
    start = re.match(r"(?:\\b)?((?:(?:[\w :=/@,;\"'-]|\\[^\w\s])(?![*?{]))*)", text, re.ASCII)
    clue = "" if start is None or "|" in text or flags & re.VERBOSE else re.sub(r"\\(.)", r"\1", start[1]).lower()
    return clue.encode() if clue.isascii() and len(clue) > 1 and clue.strip("0123456789.+-einfa") else None


class Redactor:
    """Replaces each match. A plain word may also be a name, and then it stays and its value is replaced."""

    def __init__(self, given: Sequence[Source]) -> None:
        self._hides_in_urls = any(text == URL_PASSWORDS for text, _ in given)
        self._patterns = [(re.compile(*each), _is_name(*each)) for each in given if each[0] != URL_PASSWORDS]
        # Looking for a word in lowered text is several times as quick as a search that ignores case.
        self._words = [pattern.pattern.lower() for pattern, is_word in self._patterns if is_word]
        self._searches = [pattern.search for pattern, is_word in self._patterns if not is_word]
        self._last_fields = b"", b""
        clues = [clue for each in given if (clue := _clue(*each))]
        self.clues = tuple(set(clues)) if len(clues) == len(given) else None  # See _core/log/py_clues.h.

    def _matches(self, text: str) -> bool:
        lowered = text.lower()
        for word in self._words:
            if word in lowered:
                return True
        for search in self._searches:  # noqa: SIM110 - This runs for every record.
            if search(text):
                return True
        return False

    def text(self, text: str) -> str:
        if self._hides_in_urls and "://" in text:
            from pbbackend._util.addresses import hide_in_text

            text = hide_in_text(text)
        if not self._matches(text):
            return text
        parts: list[str] = []
        end = 0
        for start, stop in sorted(self._secret_spans(text)):
            if start > end or not parts:
                parts += [text[end:start], MARK]
            end = max(end, stop)
        return "".join(parts) + text[end:]

    def _secret_spans(self, text: str) -> Iterable[tuple[int, int]]:
        """All in the original text, so that one entry's mark cannot hide a match from another."""
        if (at := text.find(_UNFORMATTED)) >= 0:
            yield at + len(_UNFORMATTED), len(text)
        for pattern, is_word in self._patterns:
            pos = 0
            while pos < len(text) and (found := pattern.search(text, pos)):
                start, stop = found.span()
                is_option = is_word and text[start - 1 : start] == "-"
                assigned = re.compile(_ASSIGNED).match(text, stop)
                if assigned := assigned or (re.compile(_AFTER_OPTION).match(text, stop) if is_option else None):
                    start, stop = assigned.start(assigned.lastindex or 0) if is_word else start, assigned.end()
                if stop > start:
                    yield start, stop
                pos = max(stop, pos + 1)

    def fields(self, fields: dict[str, object]) -> dict[str, object]:
        """Takes what `plain_fields` returns."""
        return {self._key(key): MARK if self._matches(key) else self._value(each) for key, each in fields.items()}

    def _value(self, value: object) -> object:
        if isinstance(value, dict):
            return self.fields(value)
        if isinstance(value, list):
            names = [self._is_name(member) for member in value]  # As of a header, or an option on a command line.
            members = zip(value, names, [False, *names], strict=False)
            return [MARK if follows else each if is_name else self._value(each) for each, is_name, follows in members]
        if isinstance(value, str):
            return self.text(value)
        return MARK if type(value) in (int, float) and any(search(str(value)) for search in self._searches) else value

    def _is_name(self, member: object) -> bool:
        if not isinstance(member, str) or not any(word in member.lower() for word in self._words):
            return False
        return bool(re.fullmatch(r"b'[\w-]+'|[\w-]+", member)) and not any(search(member) for search in self._searches)

    def _key(self, key: str) -> str:
        is_url = self._hides_in_urls and "://" in key
        return self.text(key) if is_url or any(search(key) for search in self._searches) else key

    def __call__(self, message: bytes, fields: bytes, exception: bytes) -> tuple[bytes, bytes, bytes]:
        """A record's encoded parts, redacted."""
        if self.clues is not None and not exception:
            lowered = (message + fields).lower()
            if not any(clue in lowered for clue in self.clues):
                return message, fields, exception
        last = self._last_fields
        if fields != last[0]:
            last = self._last_fields = fields, pack_fields(self.fields(unpack_fields(fields)))
        if self._matches(text := from_utf8(message)) or self._hides_in_urls:
            message = to_utf8(self.text(text))
        return message, last[1], exception and to_utf8(self.text(from_utf8(exception)))
