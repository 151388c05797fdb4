"""A run's model as the fused engine has it, if nothing in the run rules that engine out."""

from typing import NamedTuple

import torch
from torch import Tensor

from pbbackend.training._client import Client
from pbbackend.training._forward import needs_targets
from pbbackend.training._trainer import needs_two_samples
from pbbackend.training.callbacks import Event
from pbbackend.training.engines._workspace import Workspace
from pbbackend.training.engines.fused._losses import check_loss
from pbbackend.training.engines.fused._program import Program, Unsupported
from pbbackend.training.engines.fused._trace import check_train, trace
from pbbackend.training.exchange import Role, Weights

_TRACED_ROWS = 2, 3  # A program that holds for both depends on neither. Any other size is checked when it first occurs.
_MOST_CLIENTS = {"cpu": 128, "cuda": 1024}
_MOST_NUMBERS = {"cpu": 1 << 20, "cuda": 1 << 28}  # In a stack's tensors and values. On the CPU, it stays in the cache.
_ENOUGH_MULTIPLICATIONS = {"cpu": 1 << 23, "cuda": 1 << 36}  # In a step, for its calls from Python not to matter.


class Stacked(NamedTuple):
    tensors: dict[str, Tensor]  # Each has the clients as its first dimension.
    flat: dict[str, Tensor]  # Views of those, as matrices.


class TracedModel:
    """Raises Unsupported. `weights` are any that the model can take."""

    def __init__(self, workspace: Workspace, weights: Weights) -> None:
        _check_run(workspace)
        reusable, exchange = workspace.model, workspace.model.exchange
        self.workspace = workspace
        self.module = reusable.reset_to(weights)
        if needs_targets(self.module):
            raise Unsupported("the model takes the targets")
        names = [*(name for name, _ in exchange.untied()), *exchange.local_names]
        # Those of the model's tensors that each client has for itself.
        self.own: dict[str, Tensor] = {name: reusable.tensors[name] for name in names}
        for name, entry in exchange.untied():
            if entry.role is Role.PARAMETER and self.own[name].dtype != exchange.parameters_dtype:
                raise Unsupported(f"{name} is {entry.dtype}")
        self.has_callbacks = bool(workspace.components.client_callbacks())
        self.needs_two_samples = needs_two_samples(self.module)
        self.samples = workspace.data.all_train_samples(workspace.device)
        self.loss = workspace.components.loss()
        self.program = self._trace(_TRACED_ROWS[0])
        check_train(reusable.reset_to(weights))
        self._stacked: dict[int, Stacked] = {}
        self._checked_rows = {_TRACED_ROWS[0]}
        self.check_batches_of(_TRACED_ROWS[1])
        output = torch.full(
            (2, *self.program.output_shape), 0.5, dtype=exchange.parameters_dtype, device=workspace.device
        )
        targets = self.samples._targets_of(self._trial_rows(2))
        check_loss(self.loss, output.requires_grad_().clone(), targets)

    def _trial_rows(self, count: int) -> Tensor:
        return self.samples._as_index(torch.zeros(count, dtype=torch.int64))

    def _trace(self, rows: int) -> Program:
        inputs = self.samples._inputs_of(self._trial_rows(rows))
        return trace(self.module.train(), self.own, inputs)

    def check_batches_of(self, rows: int) -> None:
        if rows not in self._checked_rows:
            if self._trace(rows) != self.program:
                raise Unsupported("what the model does depends on the size of its batch")
            self._checked_rows.add(rows)

    def check_unchanged(self) -> None:
        """For after users' code has run, which may have changed a global that the model reads."""
        if self._trace(_TRACED_ROWS[0]) != self.program:
            raise Unsupported("the model no longer does what it did at the start")

    def stacked(self, clients: int) -> Stacked:
        """Memory for that many clients' own tensors, which the next call may use again."""
        if clients not in self._stacked:
            # One client trains in the model's own memory, since a large model may not fit twice.
            tensors = {name: each.data.expand(clients, *each.shape).contiguous() for name, each in self.own.items()}
            flat = {name: each.view(clients, -1) for name, each in tensors.items()}
            self._stacked = dict(list(self._stacked.items())[-1:]) | {clients: Stacked(tensors, flat)}
        return self._stacked[clients]

    @property
    def cohort_size(self) -> int:
        """How many clients are worth stacking. "auto" counts as the CPU, since any stub may turn out to have no GPU."""
        config = self.workspace.config
        kind, batch_size = "cuda" if config.runtime.device == "cuda" else "cpu", config.train.batch_size
        numbers = sum(tensor.numel() for tensor in self.own.values()) + batch_size * self.program.numbers
        by_work = _ENOUGH_MULTIPLICATIONS[kind] // (batch_size * self.program.multiplications + 1)
        return max(min(by_work, _MOST_NUMBERS[kind] // numbers, _MOST_CLIENTS[kind]), 1)


def _check_run(workspace: Workspace) -> None:
    components = workspace.components
    if components.client_class() not in (None, Client):
        raise Unsupported("the client is a class of your own")
    if components.has_own_optimizer():
        raise Unsupported("the optimizer is your own")
    if not workspace.data.is_arrays:
        raise Unsupported("the data is read lazily, or has a collate function")
    if workspace.model.exchange.extra_states:
        raise Unsupported("the model has extra state")
    for event in Event.ON_BATCH_START, Event.ON_BATCH_END:
        for name in components.client_callbacks().listening_to(event):
            raise Unsupported(f"the callback {name} sees each batch")
