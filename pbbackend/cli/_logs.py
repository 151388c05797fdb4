"""pbbackend logs"""

import codecs
import os
import signal
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from pbbackend._runfolder import names
from pbbackend._util import console
from pbbackend._util.console import wants_color
from pbbackend._util.wording import counted
from pbbackend.cli._stdout import writing
from pbbackend.errors import BadValue
from pbbackend.log import parse_level
from pbbackend.log.lines import Line
from pbbackend.log.reader import LogReader


@dataclass(frozen=True, kw_only=True)
class _Filter:
    level: int
    workers: Sequence[str]
    fields: dict[str, Sequence[str]]
    text: str

    def passes(self, line: Line) -> bool:
        if self.level and (level := line.level) is not None and level < self.level:
            return False
        if self.workers and line.worker not in self.workers:
            return False
        for key, wanted in self.fields.items():
            if wanted and (key not in line.fields or str(line.fields[key]) not in wanted):
                return False
        return not self.text or line.holds(self.text)


class _Printer:
    def __init__(self, wanted: _Filter, *, as_json: bool) -> None:
        self.records = 0
        self.damaged = 0
        self._wanted = wanted
        self._as_json = as_json
        self._color = wants_color(sys.stdout)

    def show(self, batch: list[bytes]) -> None:
        shown = []
        for padded in batch:
            if not (raw := padded.removeprefix(codecs.BOM_UTF8).strip()):
                continue
            if (line := Line.parse(raw)) is None:
                self.damaged += 1
                continue
            self.records += 1
            if self._wanted.passes(line):
                shown.append(f"{raw.decode()}\n" if self._as_json else line.text(color=self._color))
        with writing("the records"):
            if self._as_json:  # JSON is UTF-8 in any locale.
                console.write_all(sys.stdout.fileno(), "".join(shown).encode())
            else:
                console.write(sys.stdout, "".join(shown))


def logs(
    path: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder, or a JSON log file.", readable=False)],
    level: Annotated[str, typer.Option("--level", metavar="LEVEL", help="Only this level and above.")] = "",
    worker: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only this worker.")] = None,
    client: Annotated[list[str] | None, typer.Option(metavar="ID", help="Only this client.")] = None,
    round: Annotated[list[int] | None, typer.Option(metavar="N", help="Only this round.")] = None,
    grep: Annotated[str, typer.Option(metavar="TEXT", help="Only with this text anywhere in the record.")] = "",
    as_json: Annotated[bool, typer.Option("--json", help="Print the JSON lines as they are.")] = False,
    follow: Annotated[bool, typer.Option("--follow", help="Go on until no hub writes the log any more.")] = False,
) -> None:
    """Print the records of a run, oldest first, rotated files included.

    A record must pass every filter. Repeat --worker, --client or --round to take any of several.
    """
    wanted = _Filter(
        level=parse_level(int(level) if level.isdecimal() else level or 0),
        workers=worker or [],
        fields={"client": client or [], "round": [str(number) for number in round or []]},
        text=grep,
    )
    printer = _Printer(wanted, as_json=as_json)
    log = path / names.JSON_LOG if os.path.isdir(path) else path
    reader = LogReader(log.resolve() if os.path.isfile(log) else log)  # A hub rotates beside a link's target.
    try:
        for batch in reader.batches(follow=follow):
            printer.show(batch)
    except KeyboardInterrupt:
        if not follow:
            raise typer.Exit(128 + signal.SIGINT) from None
    except FileNotFoundError:
        raise BadValue(f"{log} does not exist: give a run folder, or the file of a JsonSink") from None
    except OSError as error:
        raise BadValue(f"cannot read {error.filename or log}: {error.strerror}") from None
    if reader.missed_part:
        console.warn(f"part of {log} was removed while it was being read, so records may be missing here")
    if printer.damaged and not printer.records:
        raise BadValue(
            f"no line of {log} is a record: expected a JsonSink's file, with one JSON object a line in UTF-8"
        )
    if printer.damaged:
        console.warn(f"skipped {counted(printer.damaged, 'damaged line')} of {log}")
