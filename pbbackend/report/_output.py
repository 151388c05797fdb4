"""The report's file, which is written whole or not at all, and never in the place of a file of a run."""

import os
import secrets
from pathlib import Path

from pbbackend._runfolder.names import is_run, is_sweep
from pbbackend._util.whole_files import replacing
from pbbackend.errors import BadValue


def write(out: Path, page: str) -> None:
    """Raises BadValue if `out` cannot be written."""
    target = Path(os.path.realpath(out))
    if os.path.lexists(target) and not os.path.isfile(target):
        raise BadValue(f"cannot write {out}: it is not a regular file. Name a file with -o")
    for path in Path(os.path.abspath(out)), target:  # A run's file may be a link, or be linked to.
        run = next((each for each in path.parents if is_run(each) or is_sweep(each)), None)
        if path.suffix.lower() not in (".html", ".htm") and run:
            raise BadValue(f"cannot write {out}: in the run folder {run}, the report's name must end in .html")
    try:
        with (
            replacing(target, durable=True, tag=f"report-{secrets.token_hex(8)}") as partial,
            partial.open("x", encoding="utf-8") as file,
        ):
            file.write(page)
    except OSError as error:
        raise BadValue(f"cannot write {out}: {error.strerror}. Name another file with -o") from None
