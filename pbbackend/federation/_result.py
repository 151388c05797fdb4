"""What `Federation.run` returns."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pbbackend._runfolder.model_file import read_weights
from pbbackend._runfolder.summary import Summary

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Result(Summary):
    """The values of the run's summary.json, and its folder.

    `accuracy` and `loss` are on the test set, and None if the last round was not evaluated. `finished` is false if
    `stop` cut the run short; `reason` says in words why it ended. `weights_sha256` is the hash of model.safetensors.
    `metrics` has the last round's other numbers: those of `metrics=`, of callbacks, and the spread over clients.
    """

    out: Path

    def load_weights(self, *, client: int | None = None) -> dict[str, Tensor]:
        """The global model's state_dict, or with `client` that of its own model, which has its local tensors."""
        return read_weights(self.out, client)
