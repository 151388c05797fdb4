"""A hub's `redact=`. Each writer applies it before a record enters its ring, so nothing that reads a ring, recovery
included, ever has the secret."""

import re
from collections.abc import Iterable, Sequence

from pbbackend._util.text import from_utf8, to_utf8
from pbbackend.errors import BadType, BadValue
from pbbackend.log.fields import pack_fields, unpack_fields

MARK = "[redacted]"

_WORD = re.compile(r"[A-Za-z_-]+")
# What follows a name: `=x`, `: x`, `": "x y"`, `_hash=x` or `', 'x'`, with the scheme of an Authorization header.
_SEPARATOR = r"""[\w-]{0,64}(?:\\?["']?[ \t]{0,64}(?:=>|=|:)|["'],(?= ?b?["']))[ \t]{0,64}"""
_QUOTED = r"""b?"(?:\\.|[^"\\\n])*+"?|b?'(?:\\.|[^'\\\n])*+'?"""
_UNQUOTED = r"""(?:[\[({]|\\["'])[^\n]*|(?:(?i:bearer|basic|digest|token)[ \t]+)?\S+"""  # In doubt, the whole line.
_ASSIGNED = f"({_SEPARATOR})(?:{_QUOTED}|{_UNQUOTED})"  # Compiled on use, since every writer imports this module.
_AFTER_OPTION = rf"([\w-]{{0,64}}[ \t]+)(?:{_QUOTED}|\S+)"  # As in `--password x`.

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
            pattern = re.compile(entry, re.IGNORECASE if entry is text and _WORD.fullmatch(text) else 0)
        except re.error as error:
            reason = f"is not a regular expression ({error.msg}): put literal text through re.escape"
            raise BadValue(f"entry {number} of redact {reason}") from None
        if pattern.search(""):
            raise BadValue(f"entry {number} of redact is empty, or matches empty text")
        found.append((text, pattern.flags))
        if entry is text and re.search(r"[][$^*+?{}()|\\]", text):  # It may be a secret that only looks like a pattern.
            found.append((re.escape(text), 0))
    return found


def _clue(text: str, flags: int) -> bytes | None:
    """The literal text that every match starts with, in lower case. None if it is too short, or could be a number."""
    start = re.match(r"(?:\\b)?((?:(?:[\w :=/@,;\"'-]|\\[^\w\s])(?![*?{]))*)", text, re.ASCII)
    clue = "" if start is None or "|" in text or flags & re.VERBOSE else re.sub(r"\\(.)", r"\1", start[1]).lower()
    return clue.encode() if clue.isascii() and len(clue) > 1 and clue.strip("0123456789.+-einfa") else None


class Redactor:
    """Replaces each match. A plain word may also be a name, and then it stays and its value is replaced."""

    def __init__(self, given: Sequence[Source]) -> None:
        self._patterns = [(re.compile(text, flags), bool(_WORD.fullmatch(text))) for text, flags in given]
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
        for pattern, is_word in self._patterns:
            pos = 0
            while pos < len(text) and (found := pattern.search(text, pos)):
                start, stop = found.span()
                is_option = is_word and text[start - 1 : start] == "-"
                assigned = re.compile(_ASSIGNED).match(text, stop)
                if assigned := assigned or (re.compile(_AFTER_OPTION).match(text, stop) if is_option else None):
                    start, stop = assigned.end(1) if is_word else start, assigned.end()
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
            if len(value) == 2 and isinstance(value[0], str) and self._matches(value[0]):  # A pair, as of headers.
                return [self._key(value[0]), MARK]
            return [self._value(member) for member in value]
        if isinstance(value, str):
            return self.text(value)
        return MARK if type(value) in (int, float) and any(search(str(value)) for search in self._searches) else value

    def _key(self, key: str) -> str:
        return self.text(key) if any(search(key) for search in self._searches) else key

    def __call__(self, message: bytes, fields: bytes, exception: bytes) -> tuple[bytes, bytes, bytes]:
        """A record's encoded parts, redacted."""
        last = self._last_fields
        if fields != last[0]:
            last = self._last_fields = fields, pack_fields(self.fields(unpack_fields(fields)))
        if self._matches(text := from_utf8(message)):
            message = to_utf8(self.text(text))
        return message, last[1], exception and to_utf8(self.text(from_utf8(exception)))
