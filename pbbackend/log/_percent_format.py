"""A `logging.Formatter`'s format and datefmt, as a line format that gives the same bytes."""

import contextlib
import itertools
import logging
import re
import sys
from collections.abc import Iterator
from typing import Literal, NamedTuple

from pbbackend._util.text import to_utf8
from pbbackend.errors import BadType, BadValue
from pbbackend.log._control import WANTS_TASK, WANTS_THREAD
from pbbackend.log._conversions import Placeholder, Syntax, parse
from pbbackend.log._line_format import (
    Conversion,
    Has,
    Part,
    Value,
    fraction,
    line_format,
    literal,
    only_with,
    value,
)

Escapes = Literal[
    "surrogates",  # Valid UTF-8: what a stream with errors="backslashreplace" writes.
    "controls",  # For a terminal: also a record's control characters, except newlines and tabs. Not the format's own.
    "raw",  # Nothing. Decoding with errors="surrogatepass" gives the Formatter's own text.
]


class _Attribute(NamedTuple):
    value: Value
    sample: object
    wants: int = 0


_RELATIVE: Value = "relative_created" if sys.version_info >= (3, 13) else "relative_created_by_floats"
_ATTRIBUTES = {
    "asctime": _Attribute("local_strftime", ""),
    "created": _Attribute("created", 1.5),
    "filename": _Attribute("file_name", ""),
    "funcName": _Attribute("function", ""),
    "levelname": _Attribute("level_name", ""),
    "levelno": _Attribute("level", 1),
    "lineno": _Attribute("line", 1),
    "message": _Attribute("message", ""),
    "module": _Attribute("module", ""),
    "msecs": _Attribute("msecs", 1.5),
    "name": _Attribute("logger", ""),
    "pathname": _Attribute("file", ""),
    "process": _Attribute("pid", 1),
    "processName": _Attribute("process_name", "", WANTS_THREAD),
    "relativeCreated": _Attribute(_RELATIVE, 1.5, WANTS_THREAD),
    "taskName": _Attribute("task_name", "", WANTS_TASK),
    "thread": _Attribute("thread", 1, WANTS_THREAD),
    "threadName": _Attribute("thread_name", "", WANTS_THREAD),
}
_IN_EVERY_RECORD = frozenset(vars(logging.LogRecord("", 0, "", 0, "", (), None))) | {"asctime", "message"}
_ONLY_IN_THE_CALLER = {
    **dict.fromkeys(["msg", "args"], "use message"),
    **dict.fromkeys(["exc_info", "exc_text", "stack_info"], "tracebacks and stacks follow the line by themselves"),
}
_DEFAULT_DATEFMT = "%Y-%m-%d %H:%M:%S"


class CompiledFormat(NamedTuple):
    description: bytes
    wants: int  # The WANTS_ bits for what it shows of a record's origin.
    fields: frozenset[str]  # Its names that a plain LogRecord lacks, so that a Formatter may raise where this does not.

    @property
    def uses_fields(self) -> bool:
        return bool(self.fields)


def compile_format(
    format: str,
    datefmt: str | None = None,
    *,
    utc: bool = False,
    syntax: Syntax = "%",
    escapes: Escapes = "raw",
    terminator: str = "\n",
) -> CompiledFormat:
    """For what `logging.Formatter(format, datefmt, syntax).format(record) + terminator` gives.

    Any other name is a field's, and a record that lacks the field gives a dash. Raises BadValue for a format that
    is malformed, or that cannot be written exactly.
    """
    for name, given in ("format", format), ("datefmt", "" if datefmt is None else datefmt):
        if not isinstance(given, str):
            raise BadType(f"{name} must be text, not {type(given).__name__}")
    _check_datefmt(datefmt or "", utc)
    parts: list[Part] = []
    try:
        parsed = parse(format, syntax)
        names = {each.name for each in parsed if isinstance(each, Placeholder)}
        if not names:
            raise ValueError("it has no placeholder, such as %(message)s")
        for each in parsed:
            parts += [_literal(each, escapes)] if isinstance(each, str) else _placeholder(each, datefmt, utc, escapes)
    except ValueError as error:
        raise BadValue(f"format={format!r} cannot be used: {error}") from None
    parts += [only_with(Has.EXCEPTION, value("line_end"), value("exception", escapes)), _literal(terminator, escapes)]
    wants = sum({_ATTRIBUTES[name].wants for name in names & _ATTRIBUTES.keys()})
    return CompiledFormat(line_format(*parts), wants, frozenset(names - _IN_EVERY_RECORD))


def _check_datefmt(datefmt: str, utc: bool) -> None:
    if not datefmt.isprintable() and (found := re.search("[\0\ud800-\udfff]", datefmt)):
        raise BadValue(f"datefmt={datefmt!r} cannot be used: strftime does not take {found[0]!r}")
    for flags, directive in re.findall(r"%([-_0-9^#EO]*)(.)", datefmt):
        if directive == "s" and (flags or utc):
            raise BadValue(f"datefmt={datefmt!r} cannot be used: %s takes no flags, and is wrong with a time in UTC")
        if any(int(width) > 64 for width in re.findall("[0-9]+", flags)):
            raise BadValue(f"datefmt={datefmt!r} cannot be used: %{flags}{directive} is wider than 64 characters")


def _own(escapes: Escapes) -> Escapes:
    """The format's own text may have colours."""
    return "surrogates" if escapes == "controls" else escapes


def _literal(text: str, escapes: Escapes) -> Part:
    return literal(text.encode("utf-8", "surrogatepass" if escapes == "raw" else "backslashreplace"))


def _placeholder(placeholder: Placeholder, datefmt: str | None, utc: bool, escapes: Escapes) -> Iterator[Part]:
    name, conversion, _ = placeholder
    attribute = _ATTRIBUTES.get(name)
    _check(placeholder, attribute)
    is_plain = conversion.kind in ("sd" if attribute and type(attribute.sample) is int else "s")
    is_plain &= not conversion.sign and not conversion.width and conversion.precision < 0
    needed = None if is_plain else conversion
    if attribute is None:
        yield value("field_or_worker" if name == "worker" else "field", escapes, to_utf8(name), needed)
    elif name == "asctime":
        yield from _asctime(placeholder, datefmt, "utc_strftime" if utc else "local_strftime", _own(escapes))
    elif name == "msecs" and all(placeholder.applied_to(float(each)) == each for each in ("000", "005", "050", "999")):
        yield fraction(3)
    else:
        yield value(attribute.value, escapes, b"", needed)


def _check(placeholder: Placeholder, attribute: _Attribute | None) -> None:
    name, _, source = placeholder
    if name in _ONLY_IN_THE_CALLER:
        raise ValueError(f"{name} does not leave the process that logs: {_ONLY_IN_THE_CALLER[name]}")
    if (attribute is None or type(attribute.sample) is float) and re.fullmatch(r"\{\w+:.*\.[0-9]+\}", source):
        raise ValueError(f"{source} needs a type after its precision, such as f or s")
    for sample in [attribute.sample] if attribute else ["", 1, 1.5]:
        with contextlib.suppress(TypeError, ValueError):
            placeholder.applied_to(sample)
            return
    what = {str: "text", int: "an integer", float: "a float"}[type(attribute.sample)] if attribute else "any value"
    raise ValueError(f"{source} does not fit {what}")


def _asctime(placeholder: Placeholder, datefmt: str | None, clock: Value, escapes: Escapes) -> Iterator[Part]:
    if datefmt:
        yield value(clock, escapes, datefmt.encode(), placeholder.conversion)
        return
    # Its length is fixed, so padding and cutting can be done here, on letters that stand for the digits.
    second, milli = [letter for letter in "ABC" if letter != placeholder.conversion.fill][:2]
    for character, run in itertools.groupby(placeholder.applied_to(f"{second * 19},{milli * 3}")):
        count = len(list(run))
        if character == second:
            yield value(clock, escapes, _DEFAULT_DATEFMT.encode(), Conversion(precision=count))
        else:
            yield fraction(count) if character == milli else _literal(character * count, escapes)
