"""The HTML report of run folders. Users get it through `pbbackend report`."""

from collections.abc import Sequence
from pathlib import Path

from pbbackend._runfolder import names
from pbbackend.report import _output, _page, _sweeps

__all__ = ["write_report"]


def write_report(folders: Sequence[Path], out: Path | None) -> Path:
    """Returns the page's path. By default that is in a single folder, or for several in the working directory."""
    runs, sweeps = _sweeps.read_folders(folders)
    count = len(sweeps) + sum(not run.seeds for run in runs)
    out = out or (folders[0] / names.REPORT if count == 1 else Path(names.REPORT))
    _output.write(out, _page.render(runs, sweeps))
    return out
