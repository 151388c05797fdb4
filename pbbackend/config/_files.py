"""Reading a TOML or JSON file into plain data."""

import json
import re
import tomllib
from pathlib import Path
from typing import Any

from pbbackend._util.wording import shorten, show
from pbbackend.config._errors import config_error
from pbbackend.config.paths import nearest_file
from pbbackend.errors import ConfigError

_LARGEST_FILE_BYTES = 1 << 20
_DEEPEST = 32
_LARGEST_NUMBER = 10**308
_TOO_DEEP = f"the values are nested too deeply; the limit is {_DEEPEST} levels"
# tomllib's time and memory grow with the square of a dotted key's length.
_LONG_KEY = re.compile(
    rf"""(?:^|[\[{{,])[ \t]*+(?:(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){{{_DEEPEST}}}""",
    re.MULTILINE,
)
_TOML_POSITION = re.compile(r"(.*) \(at (?:line (\d+), column \d+|end of document)\)", re.DOTALL)


def read_file(path: Path) -> tuple[dict[str, Any], bool]:
    """Parse `path`, and say whether it is JSON: it is if named *.json or if it opens with a brace. Others are TOML."""
    if path.suffix.lower() in (".yaml", ".yml"):
        raise config_error(str(path), "YAML is not supported; write the config as TOML or JSON")
    text = _decode(path, _read_bytes(path))
    if not text.strip():
        # Valid TOML, but more often a failed save than a wish to train with the defaults.
        raise config_error(str(path), "the file is empty; to run with the defaults, set any one key, such as seed")
    is_json = path.suffix.lower() == ".json" or text.lstrip().startswith("{")
    if not is_json and _LONG_KEY.search(text):
        raise config_error(str(path), _TOO_DEEP)
    try:
        values = json.loads(text, object_pairs_hook=_refuse_repeated_keys) if is_json else tomllib.loads(text)
    except json.JSONDecodeError as error:
        raise config_error(str(path), _describe_syntax_error("JSON", error.msg, text, error.lineno)) from None
    except tomllib.TOMLDecodeError as error:
        # Before Python 3.14 the position is only in the message.
        position = _TOML_POSITION.fullmatch(str(error))
        cause, line = position.groups() if position else (str(error), None)
        raise config_error(
            str(path), _describe_syntax_error("TOML", cause, text, int(line) if line else None)
        ) from None
    except RecursionError:
        raise config_error(str(path), _TOO_DEEP) from None
    except ValueError as error:
        raise config_error(str(path), str(error)) from None
    _check_sizes(path, values, depth=0)
    if not isinstance(values, dict):
        raise config_error(str(path), f"the file holds {show(values)}, but must hold a JSON object")
    return values, is_json


def _check_sizes(path: Path, value: object, *, depth: int) -> None:
    if depth > _DEEPEST:
        raise config_error(str(path), _TOO_DEEP)
    if isinstance(value, int) and abs(value) > _LARGEST_NUMBER:
        raise config_error(str(path), "a number is beyond the limit of 1e308")
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check_sizes(path, item, depth=depth + 1)


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            raw = file.read(_LARGEST_FILE_BYTES + 1)
    except OSError as error:
        hint = nearest_file(path) if isinstance(error, FileNotFoundError) else ""
        raise config_error(str(path), f"cannot read the config: {error.strerror}{hint}") from None
    if len(raw) > _LARGEST_FILE_BYTES:
        raise config_error(str(path), f"the file is over {_LARGEST_FILE_BYTES >> 20} MiB, too large to be a config")
    return raw


def _decode(path: Path, raw: bytes) -> str:
    try:
        text = raw.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise _not_utf8(path, error.object, error.start) from None
    if "\0" in text:  # UTF-16 without a byte order mark can be valid UTF-8, with a zero byte beside each letter.
        raise _not_utf8(path, raw, raw.index(0))
    return re.sub(r"\r{1,2}\n|\r", "\n", text)


def _not_utf8(path: Path, raw: bytes, offset: int) -> ConfigError:
    line = len(raw[: offset + 1].splitlines())
    return config_error(str(path), f"line {line} is not UTF-8: the file has another encoding; save it as UTF-8")


def _refuse_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in pairs:
        if name in values:
            raise ValueError(f"the key {show(name)} appears twice in one object")
        values[name] = value
    return values


def _describe_syntax_error(language: str, cause: str, text: str, line: int | None) -> str:
    lines = text.rstrip().split("\n")
    line = min(line or len(lines), len(lines))
    source = lines[line - 1].strip(" \t")
    sentence = f"line {line} is not valid {language} ({cause.removesuffix(' at')})"
    if source:
        sentence += f": {shorten(source)}"
    advice = _advice(language, cause, source, before="".join(lines[: line - 1]).rstrip())
    return f"{sentence}; {advice}" if advice else sentence


def _advice(language: str, cause: str, source: str, *, before: str) -> str | None:
    """Name the usual mistakes, which the parsers describe only by what they expected."""
    if re.search("[\u2018\u2019\u201c\u201d]", source):
        return 'use straight quotes (")'
    if "\xa0" in source:
        return "replace the no-break space with a plain one"
    if "\\" in source and re.search("escape|hex|Unicode|backslash", cause, re.IGNORECASE):
        return "write a path with / in place of each backslash"
    if re.search(r"[=:]\s*(True|TRUE|False|FALSE)\b", source):
        return "write true and false in lower case"
    if re.search(r"[=:]\s*-?\d+,\d", source):
        return "write a number with a decimal point, and no commas"
    if language == "TOML":
        is_bare = re.match(r"[\w.]+\s*=\s*([~/]|\.+/|\d*[A-Za-z])", source) and "overwrite" not in cause
        return "text needs quotes" if is_bare else None
    if source.startswith(("//", "/*", "#")):
        return "JSON has no comments"
    if re.search(r",\s*[}\]]", before[-1:] + source):
        return "remove the comma before the closing bracket"
    return None
