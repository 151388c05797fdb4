"""pbbackend level"""

import logging
from typing import Annotated

import typer

from pbbackend.cli._stdout import say
from pbbackend.errors import BadValue
from pbbackend.log import parse_level
from pbbackend.log.live_levels import LiveHub


def _parsed(text: str, logger: str) -> int | None:
    """As in `logging`, NOTSET makes a logger follow its parent, and the root pass everything."""
    text = text.strip()
    if text.lower() == "inherit":
        return None
    try:
        number = parse_level(int(text) if text.isdecimal() else text)
    except ValueError:
        raise BadValue(
            f"{text!r} is not a level: use DEBUG, INFO, WARNING, ERROR, CRITICAL, a number from 0 up, or inherit"
        ) from None
    return None if number == logging.NOTSET and logger not in ("", "root") else number


def level(
    hub: Annotated[str, typer.Argument(metavar="HUB", help="A live hub's name, as `pbbackend doctor` lists it.")],
    level: Annotated[
        str | None,
        typer.Argument(
            metavar="[LEVEL]", help="A name or a number, or `inherit` to follow the parent again.", show_default=False
        ),
    ] = None,
    logger: Annotated[
        str | None, typer.Option(metavar="NAME", help="This logger and those below it, in place of the root.")
    ] = None,
) -> None:
    """Show or change the levels of a live hub.

    A change applies in every process from its next log call, until the hub closes, and leaves a record in the log.
    """
    if level is None:
        for each in LiveHub.named(hub):
            lines = each.describe_levels() if logger is None else [each.describe_level(logger)]
            say(each.title, *(f"  {line}" for line in lines))
        return
    number, lines = _parsed(level, logger or ""), []
    for each in LiveHub.named(hub):
        change = each.set_level(number, logger or "")
        each.record(change)
        lines.append(f"{each.title}: {change}")
    say(*lines)
