"""The part of a strategy that runs with each client, and the term that it adds to the client's gradients."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Correction:
    """Before each optimizer step, the gradient gains `proximal * (w - w_start) + shift`.

    It is data and not a hook, so that an engine can fold it into its own step. `shift` is flat, like the parameters.
    """

    proximal: float = 0.0
    shift: Tensor | None = None

    def __bool__(self) -> bool:
        return bool(self.proximal) or self.shift is not None


class ClientHalf:
    """Each task gets a copy, and calls `begin` before the client trains and `end` after it.

    Vectors are flat, in the order of the global parameters. `start` and `instructions` are shared with other clients,
    and must not be changed.
    """

    def __init__(self, *, proximal: float = 0.0) -> None:
        self.proximal = proximal

    def begin(self, start: Tensor, instructions: Mapping[str, Tensor], state: dict[str, Any]) -> Correction:
        """`instructions` came from the strategy with the model. `state` is kept for this client's next task."""
        return Correction(proximal=self.proximal)

    def end(self, delta: Tensor, *, steps: int, lr: float) -> dict[str, Tensor]:
        """Returns what the strategy gets as `Update.values`. `steps` counts the steps that were corrected."""
        return {}
