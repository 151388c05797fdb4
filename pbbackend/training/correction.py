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
    needs_plain_sgd: bool = False  # Any other step than `w -= lr * gradient` then ends the run.

    def __bool__(self) -> bool:
        return bool(self.proximal) or self.shift is not None or self.needs_plain_sgd


class ClientHalf:
    """Each task gets a copy, and calls `begin` before the client trains and `end` after it.

    Vectors are flat, in the order of the global parameters. `start` and `instructions` are shared with other clients,
    and must not be changed.
    """

    def begin(self, start: Tensor, instructions: Mapping[str, Any], state: dict[str, Any]) -> Correction:
        """`instructions` came from the strategy. `state` is kept for this client's next task.

        The strategy's own `proximal` is added to what this returns.
        """
        return Correction()

    def end(self, delta: Tensor, *, steps: int, lr: float | Tensor) -> dict[str, Any]:
        """Returns what the strategy gets in `Update.values`.

        The client took `steps` steps at the mean rate `lr`, which is a flat vector if parameters differ in it. Steps
        are counted only under a correction that changes gradients or needs plain SGD.
        """
        return {}
