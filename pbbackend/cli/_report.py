"""pbbackend report"""

from pathlib import Path
from typing import Annotated

import typer

from pbbackend._runfolder import names
from pbbackend._util.extras import require
from pbbackend.cli._stdout import say


def report(
    folders: Annotated[
        list[Path],
        typer.Argument(metavar="DIR", help="A run's or a sweep's folder. Several are compared.", readable=False),
    ],
    out: Annotated[
        Path | None,
        typer.Option(
            "--out",
            "-o",
            metavar="FILE",
            help=f"[default: DIR/{names.REPORT}, or ./{names.REPORT} for several folders]",
            readable=False,
        ),
    ] = None,
) -> None:
    """Write one HTML page about runs, finished or not.

    It has their curves, a timeline of clients, label mixes, images, warnings and errors, and needs no other file.
    """
    for module in "jinja2", "matplotlib":
        require(module, extra="report")
    from pbbackend.report import write_report

    say(f"Wrote {write_report(folders, out)}")
