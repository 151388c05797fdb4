"""Guessing the encoding of a CSV file."""

import json
import re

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
