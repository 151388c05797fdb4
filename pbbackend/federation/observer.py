"""Following a run as it goes, as the command line does for its progress bar."""

from collections.abc import Sequence

from pbbackend._runfolder.tables import RoundRow
from pbbackend.log import ConsoleSink


class Observer:
    """Pass one to `Federation.run`. Unlike a callback, it cannot change the run."""

    sinks: Sequence[ConsoleSink] = ()  # They get the run's records too.
    warnings: Sequence[str] = ()  # About the config, from before the run had a log. They become its first records.

    def on_data(self, notes: Sequence[str]) -> None:
        """The data has been read. `notes` say what a file held, a line each."""

    def on_begin(self) -> None:
        """The run has written its settings. Its folder and its log stay, even if it fails."""

    def on_round(self, row: RoundRow) -> None:
        """The round's row is in history.csv."""

    def on_end(self) -> None:
        """The run is over, in whichever way."""
