"""The parser of the whole command line."""

from typing import Annotated

import typer

from pbbackend.cli import _demo, _doctor, _exec, _level, _logs, _recover, _replay, _report, _run, _serve
from pbbackend.cli._help import Command
from pbbackend.cli._stdout import say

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


def app() -> typer.Typer:
    made = typer.Typer(
        help="Multiprocess shared-memory logging and federated training.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    made.callback()(_options)
    for command in _COMMANDS:
        made.command(cls=Command)(command)
    made.command("exec", cls=Command, context_settings={"allow_interspersed_args": False})(_exec.exec_command)
    return made
