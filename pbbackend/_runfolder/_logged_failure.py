"""Why a run failed, for a folder with no status.json. pbbackend 0.1.0 recorded that only in the log."""

import contextlib
from datetime import UTC, datetime
from pathlib import Path

from pbbackend._runfolder import names
from pbbackend.log.lines import Line
from pbbackend.log.reader import LogReader
from pbbackend.tracking.reader import Reader

_LOGGER = "pbbackend.federation"
_FAILED = "the run failed: "
_RESUMED = "resuming after round "


def logged_failure(folder: Path) -> str | None:
    """None if the run did not fail, or was resumed since."""
    failure = None
    with contextlib.suppress(OSError):
        for batch in LogReader(folder / names.JSON_LOG).batches(follow=False):
            for raw in batch:
                line = Line.parse(raw) if _FAILED.encode() in raw or _RESUMED.encode() in raw else None
                if line is not None and line.logger == _LOGGER and line.body.startswith((_FAILED, _RESUMED)):
                    failure = line if line.body.startswith(_FAILED) else None
    # A log that is kept at WARNING has no record of a resume, but later rounds are in the metrics.
    if failure is None or failure.time < f"{datetime.fromtimestamp(_last_round_at(folder), UTC):%FT%T.%f}":
        return None
    return failure.body.removeprefix(_FAILED)


def _last_round_at(folder: Path) -> float:
    time, reader = 0.0, Reader(folder / names.METRICS, lambda _: None)
    with contextlib.suppress(OSError):
        while (points := reader.read()) is not None:
            time = max([time, *(point.time for point in points if point.tag.startswith("server/"))])
    return time
