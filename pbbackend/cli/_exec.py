"""pbbackend exec"""

from typing import Annotated

import typer

from pbbackend.cli._exec_start import run


def exec_command(
    command: Annotated[list[str], typer.Argument(metavar="COMMAND", help="The program and its arguments, after --.")],
    file: Annotated[list[str] | None, typer.Option(metavar="PATH", help="Append the log to this file as text.")] = None,
    json: Annotated[list[str] | None, typer.Option(metavar="PATH", help="Append it as JSON lines.")] = None,
    level: Annotated[str | None, typer.Option("--level", metavar="LEVEL", help="Log this level and above.")] = None,
    format: Annotated[
        str | None, typer.Option("--format", metavar="FORMAT", help="A logging.Formatter's format, for text.")
    ] = None,
    name: Annotated[str | None, typer.Option("--name", metavar="NAME", help="For `pbbackend level`.")] = None,
    redact: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="Keep this word's values, or this pattern, out of the log.")
    ] = None,
) -> None:
    """Run a command with one log for all its processes.

    The log takes the place of the command's output, unless it goes to files. Signals, standard input and the exit
    status pass through. --file, --json and --redact may be repeated.
    """
    run(command, file=file or [], json=json or [], redact=redact or [], level=level, format=format, name=name)
