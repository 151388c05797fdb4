"""Users' text and numbers, as the page shows them."""

import math
import re
from typing import NamedTuple, SupportsIndex

from pbbackend._util.addresses import hide_in_text
from pbbackend._util.text import one_line

# They would reorder the text around them, or cannot be written in HTML.
_INVISIBLE = re.compile("[\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069\ufffe\uffff]")


def visible(text: str) -> str:
    """Control characters but for the newline are spelt out, and a password in a URL is hidden."""
    text = "\n".join(map(one_line, hide_in_text(text).split("\n")))
    return _INVISIBLE.sub(lambda found: ascii(found[0])[1:-1], text)


def cut(text: str, limit: int) -> str:
    """Keeps both ends, since a traceback's last lines matter most."""
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]} [{len(text) - 2 * half:,} characters left out] {text[-half:]}"


def shortened(text: str, limit: int) -> str:
    """For a chart, where there is room for one short line."""
    text = visible(one_line(text))
    return text if len(text) <= limit else f"{text[: (limit - 1) // 2]}\N{HORIZONTAL ELLIPSIS}{text[-(limit // 2) :]}"


class ClientNames(NamedTuple):
    known: tuple[str, ...] = ()  # By number, if the data named its clients.

    def of(self, client: SupportsIndex) -> str:
        number = client.__index__()
        return one_line(cut(self.known[number], 200)) if 0 <= number < len(self.known) else str(number)


def span(low: int, high: int) -> str:
    return f"{low:,}" if low == high else f"{low:,} to {high:,}"


def number(value: float) -> str:
    if math.isnan(value):
        return "NaN"
    return f"{value:,.0f}" if 9999.5 <= abs(value) < 1e9 else f"{value:.4g}"


def percent(share: float) -> str:
    return f"{share:.1%}"


def duration(seconds: float) -> str:
    """Always in seconds, as the charts and the tables are."""
    return f"{seconds:,.0f} s" if 100 <= seconds < 1e12 else f"{seconds:.3g} s"
