"""What `Federation.run` returns."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pbbackend._runfolder import names
from pbbackend._runfolder.model_file import read_weights
from pbbackend._runfolder.summary import Summary, read_summary
from pbbackend._runfolder.tables import HISTORY
from pbbackend.errors import RunError

if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import Tensor, nn

    from pbbackend.federation._saved_run import SavedRun


@dataclass(frozen=True, kw_only=True)
class Result(Summary):
    """The values of the run's summary.json, and its folder.

    `accuracy` and `loss` are the saved model's on the test set, and None if it was not evaluated. That model is the
    last, or with a validation part that of `best_round`. `finished` is false if `stop` cut the run short; `reason` says
    in words why it ended. `weights_sha256` is the hash of model.safetensors. `metrics` has the other numbers of the
    saved model's round: those of `metrics=`, of callbacks, and the spread over clients.
    """

    __slots__ = ("_passed",)  # What the run was passed in Python. It is no part of the value, and is not pickled.

    out: Path

    @classmethod
    def open(cls, folder: str | os.PathLike[str]) -> Self:
        """The result of a run that has ended or was stopped. Raises RunError for any other folder. Loads no torch."""
        out = Path(folder).expanduser().absolute()
        try:
            return cls(out=out, **vars(read_summary(out)))
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            raise RunError(f"cannot read {out / names.SUMMARY}: {error.strerror}") from None
        if names.is_run(out):
            raise RunError(f"the run in {out} has no result yet: wait for it, or resume it if it failed or was killed")
        if names.is_sweep(out):
            raise RunError(f"{out} holds a sweep: give one of the runs in it")
        raise RunError(f"{out} holds no run: give the --out of a run")

    @property
    def history(self) -> list[dict[str, Any]]:
        """The whole rows of history.csv as it is now, each a dict by column, with None for an empty cell."""
        try:
            rows = [row._asdict() for row in HISTORY.read(self.out) if row is not None]
        except OSError as error:
            raise RunError(f"cannot read {self.out / names.HISTORY}: {error.strerror}") from None
        added = dict.fromkeys(name for row in rows for name in row["metrics"])
        return [{name: row[name] for name in HISTORY.columns} | added | row["metrics"] for row in rows]

    def load_weights(self, *, client: int | None = None) -> dict[str, Tensor]:
        """The global model's state_dict, or with `client` that of its own model, which has its local tensors."""
        return read_weights(self.out, client)

    def load_model(self, model: Callable[..., nn.Module] | None = None, *, client: int | None = None) -> nn.Module:
        """The model with those weights, on the CPU and in evaluation mode. It runs the code that the config names.

        `model` is needed for an opened run that was passed its model in Python.
        """
        return self._saved_run(model=model).load_model(client)

    def evaluate(
        self,
        data: object = None,
        *,
        model: Callable[..., nn.Module] | None = None,
        loss: object = None,
        collate: Callable[[list[Any]], Any] | None = None,
        metrics: object = None,
    ) -> dict[str, float]:
        """Scores the saved model in this process: on the run's own held-out rows, or on `data`.

        Of `data`, the test part is scored if it has one, and otherwise every sample. The others are as for Federation.
        """
        return self._saved_run(model=model, loss=loss, collate=collate, metrics=metrics).evaluate(data)

    def _saved_run(self, **given: object) -> SavedRun:
        from pbbackend.federation._saved_run import SavedRun

        passed = {name: value for name, value in given.items() if value is not None}
        return SavedRun(self.out, getattr(self, "_passed", {}) | passed)

    def _remember(self, passed: Mapping[str, Any]) -> Self:
        object.__setattr__(self, "_passed", dict(passed))
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)
