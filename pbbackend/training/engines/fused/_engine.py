"""Trains a cohort as one stack, and gives its updates one by one or as their weighted sum."""

import math
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from pbbackend._util import gpus, seeds
from pbbackend._util.raised import Raised
from pbbackend.training._client import TRAINED
from pbbackend.training.correction import Correction
from pbbackend.training.engines._reference import train_one_by_one
from pbbackend.training.engines._workspace import Job, Workspace
from pbbackend.training.engines.fused._program import Unsupported
from pbbackend.training.engines.fused._stack import Stack
from pbbackend.training.engines.fused._stacked_client import StackedClient
from pbbackend.training.engines.fused._traced_model import TracedModel
from pbbackend.training.exchange import Role, Weights, changes_from
from pbbackend.training.task import Task, TaskResult, Trained, weight_of

_ROW_BYTES = 8

_Stacked = Mapping[
    str, Tensor
]  # For each tensor that travels, a flat row a client: a parameter's change, a buffer's value.


class FusedEngine:
    """A cohort in which anything unforeseen happens is trained by the reference, which also names any culprit."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._model: TracedModel | None = None
        self._refusal: Unsupported | None = None  # Holds for the current job.
        self._generators: list[torch.Generator] = []
        self._told: set[str] = set()

    def prepare(self, weights: Weights) -> TracedModel:
        """Raises Unsupported."""
        if self._model is None:
            self._model = TracedModel(self._workspace, weights)
            return self._model
        self._workspace.model.reset_to(weights)  # Or what this stub last did with it, such as scoring, would show.
        if self._workspace.shares_process or self._workspace.model.exchange.frozen_names:
            self._model.check_unchanged()  # The run's frozen values need not be those that were built here.
        return self._model

    def begin(self, job: Job) -> None:
        try:
            self.prepare(job.start)
            self._refusal = None
        except Unsupported as refusal:
            self._refusal = refusal

    def train(self, job: Job, cohort: Sequence[Task], updates: Sequence[Weights]) -> list[TaskResult]:
        order = _largest_first(cohort)
        tasks, updates = [cohort[at] for at in order], [updates[at] for at in order]
        if (trained := self._train_plainly(job, tasks)) is None:
            return _reordered(self._train_with_clients(job, tasks, updates), order)
        stacked = _on_cpu(trained[1])
        for row, update in enumerate(updates):
            for role in Role:
                for name, piece in self._workspace.model.exchange.pieces(update, role).items():
                    piece.copy_(stacked[name][row])
        return _reordered(trained[0], order)

    def sum(self, job: Job, cohort: Sequence[Task], total: Weights, *, adds: bool) -> list[TaskResult]:
        """Sets `total` to the weighted sum of the changes, the buffers' too, or with `adds` adds that to it."""
        assert job.assignment.weighting is not None
        order = _largest_first(cohort)
        tasks = [cohort[at] for at in order]
        results, stacked = self._train_plainly(job, tasks) or self._train_and_stack(job, tasks)
        weights = [weight_of(result, job.assignment.weighting) for result in results]
        exchange = self._workspace.model.exchange
        is_on_gpu = not next(iter(stacked.values())).is_cpu
        start = job.start if is_on_gpu else job.download.weights
        starts = exchange.pieces(start, Role.BUFFER)
        # On a GPU the cohort's sum is put together there, and then fetched whole.
        target, adds_pieces = (Weights(*map(torch.empty_like, start)), False) if is_on_gpu else (total, adds)
        for role in Role:
            factors = start[role].new_tensor(weights) if len(weights) > 1 and len(start[role]) else None
            for name, place in exchange.pieces(target, role).items():
                rows = changes_from(starts[name], stacked[name].to(place)) if name in starts else stacked[name]
                if factors is None and not adds_pieces:
                    torch.mul(rows[0], weights[0], out=place)
                else:
                    part = rows[0].mul_(weights[0]) if factors is None else factors @ rows
                    (place.add_ if adds_pieces else place.copy_)(part)
            if is_on_gpu:
                (total[role].add_ if adds else total[role].copy_)(target[role].cpu())
        return _reordered(results, order)

    def _train_plainly(self, job: Job, tasks: Sequence[Task]) -> tuple[list[TaskResult], _Stacked] | None:
        """With no `Client`, which would cost more than a small client's training. None if clients are needed."""
        workspace, assignment, model = self._workspace, job.assignment, self._model
        needs_clients = assignment.client_half or assignment.transforms or workspace.config.clients.do_test
        if (
            model is None
            or self._refusal
            or needs_clients
            or model.has_callbacks
            or workspace.model.exchange.local_names
        ):
            return None
        start, sizes = job.start, [len(task.rows) // _ROW_BYTES for task in tasks]
        self._generators += [torch.Generator() for _ in range(len(tasks) - len(self._generators))]
        own_seeds = seeds.derive_each(workspace.config.seed, "train", assignment.draw, [task.client for task in tasks])
        generators = list(map(torch.Generator.manual_seed, self._generators, own_seeds))
        rows = torch.frombuffer(bytearray().join([task.rows for task in tasks]), dtype=torch.int64)
        tensors, flat = model.stacked(len(tasks))
        parameters = workspace.model.exchange.pieces(start, Role.PARAMETER)
        for name, values in (parameters | workspace.model.exchange.pieces(start, Role.BUFFER)).items():
            flat[name].copy_(values if flat[name].is_floating_point() else values.round())
        try:
            stack = Stack(model, tensors, rows=rows, sizes=sizes, generators=generators, lr=assignment.lr)
            if any(task.proximal for task in tasks):
                corrections = [Correction(proximal=task.proximal) for task in tasks]
                stack.optimizer.correct(corrections, start.parameters, workspace.model.exchange)
            epochs = [stack.train_epoch() for _ in range(workspace.config.train.epochs)]
        except Exception:
            return None  # It happens again with clients, and is then reported.
        for name, values in parameters.items():
            flat[name].sub_(values)
        if not math.isfinite(_sum_of(flat.values()) + sum(each.loss for each in epochs[-1])):
            return None
        results: list[TaskResult] = []
        for row, (task, size, steps, mean) in enumerate(zip(tasks, sizes, stack.layout.steps, epochs[-1], strict=True)):
            for epoch, means in enumerate(epochs, 1) if workspace.logs_epochs else ():
                workspace.log_epoch(job, task, epoch, means[row].loss)
            workspace.log.info(TRAINED, size, mean.loss, extra=job.fields(task))
            results.append(Trained(size, *mean, task.global_step + steps * len(epochs), task.state, {}, {}))
        return results, flat

    def _train_and_stack(self, job: Job, tasks: Sequence[Task]) -> tuple[list[TaskResult], _Stacked]:
        """Gives the bits of `_train_plainly`, so that a callback which only looks changes nothing."""
        exchange = self._workspace.model.exchange
        updates = [exchange.empty() for _ in tasks]
        results = self._train_with_clients(job, tasks, updates)
        for result, update in zip(results, updates, strict=True):
            if not isinstance(result, Trained):
                update.parameters.zero_()
                update.buffers.copy_(job.download.weights.buffers)
        return results, {
            name: torch.stack([each[entry.role][entry.place] for each in updates]) for name, entry in exchange.untied()
        }

    def _train_with_clients(self, job: Job, tasks: Sequence[Task], updates: Sequence[Weights]) -> list[TaskResult]:
        try:
            if self._refusal is not None:
                raise Unsupported(*self._refusal.args)
            return self._train_stacked_clients(job, tasks, updates)
        except (Exception, SystemExit) as error:
            if gpus.fault():
                raise
            reason = (
                str(error) if isinstance(error, Unsupported) else f"training them together raised {Raised.of(error)}"
            )
        if reason not in self._told:
            self._told.add(reason)
            self._workspace.log.info("some clients take the reference engine, because %s", reason)
        results = train_one_by_one(self._workspace, job, tasks, updates)
        self._workspace.model.reset_to(job.start)  # For the next cohort.
        return results

    def _train_stacked_clients(self, job: Job, tasks: Sequence[Task], updates: Sequence[Weights]) -> list[TaskResult]:
        model, config = self._model, self._workspace.config
        assert model is not None
        tensors = {name: each.new_empty(len(tasks), *each.shape) for name, each in model.own.items()}
        clients = []
        for row, (task, update) in enumerate(zip(tasks, updates, strict=True)):
            clients.append(StackedClient(model, job, task, row=row, update=update))
            for name, tensor in model.own.items():
                tensors[name][row].copy_(tensor.detach())
        corrections = [client.run.correction for client in clients]
        if any(each.needs_plain_sgd for each in corrections) and (
            config.train.momentum or config.train.optimizer != "sgd"
        ):
            raise Unsupported("the strategy needs plain SGD")
        rows = [client.run.training_rows for client in clients]
        stack = Stack(
            model,
            tensors,
            rows=torch.cat(rows),
            sizes=list(map(len, rows)),
            generators=[client.generator for client in clients],
            lr=job.assignment.lr,
            keeps_last_steps=model.has_callbacks,
        )
        stack.optimizer.correct(corrections, job.start.parameters, self._workspace.model.exchange)
        for client in clients:
            client.stack = stack
            client.begin()
        for epoch in range(1, config.train.epochs + 1):
            working = [(row, client) for row, client in enumerate(clients) if client.result is None]
            for _, client in working:
                client.begin_epoch()
            means = stack.train_epoch() if working else []
            if not math.isfinite(_sum_of(tensors[name] for name in self._workspace.parameters.tensors)):
                # It may come from a gradient times zero, where torch's own backward pass would mask it.
                raise Unsupported("their stack gave NaN or an infinity")
            if stack.optimizer.has_pull_outside(stack.trained_names):
                raise Unsupported("the strategy moves a parameter that the loss does not reach")
            for row, client in working:
                client.end_epoch(means[row], is_last=epoch == config.train.epochs)
        return [client.result for client in clients if client.result is not None]


def _sum_of(tensors: Iterable[Tensor]) -> float:
    """It waits for a GPU once."""
    return float(torch.stack([each.sum() for each in tensors]).sum())


def _on_cpu(stacked: _Stacked) -> _Stacked:
    """From a GPU, in one copy for each dtype."""
    fetched = dict(stacked)
    for dtype in {rows.dtype for rows in stacked.values() if not rows.is_cpu}:
        alike = {name: rows for name, rows in stacked.items() if rows.dtype == dtype}
        joined = torch.cat(list(alike.values()), 1).cpu()
        fetched.update(zip(alike, joined.split_with_sizes([rows.shape[1] for rows in alike.values()], 1), strict=True))
    return fetched


def _largest_first(cohort: Sequence[Task]) -> list[int]:
    return sorted(range(len(cohort)), key=lambda at: -len(cohort[at].rows))


def _reordered(results: Sequence[TaskResult], order: Sequence[int]) -> list[TaskResult]:
    by_place = dict(zip(order, results, strict=True))
    return [by_place[at] for at in range(len(order))]
