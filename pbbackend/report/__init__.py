"""The HTML report of run folders. Users get it through `pbbackend report`."""

from collections.abc import Sequence
from pathlib import Path

from pbbackend._runfolder import names
from pbbackend.report import _output, _page, _run

__all__ = ["write_report"]


def write_report(folders: Sequence[Path], out: Path | None) -> Path:
    """Returns the page's path. By default that is in the folder of a single run, or else in the working directory."""
    runs = _run.read_runs(folders)
    out = out or (folders[0] / names.REPORT if len(runs) == 1 else Path(names.REPORT))
    _output.write(out, _page.render(runs))
    return out
