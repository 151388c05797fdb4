"""Starts `pbbackend exec`. Loading typer and the other commands would double the time before its command runs."""

from collections.abc import Sequence
from typing import Any, NoReturn

from pbbackend.errors import BadValue
from pbbackend.log import ConsoleSink, FileSink, JsonSink, parse_level
from pbbackend.log.command import runner


def run_if_plain(words: list[str]) -> None:
    """Runs `--option value ... -- COMMAND...`. Returns for any other words, which typer parses or explains."""
    options: dict[str, Any] = {"file": [], "json": [], "redact": [], "level": None, "format": None, "name": None}
    while len(words) > 2 and words[0].startswith("--") and (key := words[0][2:]) in options:
        options[key] = [*options[key], words[1]] if isinstance(options[key], list) else words[1]
        words = words[2:]
    if len(words) > 1 and words[0] == "--":
        run(words[1:], **options)


def run(
    command: Sequence[str],
    *,
    file: Sequence[str],
    json: Sequence[str],
    redact: Sequence[str],
    level: str | None,
    format: str | None,
    name: str | None,
) -> NoReturn:
    if format is not None and json and not file:
        raise BadValue("--format is for text, and --json alone writes none: add --file PATH")
    for option, paths in ("--file", file), ("--json", json):
        if "" in paths or "--" in paths:
            raise BadValue(f"{option} needs a path")
    number = None if level is None else parse_level(int(level) if level.isdecimal() else level)
    files = [*(FileSink(path, format=format) for path in file), *map(JsonSink, json)]
    runner.run(command, files or [ConsoleSink(format=format)], level=number, name=name, redact=redact)
