"""JSON as Triton's clients write it, which is the standard's with NaN and Infinity. Faults are RequestErrors.

A document is decoded into typed structures whose tensor data stays text. So what a body can make the server allocate
follows from its size, and not from how many Python objects it could spell.
"""

import contextlib
import re
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from pbbackend.serving._errors import RequestError, brief
from pbbackend.serving.frontends.service import MAX_FIELDS

Buffer = bytes | bytearray | memoryview
STRING = rb'"(?:[^"\\]++|\\.)*+"'

_Document = TypeVar("_Document")

_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
# msgspec takes no bare constant, so each is turned into a string, spelled as no encoder would spell it.
_QUOTED = {b"NaN": rb'"\u004eaN"', b"Infinity": rb'"\u0049nfinity"', b"-Infinity": rb'"-\u0049nfinity"'}
_CONSTANTS = {quoted: float(bare) for bare, quoted in _QUOTED.items()}
_UP_TO_CONSTANT = re.compile(rb'(?:[^"NI-]++|%s|-(?!I))*+(NaN|-?Infinity)' % STRING)
_TOO_MANY_KEYS = re.compile(rb'(?:(?:[^":]++|%s)*+:){%d}+' % (STRING, MAX_FIELDS + 1))
_MAX_EXPLAINED_BYTES = 1 << 20
_EXPECTED = {
    "object": "an object",
    "array": "a list",
    "str": "a string",
    "bool": "true or false",
    "int": "a whole number",
}


def decode(decoder: "msgspec.json.Decoder[_Document]", text: Buffer) -> _Document:
    if text[:3] == _BYTE_ORDER_MARK:
        text = text[3:]
    if len(text) > MAX_FIELDS and _TOO_MANY_KEYS.match(text):
        raise RequestError(f"the request's JSON has more than the limit of {MAX_FIELDS:,} keys")
    try:
        try:
            return decoder.decode(text)
        except msgspec.ValidationError as error:
            raise RequestError(_explain(str(error), text)) from None
        except msgspec.DecodeError:
            if not _UP_TO_CONSTANT.match(text):
                raise
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RequestError(f"the request is not valid JSON in UTF-8: {error}") from None
    return decode(decoder, _quote_constants(text))


def scalar(token: bytes) -> Any:
    """The value of a part of a decoded document that is no list or object. A ValueError's message follows a name."""
    if token in _CONSTANTS:
        return _CONSTANTS[token]
    try:
        return msgspec.json.decode(token)
    except UnicodeDecodeError:
        raise ValueError("holds text that is not UTF-8") from None
    except msgspec.DecodeError:
        raise ValueError(f"holds {token[:40].decode(errors='replace')}, which is out of range") from None


def parameters(given: Mapping[str, msgspec.Raw]) -> dict[str, Any]:
    values = {}
    for name, raw in given.items():
        try:
            if (token := bytes(raw))[0] in b"[{n":
                raise ValueError("must be a number, a string, true or false")
            values[name] = scalar(token)
        except ValueError as error:
            raise RequestError(f"parameter {brief(name)} {error}") from None
    return values


def _quote_constants(text: Buffer) -> bytearray:
    quoted, at = bytearray(), 0
    while found := _UP_TO_CONSTANT.match(text, at):
        quoted += text[at : found.start(1)]
        quoted += _QUOTED[bytes(found[1])]
        at = found.end()
    quoted += text[at:]
    return quoted


def _explain(fault: str, text: Buffer) -> str:
    """Calls a tensor by its name and shows the value, where msgspec gives an index and a type."""
    what, _, where = fault.partition(" - at `$")
    path = [int(step) if step.isdigit() else step for step in re.findall(r"\w+", where)]
    if len(text) <= _MAX_EXPLAINED_BYTES:
        value = document = msgspec.json.decode(_quote_constants(text))
        with contextlib.suppress(LookupError, TypeError):
            for step in path:
                value = value[step]
            title = "the request"
            if len(path) > 1 and isinstance(path[1], int):
                kind, entry = str(path[0]).removesuffix("s"), document[path[0]][path[1]]
                name = entry.get("name") if isinstance(entry, dict) else None
                title = f"{kind} {brief(name)}" if isinstance(name, str) else f"an {kind}"
            quoted = re.findall(r"`(\w+)", what)[0]
            if "missing" in what or (value is None and path):
                return f'{title} has no "{quoted if "missing" in what else path[-1]}"'
            if path and isinstance(path[-1], str):
                return f'{title} has {brief(value)} as its "{path[-1]}", which must be {_EXPECTED[quoted]}'
            return f"{title} must be {_EXPECTED[quoted] if path else 'a JSON object'}, not {brief(value)}"
    return f"the request does not follow the protocol: {fault}"
