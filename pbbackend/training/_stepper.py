"""Taking optimizer steps with a strategy's correction in them, and noticing training that it did not reach."""

import contextlib
import math
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from pbbackend.training._gradient_terms import add_term, takes_terms
from pbbackend.training._plain_steps import PlainStepCheck
from pbbackend.training._sgd import PlainSgd
from pbbackend.training.correction import Correction
from pbbackend.training.exchange import Exchange, Role
from pbbackend.training.task import Incompatible

_Call = tuple[tuple[Any, ...], dict[str, Any]]


class Parameters(NamedTuple):
    """The model's parameters that travel, by name."""

    tensors: dict[str, Tensor]
    places: dict[str, slice]  # In the flat vector.
    names: dict[int, str]  # By the tensor's `id`.

    @classmethod
    def of(cls, exchange: Exchange, tensors: Mapping[str, Tensor]) -> Self:
        places = {name: entry.place for name, entry in exchange.untied() if entry.role is Role.PARAMETER}
        return cls({name: tensors[name] for name in places}, places, {id(tensors[name]): name for name in places})


class Stepper:
    """`start` is the flat parameters that the client downloaded, on its device.

    `only_with_gradient` is for a run that began in format 1, which must end as it began.
    """

    def __init__(
        self, correction: Correction, start: Tensor, parameters: Parameters, *, only_with_gradient: bool
    ) -> None:
        self._only_with_gradient = only_with_gradient
        self._correction = correction
        self._start = start
        self._parameters = parameters
        self._rates: dict[str, list[float]] = {}  # By parameter, those of its corrected steps.
        self._corrected_by_hand: dict[str, Tensor | None] = {}  # Gradients that an optimizer must leave as they are.
        self._depth = 0  # An optimizer that wraps or extends another takes one step, not two.
        self._uses_hooks = False
        self._has_trained = False
        self._check = PlainStepCheck() if correction.needs_plain_sgd else None

    @property
    def corrects(self) -> bool:
        return bool(self._correction)

    @cached_property
    def _shift(self) -> Tensor | None:
        shift = self._correction.shift
        return None if shift is None else shift.to(self._start.device, non_blocking=shift.is_cpu)

    @property
    def steps(self) -> int:
        return max(map(len, self._rates.values()), default=0)

    def mean_rate(self) -> float | Tensor:
        """The sum of a parameter's rates over `steps`. A flat vector, unless all parameters have the same."""
        steps, places = self.steps, self._parameters.places
        means = {name: _mean(self._rates.get(name, []), steps) for name in places}
        if len(distinct := set(means.values())) == 1:
            return distinct.pop()
        flat = torch.zeros_like(self._start, device="cpu")
        for name, place in places.items():
            flat[place] = means[name]
        return flat

    def step(self, optimizer: Any) -> None:
        """The step of `Client.train`.

        A user's optimizer is left to the hooks: it may be a wrapper that changes gradients, or skips the real step.
        """
        self._has_trained = True
        if self._correction and (isinstance(optimizer, PlainSgd) or not self._uses_hooks):
            self._correct(optimizer)
        optimizer.step()

    def count_steps(self, names: Collection[str], steps: int, lr: float) -> None:
        """For steps on those parameters that an engine has taken and corrected by itself."""
        if self._correction:
            self._rates = {name: [lr] * steps for name in self._parameters.places if name in names}

    @contextlib.contextmanager
    def in_every_step(self, *, has_own_loop: bool) -> Iterator[None]:
        """For users' code that steps an optimizer of its own. torch has only process-wide hooks to find those."""
        thread, self._uses_hooks = threading.get_ident(), True

        def enter(optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call | None:
            if threading.get_ident() != thread:
                return None
            self._depth += 1
            return self._before_step(optimizer, args, kwargs) if self._depth == 1 else None

        def leave(*_: object) -> None:
            if threading.get_ident() == thread:
                self._depth -= 1
                if not self._depth and self._check is not None:
                    self._check.after_step()

        def notice_training(module: nn.Module, _: object) -> None:
            if threading.get_ident() == thread and module.training and torch.is_grad_enabled():
                self._has_trained = True
                watcher.remove()  # A global hook slows every module's call.

        with contextlib.ExitStack() as hooks:
            if self._correction:
                hooks.enter_context(register_optimizer_step_pre_hook(enter))
                hooks.enter_context(register_optimizer_step_post_hook(leave))
                if has_own_loop:
                    watcher = hooks.enter_context(register_module_forward_pre_hook(notice_training))
            yield

    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call | None:
        """`args` starts with the optimizer. A closure makes the gradients anew, so they are corrected after it."""
        self._has_trained = True
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": self._corrected_closure(optimizer, kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._corrected_closure(optimizer, args[1]), *args[2:]), kwargs
        self._correct(optimizer)
        return None

    def _corrected_closure(self, optimizer: Any, closure: Callable[[], Any]) -> Callable[[], Any]:
        calls = 0

        def corrected() -> Any:
            nonlocal calls
            loss, calls = closure(), calls + 1
            self._correct(optimizer, is_new_step=calls == 1)
            if calls > 1 and isinstance(optimizer, torch.optim.LBFGS):
                # Its line search compares losses, which must fit the gradients. The first is what `step` returns.
                return loss + (self._penalty() - first_penalty)
            return loss

        first_penalty = self._penalty() if isinstance(optimizer, torch.optim.LBFGS) else 0.0
        return corrected

    @torch.no_grad()
    def _penalty(self) -> float:
        """What the correction is the gradient of."""
        total, shift = 0.0, self._shift
        for name, parameter in self._parameters.tensors.items():
            place = self._parameters.places[name]
            moved = parameter.flatten().to(self._start) - self._start[place]
            total += self._correction.proximal / 2 * float(moved @ moved)
            total += 0.0 if shift is None else float(shift[place].to(moved) @ moved)
        return total

    @torch.no_grad()
    def _correct(self, optimizer: Any, *, is_new_step: bool = True) -> None:
        # GradScaler leaves it to a fused optimizer to skip a step and to unscale, and sets these two to say so.
        if getattr(optimizer, "found_inf", False):
            return
        grad_scale, names = getattr(optimizer, "grad_scale", None), self._parameters.names
        scale = 1.0 if grad_scale is None else float(grad_scale)
        for group in optimizer.param_groups:
            lr = math.nan if group.get("lr") is None else float(group["lr"])
            for parameter in group["params"]:
                if (name := names.get(id(parameter))) is None:
                    continue
                if self._corrected_by_hand.pop(name, False) is not parameter.grad:
                    moves = self._add_to_gradient(name, parameter, scale)
                    if is_new_step:
                        self._rates.setdefault(name, []).append(lr if moves else 0.0)
                if self._check is not None:
                    self._check.before_step(optimizer, group, parameter, scale)

    @torch.no_grad()
    def correct_by_hand(self, model: nn.Module | None, lr: float) -> None:
        """`model` has the names of the model that was downloaded, which None stands for."""
        if not self._correction:
            return
        tensors = self._parameters.tensors
        given = tensors if model is None else dict(model.named_parameters(remove_duplicate=False))
        for name, own in tensors.items():
            if name not in given or given[name].shape != own.shape:
                raise Incompatible(f"correct_gradients got a model that has no {name} of shape {tuple(own.shape)}")
            moves = self._add_to_gradient(name, given[name], 1.0)
            self._rates.setdefault(name, []).append(float(lr) if moves else 0.0)
            self._corrected_by_hand[name] = given[name].grad

    def _add_to_gradient(self, name: str, parameter: Tensor, scale: float) -> bool:
        """False if the step leaves it out, as it does one that the client has frozen."""
        if not takes_terms(parameter, only_with_gradient=self._only_with_gradient):
            return False
        proximal, shift, place = self._correction.proximal, self._shift, self._parameters.places[name]
        if proximal:
            add_term(parameter, parameter - self._start[place].view_as(parameter).to(parameter), proximal * scale)
        if shift is not None:
            add_term(parameter, shift[place].view_as(parameter).to(parameter), scale)
        return True

    def check_reached(self, delta: Tensor) -> None:
        """Raises Incompatible if gradients moved a parameter with no corrected step.

        A client that sets its weights without training, as an attacker may, has no gradient to correct.
        """
        if not self._correction:
            return
        for name, parameter in self._parameters.tensors.items():
            was_trained = parameter.grad is not None or (self._has_trained and not self._rates)
            if was_trained and name not in self._rates and delta[self._parameters.places[name]].any():
                raise Incompatible(
                    f"its correction did not reach {name}, which the client changed with no step of a torch optimizer "
                    "on the model that it was given. Train that model with one, or call "
                    "self.correct_gradients(model, lr=...) before each step"
                )


def _mean(rates: list[float], steps: int) -> float:
    """Exact for a constant rate."""
    return rates[0] if len(rates) == steps and len(set(rates)) == 1 else math.fsum(rates) / steps
