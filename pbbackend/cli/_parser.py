"""The parser of the whole command line."""

import importlib
from typing import Annotated

import typer

from pbbackend.cli._help import Command
from pbbackend.cli._stdout import say

_COMMANDS = (
    "demo",
    "run",
    "sweep",
    "evaluate",
    "report",
    "serve",
    "logs",
    "level",
    "doctor",
    "recover",
    "replay",
    "exec",
)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        say(f"pbbackend {version('pbbackend')}")
        raise typer.Exit


def _options(
    version: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_show_version)] = False,
) -> None:
    pass


def app(first_word: str = "") -> typer.Typer:
    """If the command line's first word is a command, the other commands are not imported."""
    made = typer.Typer(
        help="Multiprocess shared-memory logging and federated training.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    made.callback()(_options)
    for name in [first_word] if first_word in _COMMANDS else _COMMANDS:
        module = importlib.import_module(f"pbbackend.cli._{name}")
        if name == "exec":
            made.command(name, cls=Command, context_settings={"allow_interspersed_args": False})(module.exec_command)
        else:
            made.command(name, cls=module.ServeCommand if name == "serve" else Command)(getattr(module, name))
    return made
