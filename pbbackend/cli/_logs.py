"""pbbackend logs"""

import os
import re
import signal
import sys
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
from pbbackend.log.reader import LogReader, Tail
from pbbackend.log.selection import LineFilter, Selection, parse_since

_OTHER_STYLES = {
    'it has the style "ecs"': rb'(?m)^\{.*"ecs\.version"',
    'it has the style "otel"': rb'(?m)^\{ ?"resourceLogs"',
    "it is text, which grep and tail can read": rb"\A(?![\s\[]*\{)[^\0]+\Z",
}
_SAMPLE_BYTES = 1 << 17


class _Printer:
    def __init__(self, selection: Selection, *, as_json: bool) -> None:
        self.filter = LineFilter(selection, color=wants_color(sys.stdout))
        self._as_json = as_json
        self._sample = b""

    def show(self, block: bytes) -> None:
        self._sample = self._sample or block[:_SAMPLE_BYTES]
        shown = self.filter.show(block, as_json=self._as_json)
        with writing("the records"):
            if self._as_json:  # JSON is UTF-8 in any locale.
                console.write_all(sys.stdout.fileno(), shown)
            else:
                console.write(sys.stdout, shown.decode())

    def select(self, block: bytes) -> list[bytes]:
        self._sample = self._sample or block[:_SAMPLE_BYTES]
        return self.filter.select(block)

    def complaint(self, log: Path) -> str | None:
        """For a log that has had lines, but no record."""
        if self.filter.records or not self.filter.damaged:
            return None
        style = next((f"{words}; " for words, pattern in _OTHER_STYLES.items() if re.search(pattern, self._sample)), "")
        return f"no line of {log} is a record: {style}expected a JsonSink's file, with one JSON object a line in UTF-8"


def _wanted_fields(pairs: list[str]) -> dict[str, list[str]]:
    wanted: dict[str, list[str]] = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not equals:
            raise BadValue(f"--field is {pair!r}, but must be KEY=VALUE, such as user=7")
        wanted.setdefault(key, []).append(value)
    return wanted


def _print(reader: LogReader, printer: _Printer, *, follow: bool, tail: int | None) -> None:
    has_complained = False
    for block in reader.blocks(follow=follow, tail=None if tail is None else Tail(tail, printer.select)):
        if block:
            printer.show(block)
        elif not has_complained and (complaint := printer.complaint(reader.path)):  # Or it would wait in silence.
            console.warn(complaint)
            has_complained = True


def logs(
    path: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder, or a JSON log file.", readable=False)],
    level: Annotated[str, typer.Option("--level", metavar="LEVEL", help="Only this level and above.")] = "",
    worker: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only this worker.")] = None,
    client: Annotated[list[str] | None, typer.Option(metavar="ID", help="Only this client.")] = None,
    round: Annotated[list[int] | None, typer.Option(metavar="N", help="Only this round.")] = None,
    field: Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="Only with this field.")] = None,
    grep: Annotated[str, typer.Option(metavar="TEXT", help="Only with this text anywhere in the record.")] = "",
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="Only from this ISO time, or age such as 10m.")
    ] = None,
    tail: Annotated[
        int | None, typer.Option(metavar="N", min=0, max=sys.maxsize, help="Only the last N that pass.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the JSON lines as they are.")] = False,
    follow: Annotated[bool, typer.Option("--follow", help="Go on until no hub writes the log any more.")] = False,
) -> None:
    """Print the records of a run, oldest first, rotated and compressed files included.

    A record must pass every filter. Repeat --worker, --client, --round or a --field's key to take any of several.
    """
    fields = [("client", client), ("round", list(map(str, round or []))), *_wanted_fields(field or []).items()]
    selection = Selection(
        level=parse_level(int(level) if level.isdecimal() else level or 0),
        workers=worker or [],
        fields=[(key, values) for key, values in fields if values],
        text=grep,
        since=None if since is None else parse_since(since),
    )
    printer = _Printer(selection, as_json=as_json)
    log = path / names.JSON_LOG if os.path.isdir(path) else path
    real_log = log.resolve() if os.path.isfile(log) else log  # A hub rotates beside a link's target.
    reader = LogReader(real_log, written_since_ns=selection.written_since_ns)
    try:
        _print(reader, printer, follow=follow, tail=tail)
    except KeyboardInterrupt:
        if not follow:
            raise typer.Exit(128 + signal.SIGINT) from None
    except FileNotFoundError:
        raise BadValue(f"{log} does not exist: give a run folder, or the file of a JsonSink") from None
    except OSError as error:
        raise BadValue(f"cannot read {error.filename or log}: {error.strerror}") from None
    if reader.missed_part:
        console.warn(f"part of {log} was removed while it was being read, so records may be missing here")
    for what in reader.left_out:
        console.warn(f"left out {what}")
    if complaint := printer.complaint(log):
        raise BadValue(complaint)
    if printer.filter.damaged:
        console.warn(f"skipped {counted(printer.filter.damaged, 'damaged line')} of {log}")
