"""The clients' half of a strategy: a term that is added to the gradient in every optimizer step."""

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from pbbackend.training._pristine import PristineModel
from pbbackend.training.components import PlainSgd


class Correction:
    """Vectors are flat, in the order of the global parameters."""

    def begin(self, start: Tensor, broadcast: Mapping[str, Tensor], state: dict[str, Any]) -> None:
        """`broadcast` comes from the server with the model. `state` is kept for the client's next task."""

    def correct(self, gradient: Tensor, parameter: Tensor, part: slice) -> None:
        """Changes the gradient of the parameter that is this part of the vectors."""

    def end(self, delta: Tensor, *, steps: int, lr: float) -> dict[str, Tensor]:
        """What to send to the server beside the update."""
        return {}


class Proximal(Correction):
    """The gradient of (mu / 2) |w - w_start|^2."""

    def __init__(self, mu: float) -> None:
        self.mu = mu

    def begin(self, start: Tensor, broadcast: Mapping[str, Tensor], state: dict[str, Any]) -> None:
        self.start = start

    def correct(self, gradient: Tensor, parameter: Tensor, part: slice) -> None:
        gradient.add_(parameter - self.start[part].view_as(parameter).to(parameter), alpha=self.mu)


class Corrector:
    """Applies a correction in whichever optimizer steps the model, also one that a user's own loop makes."""

    def __init__(self, correction: Correction, model: PristineModel) -> None:
        self.steps = 0
        self._correction = correction
        self._parts = {
            id(model.tensors[name]): slice(entry.start, entry.start + model.tensors[name].numel())
            for name, entry in model.layout.entries.items()
            if entry.is_parameter
        }

    @torch.no_grad()
    def _before_step(self, parameters: Sequence[Tensor]) -> None:
        ours = [parameter for parameter in parameters if id(parameter) in self._parts]
        self.steps += bool(ours)
        for parameter in ours:
            if parameter.grad is not None:
                if parameter.grad.is_sparse:
                    parameter.grad = parameter.grad.to_dense()
                self._correction.correct(parameter.grad, parameter, self._parts[id(parameter)])

    @contextlib.contextmanager
    def applied(self, optimizer: object) -> Iterator[None]:
        if isinstance(optimizer, PlainSgd):
            optimizer.before_step = self._before_step
        thread = threading.get_ident()
        depth = 0  # An optimizer that wraps or extends another takes one step, not two.

        def enter(stepping: torch.optim.Optimizer, *_: object) -> None:
            nonlocal depth
            if threading.get_ident() == thread and (depth := depth + 1) == 1:
                self._before_step([parameter for group in stepping.param_groups for parameter in group["params"]])

        def leave(*_: object) -> None:
            nonlocal depth
            depth -= threading.get_ident() == thread

        with register_optimizer_step_pre_hook(enter), register_optimizer_step_post_hook(leave):
            yield
