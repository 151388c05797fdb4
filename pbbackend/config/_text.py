"""Text as people and their programs save it: in any encoding, and with names in any case."""

import json
import re
import unicodedata
from collections.abc import Iterable
from difflib import get_close_matches

# The commonest first, which decides between pages that fit equally well.
_LATIN_PAGES = ("cp1252", "cp1250", "mac_roman", "cp850")
_OTHER_PAGES = ("cp1251", "cp932", "gb18030", "cp949", "cp950", "cp1253")
_WORD = re.compile(rb"[A-Za-z\x80-\xff]+")
_SIGN_IN_A_WORD = re.compile(r"[a-z][\xa1-\xbf\xd7\xf7][a-z]")  # As when a Polish word is read as Western.
_WESTERN_UNIT = re.compile("[a-z]{0,2}[µ°²³€£][A-Za-z]?".encode("cp1252"))
_SAMPLE_BYTES = 1 << 14


def unicode_encoding(start: bytes) -> str:
    """UTF-8, -16 or -32, by the byte order mark, or else by the zero bytes around the first character."""
    return json.detect_encoding(start)


def code_page(content: bytes) -> str | None:
    """The likeliest code page of text that is not UTF-8. Every one of them reads ASCII, and so numbers, alike."""
    import charset_normalizer  # Slow to import, and rarely needed.

    words = [word for word in dict.fromkeys(_WORD.findall(content)) if not word.isascii()]
    # A unit such as µm or °C would be taken for noise.
    sample = b" ".join(word for word in words if not _WESTERN_UNIT.fullmatch(word))
    if not sample:
        return _LATIN_PAGES[0]
    sample = sample if len(sample) <= _SAMPLE_BYTES else sample[:_SAMPLE_BYTES].rpartition(b" ")[0]
    is_latin = sum(byte >= 0x80 for byte in sample) <= 0.6 * len(sample.replace(b" ", b"")) or len(sample) < 4
    pages = _LATIN_PAGES if is_latin else (*_OTHER_PAGES, *_LATIN_PAGES)
    ranked = [
        (len(_SIGN_IN_A_WORD.findall(str(match))), round(match.chaos, 1), pages.index(page), page)
        for match in charset_normalizer.from_bytes(sample, cp_isolation=list(pages), threshold=1.0)
        for page in match.could_be_from_charset
        if page in pages
    ]
    return min(ranked)[-1] if ranked else None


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
