"""What the repository knows of a model before it is loaded. Stubs import this, so it needs no config parser."""

from pathlib import Path
from typing import Any, NamedTuple

Config = dict[str, Any]  # A model's config, in Triton's JSON form.


class StoredRun(NamedTuple):
    """How to build the model of a finished run, and to scale its inputs and outputs."""

    model_section: dict[str, Any]  # Of the run's config.
    info: dict[str, Any]  # The fields of its ModelInfo, since a pool cannot carry a dataclass.


class Source(NamedTuple):
    """One version of one model. It arrives in a stub as a plain tuple."""

    name: str
    version: str
    folder: Path
    config: Config
    instance_args: list[dict[str, str]]  # For each instance, the entries of `initialize`'s args that are its alone.
    needs_torch: bool
    run: StoredRun | None = None
    auto_complete: bool = True

    @property
    def is_ensemble(self) -> bool:
        return "ensemble_scheduling" in self.config

    @property
    def takes_rows(self) -> bool:
        """Whether it is a run on a table."""
        return self.run is not None and StoredRun(*self.run).info["columns"] is not None

    def __str__(self) -> str:
        return f"model {self.name!r} version {self.version}"
