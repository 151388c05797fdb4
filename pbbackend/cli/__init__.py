"""The `pbbackend` command. Each subcommand has a module of its name, and loads torch only if it trains."""

import sys

from pbbackend._util.console import warn
from pbbackend.errors import Error

__all__ = ["main"]


def main() -> None:
    try:
        if sys.argv[1:2] == ["exec"]:
            from pbbackend.cli._exec_start import run_if_plain

            run_if_plain(sys.argv[2:])
        if sys.argv[1:2] in (["run"], ["demo"]):
            from pbbackend.cli._restart import restart

            restart()
        from pbbackend.cli._parser import app

        app(*sys.argv[1:2])(prog_name="pbbackend")
    except Error as error:
        warn(str(error))
        sys.exit(1)
