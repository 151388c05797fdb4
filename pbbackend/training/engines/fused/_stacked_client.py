"""A client of a stack that needs more than training: it has callbacks, state, a test set or a strategy's half."""

import contextlib
import random
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import nn

from pbbackend._util import seeds
from pbbackend.training.callbacks import Context, Event
from pbbackend.training.engines._client_run import ClientRun
from pbbackend.training.engines._workspace import Job
from pbbackend.training.engines.fused._losses import MeanLoss
from pbbackend.training.engines.fused._program import Unsupported
from pbbackend.training.engines.fused._stack import Stack
from pbbackend.training.engines.fused._traced_model import TracedModel
from pbbackend.training.exchange import Weights
from pbbackend.training.task import Failed, Task, TaskResult


class StackedClient:
    """Users' code sees what it would under the reference: the model with this client's values, and its generators.

    Once it has a `result`, its row trains on unseen, so that the other rows' bits do not depend on that.
    """

    stack: Stack
    result: TaskResult | None = None

    def __init__(self, model: TracedModel, job: Job, task: Task, *, row: int, update: Weights) -> None:
        """Leaves the model with the values from which this client starts."""
        self._model, self._job, self._task, self._row, self._update = model, job, task, row, update
        with model.workspace.labelled(job, task):
            self.run = ClientRun(model.workspace, job, task)
        state, *self._gpu_states = seeds.torch_states()
        self.generator = torch.Generator().set_state(state)
        self._random_states = random.getstate(), np.random.get_state()
        self._context = Context(self._show_model, client_id=task.client, out=job.out)
        self._context.round, self._context.global_step = job.assignment.round, task.global_step
        self._steps = 0
        self._has_seen_model = False  # A callback may then have kept it.
        self._modes: list[tuple[nn.Module, bool]] | None = None  # As built, while the model has this client's values.

    def begin(self) -> None:
        self._fire(Event.ON_TRAIN_START)

    def begin_epoch(self) -> None:
        if self._context.stop_reason is None:
            self._context.epoch += 1
            self._fire(Event.ON_EPOCH_START)
        if self.result is None and self._context.stop_reason is not None:
            raise Unsupported("a callback stops the training as an epoch starts")

    def end_epoch(self, mean: MeanLoss, *, is_last: bool) -> None:
        if self.result is not None:
            return
        context, steps = self._context, self.stack.layout.steps[self._row]
        self._steps += steps
        context.global_step += steps
        context.metrics = {**context.metrics, "loss": mean.loss}
        context.batch = self.stack.last_batch(self._row)
        self._model.workspace.log_epoch(self._job, self._task, context.epoch, mean.loss)
        self._fire(Event.ON_EPOCH_END)
        if is_last or context.stop_reason is not None:
            self._fire(Event.ON_TRAIN_END)
            self._take_turn(partial(self._finish, mean))

    def _finish(self, mean: MeanLoss) -> None:
        self._load()
        self._model.workspace.model.drop_gradients()
        self.run.take_training(*mean, self._context.metrics, steps=self._steps, names=self.stack.trained_names)
        self.result = self.run.finish(self._update)

    def _fire(self, event: Event) -> None:
        if self.result is not None or not self.run.callbacks.listening_to(event):
            return
        self._take_turn(partial(self._call_callbacks, event))
        if self.result is None:
            self._model.check_unchanged()
        if self.result is None and self._modes is not None:
            for name, tensor in self._model.own.items():
                self.stack.tensors[name][self._row].copy_(tensor.detach())
            for module, is_training in self._modes:
                module.training = is_training
            if self._model.workspace.model.has_changed_attributes():
                raise Unsupported("a callback changes more of the model than its tensors' values")
        elif self._modes is not None:
            self._model.workspace.model.reset_to(self._job.start)
        self._modes = None

    def _call_callbacks(self, event: Event) -> None:
        if self._has_seen_model:
            self._load()
        try:
            self.run.callbacks.fire(event, self._context)
        except Exception as error:
            if event is not Event.ON_TRAIN_END:
                self._context.exception = error
                self.run.callbacks.fire(Event.ON_EXCEPTION, self._context)
            raise
        if self._has_seen_model:
            self._model.workspace.model.check_frozen()

    def _show_model(self) -> nn.Module:
        self._has_seen_model = True
        if self._modes is None:
            self._load()
        return self._model.module

    def _load(self) -> None:
        module = self._model.workspace.model.reset_to(self._job.start)
        self._modes = [(each, each.training) for each in module.modules()]
        for name, tensor in self._model.own.items():
            tensor.data.copy_(self.stack.tensors[name][self._row])
        for name, gradient in self.stack.last_gradients(self._row).items():
            self._model.own[name].grad = gradient
        if self._steps:
            module.train()

    def _take_turn(self, work: Callable[[], None]) -> None:
        if self.result is None:
            with self._own_generators():
                if isinstance(failure := self._model.workspace.attempt(self._job, self._task, work), Failed):
                    self.result = failure

    @contextlib.contextmanager
    def _own_generators(self) -> Iterator[None]:
        seeds.set_torch_states([self.generator.get_state(), *self._gpu_states])
        random.setstate(self._random_states[0])
        np.random.set_state(self._random_states[1])
        yield
        state, *self._gpu_states = seeds.torch_states()
        self.generator.set_state(state)
        self._random_states = random.getstate(), np.random.get_state()
