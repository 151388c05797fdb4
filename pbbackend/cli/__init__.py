"""The `pbbackend` command. Each subcommand has a module of its name, and loads torch only if it trains."""

import sys
from typing import Annotated

import typer

from pbbackend._util.console import warn
from pbbackend.cli import _demo, _doctor, _level, _logs, _recover, _replay, _report, _run, _serve
from pbbackend.cli._help import Command
from pbbackend.cli._stdout import say
from pbbackend.errors import Error

__all__ = ["main"]

_COMMANDS = (
    _demo.demo,
    _run.run,
    _report.report,
    _serve.serve,
    _logs.logs,
    _level.level,
    _doctor.doctor,
    _recover.recover,
    _replay.replay,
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


def _app() -> typer.Typer:
    app = typer.Typer(
        help="Multiprocess shared-memory logging and federated training.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(_options)
    for command in _COMMANDS:
        app.command(cls=Command)(command)
    return app


def main() -> None:
    try:
        _app()(prog_name="pbbackend")
    except Error as error:
        warn(str(error))
        sys.exit(1)
