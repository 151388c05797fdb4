"""Reading a format in any of `logging.Formatter`'s three syntaxes: its text, its names and their conversions."""

import re
import string
from collections.abc import Iterator
from typing import Literal, NamedTuple

from pbbackend.log._line_format import Conversion

Syntax = Literal["%", "{", "$"]

_MAX_WIDTH, _MAX_DIGITS = 10_000, 64  # As in _core/log/conversion.h and number.h.

_PERCENT = (
    r"%(?:%|\((?P<name>[^()]*)\)(?P<flags>[-#0 +]*)(?P<width>[0-9]*)(?:\.(?P<precision>[0-9]*))?[hlL]?(?P<kind>.))?"
)
_BRACE_SPEC = (
    r"(?s)(?:(?P<fill>.)?(?P<align>[<>=^]))?(?P<sign>[-+ ]?)(?P<prefix>#?)(?P<zeros>0?)(?P<width>[0-9]*)"
    r"(?:\.(?P<precision>[0-9]+))?(?P<kind>[sdoxXeEfFgG]?)"
)


class Placeholder(NamedTuple):
    name: str
    conversion: Conversion
    source: str  # As it stands in the format.

    def applied_to(self, sample: object) -> str:
        """What Python makes of it. Raises TypeError or ValueError for a value of the wrong type."""
        if self.source.startswith("%"):
            return self.source % {self.name: sample}
        return self.source.format_map({self.name: sample}) if self.source.startswith("{") else str(sample)


def syntax_of(format: str) -> Syntax:
    """The one that the format seems to have."""
    if "%(" in format:
        return "%"
    if re.search(r"(?<!\$)\{\w", format):
        return "{"
    return "$" if re.search(r"\$\{?[A-Za-z_]", format) else "%"


def parse(format: str, syntax: Syntax) -> list[str | Placeholder]:
    """Raises ValueError, with the cause, for what Python would refuse or the hub cannot write."""
    parts = [part for part in {"%": _percent, "{": _braces, "$": _dollars}[syntax](format) if part]
    for part in parts:
        if isinstance(part, Placeholder):
            kind, _, _, has_prefix, _, width, precision = part.conversion
            if has_prefix and kind in "eEfFgG":
                raise ValueError(f"the flag # in {part.source} is only for integers here")
            if width > _MAX_WIDTH or precision > (_MAX_WIDTH if kind in "sra" else _MAX_DIGITS):
                raise ValueError(f"{part.source} asks for more than {_MAX_WIDTH:,} characters or {_MAX_DIGITS} digits")
    return parts


def _percent(format: str) -> Iterator[str | Placeholder]:
    end = 0
    for found in re.finditer(_PERCENT, format):
        yield format[end : found.start()]
        end, name, flags, kind = found.end(), found["name"], found["flags"], found["kind"]
        if found[0] == "%%":
            yield "%"
            continue
        if name is None or kind not in "sradiuoxXeEfFgG":
            raise ValueError(
                f"{found[0] if name else format[found.start() :][:20]!r} at position {found.start()} is no placeholder:"
                " one is a name and a type, as in %(message)s or %(lineno)4d, and a percent sign is %%"
            )
        is_number = kind not in "sra"
        has_zeros = is_number and "0" in flags and "-" not in flags
        conversion = Conversion(
            kind="d" if kind in "iu" else kind,
            align="<" if "-" in flags else "=" if has_zeros else ">",
            sign=next((sign for sign in "+ " if is_number and sign in flags), ""),
            has_prefix="#" in flags,
            fill="0" if has_zeros else " ",
            width=int(found["width"] or 0),
            precision=-1 if found["precision"] is None else int(found["precision"] or 0),
        )
        yield Placeholder(name, conversion, found[0])
    yield format[end:]


def _braces(format: str) -> Iterator[str | Placeholder]:
    for text, name, spec, as_text in string.Formatter().parse(format):
        yield text
        if name is None:
            continue
        source = "{" + name + (f"!{as_text}" if as_text else "") + (f":{spec}" if spec else "") + "}"
        if not name.isidentifier():
            raise ValueError(f"{source} needs a plain name, as in {{message}}, and a brace is {{{{")
        found = re.fullmatch(_BRACE_SPEC, spec or "")
        if found is None or as_text not in (None, "s", "r", "a") or (as_text and found["kind"] not in "s"):
            raise ValueError(f"{source} may only have a fill, an alignment, a sign, a width, a precision and a type")
        conversion = Conversion(
            kind=as_text or found["kind"] or "s",
            align=found["align"] or ("<" if as_text else ""),
            sign=found["sign"].strip("-"),
            has_prefix=bool(found["prefix"]),
            fill=found["fill"] or found["zeros"] or " ",
            width=int(found["width"] or 0),
            precision=int(found["precision"] or -1),
        )
        yield Placeholder(name, conversion, source)


def _dollars(format: str) -> Iterator[str | Placeholder]:
    end = 0
    for found in string.Template.pattern.finditer(format):
        yield format[end : found.start()]
        end, name = found.end(), found["named"] or found["braced"]
        if not name and not found["escaped"]:
            raise ValueError(f"the $ at position {found.start()} needs a name, as in $message, and a dollar sign is $$")
        yield Placeholder(name, Conversion(), found[0]) if name else "$"
    yield format[end:]
