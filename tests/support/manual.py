"""Reads README.md and the pages under docs/. A page goes by its name without the suffix.

The released examples that the manual does not show are read in the same way, as the page "dropped".
"""

import functools
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
FILES = {**PAGES, "dropped": ROOT / "tests/released/dropped_examples.md"}

_FENCE = re.compile(r"^( *)(```+|~~~+) *(\w*).*\n((?s:.*?))^ *\2$", re.MULTILINE)
_LOOP = re.compile(r"^for (\w+) in (.+); do\n((?s:.*?))^done$", re.MULTILINE)


class Block(NamedTuple):
    page: str
    line: int
    language: str
    text: str

    def __str__(self) -> str:
        return f"{self.page}.md:{self.line}"


@functools.cache
def read(page: str) -> str:
    return FILES[page].read_text("utf-8")


def prose(page: str) -> str:
    """The page without its fenced blocks."""
    return _FENCE.sub("", read(page))


def blocks(*pages: str) -> Iterator[Block]:
    for page in pages:
        text = read(page)
        for fence in _FENCE.finditer(text):
            indent, _, language, body = fence.groups()
            yield Block(page, text.count("\n", 0, fence.start()) + 1, language, re.sub(f"(?m)^{indent}", "", body))


def find(name: str) -> Block:
    """`name` is "page: words", with words that only one block of that page has."""
    page, _, words = name.partition(": ")
    found = [block for block in blocks(page) if words in block.text]
    assert len(found) == 1, f"{name!r} must name one block, but names {[str(block) for block in found]}"
    return found[0]


def commands(script: str) -> list[list[str]]:
    """The words of each command, without prompts and comments, and with loops unrolled. Nothing is run."""

    def unroll(loop: re.Match[str]) -> str:
        return "".join(loop[3].replace(f"${loop[1]}", value) for value in loop[2].split())

    lines = _LOOP.sub(unroll, script.replace("\\\n", " ")).splitlines()
    return [words for line in lines if (words := shlex.split(line.removeprefix("$ "), comments=True))]


def section(page: str, heading: str) -> str:
    """The prose under a heading, up to the next heading of any level."""
    found = re.search(rf"^#+ {re.escape(heading)}\n(.*?)(?=^#+ |\Z)", prose(page), re.MULTILINE | re.DOTALL)
    assert found, f"{page}.md has no heading {heading!r}"
    return found[1]


def rows(text: str) -> list[list[str]]:
    """The cells of every table in the text, without the tables' heads."""
    bodies = re.findall(r"^\|[-:| ]+\|\n((?:\|.*\n)+)", text, re.MULTILINE)
    return [[cell.strip() for cell in line[1:-1].split("|")] for body in bodies for line in body.splitlines()]


def spans(text: str) -> list[str]:
    """What stands between backticks."""
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", text)]


def links(text: str) -> list[str]:
    """The targets of links and images, except for other sites."""
    return [target for target in re.findall(r"\]\(([^)]+)\)", text) if "://" not in target]


def anchors(page: str) -> set[str]:
    """Those of the page's headings, as GitHub spells them."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@functools.cache
def parsers() -> dict[str, Any]:
    """The parser of each `pbbackend` command, by name."""
    import typer.main

    from pbbackend.cli._parser import app

    return typer.main.get_command(app()).commands


def flags(command: str) -> set[str]:
    return {flag for parameter in parsers()[command].params for flag in parameter.opts if flag.startswith("-")}


def config_defaults() -> dict[str, Any]:
    """The default of every config key, by its dotted name."""
    from pbbackend.config import Config

    sections = Config.from_dict({}).to_dict()
    top_level = {name: value for name, value in sections.items() if not isinstance(value, dict)}
    return top_level | {
        f"{name}.{key}": value for name in sections if name not in top_level for key, value in sections[name].items()
    }
