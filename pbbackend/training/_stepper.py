"""Taking optimizer steps with a strategy's correction in them."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from pbbackend.training._sgd import PlainSgd
from pbbackend.training.correction import Correction


class Stepper:
    """`start` is the flat parameters that the client downloaded. `places` has each one's slice of it, by `id`."""

    def __init__(self, correction: Correction, start: Tensor, places: Mapping[int, slice]) -> None:
        self.corrected_steps = 0
        self._correction = correction
        self._start = start
        self._places = places
        self._depth = 0  # An optimizer that wraps or extends another takes one step, not two.
        self._uses_hooks = False

    def step(self, optimizer: Any) -> None:
        """The step of `Client.train`.

        A user's optimizer is left to the hooks: it may be a wrapper that changes gradients, or skips the real step.
        """
        if self._correction and (isinstance(optimizer, PlainSgd) or not self._uses_hooks):
            self._correct(optimizer)
        optimizer.step()

    @contextlib.contextmanager
    def in_every_step(self) -> Iterator[None]:
        """For users' code that steps an optimizer of its own. torch has only process-wide hooks to find those."""
        thread, self._uses_hooks = threading.get_ident(), True

        def enter(optimizer: torch.optim.Optimizer, *_: object) -> None:
            if threading.get_ident() == thread:
                if not self._depth:
                    self._correct(optimizer)
                self._depth += 1

        def leave(*_: object) -> None:
            self._depth -= threading.get_ident() == thread

        with contextlib.ExitStack() as hooks:
            if self._correction:
                hooks.enter_context(register_optimizer_step_pre_hook(enter))
                hooks.enter_context(register_optimizer_step_post_hook(leave))
            yield

    @torch.no_grad()
    def _correct(self, optimizer: PlainSgd | torch.optim.Optimizer) -> None:
        parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
        proximal, shift = self._correction.proximal, self._correction.shift
        ours = [parameter for parameter in parameters if id(parameter) in self._places]
        self.corrected_steps += bool(ours)
        for parameter in ours:
            if parameter.grad is None:
                continue
            if parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()
            gradient, place = parameter.grad, self._places[id(parameter)]
            if proximal:
                gradient.add_(parameter - self._start[place].view_as(parameter).to(parameter), alpha=proximal)
            if shift is not None:
                gradient.add_(shift[place].view_as(gradient).to(gradient))
