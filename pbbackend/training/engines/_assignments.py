"""Chooses a run's engine, and takes an assignment through it cohort by cohort."""

import itertools
from collections.abc import Iterator

from pbbackend.training.engines._reference import train_one_by_one
from pbbackend.training.engines._workspace import Job, Workspace
from pbbackend.training.engines.fused import FusedEngine, Unsupported
from pbbackend.training.exchange import Weights, add_weights, rows_of
from pbbackend.training.task import CohortTree, EngineChoice, Task, TaskResult


class Engines:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._fused = FusedEngine(workspace)
        self._spare_sums: list[Weights] = []

    def choose(self, weights: Weights) -> EngineChoice:
        """What `runtime.engine = "auto"` stands for. It depends on the config and the model, and never on timing."""
        try:
            model = self._fused.prepare(weights)
        except Unsupported as reason:
            return EngineChoice(reason=str(reason))
        # In a stack, a client's rounding depends on who else was sampled, and clipping would not bound that influence.
        return EngineChoice(cohort_size=1 if self._workspace.config.privacy.is_on else model.cohort_size)

    def train(self, job: Job, slot: Weights) -> list[TaskResult]:
        """Fills the slot, whose vectors have a row for each update, or one row for their sum."""
        tasks, rows = job.assignment.tasks, rows_of(slot, job.download.weights)
        if not job.assignment.is_fused:
            return train_one_by_one(self._workspace, job, tasks, rows)
        self._fused.begin(job)
        if job.assignment.weighting is not None:
            return self._sum(job, job.assignment.cohorts, iter(tasks), rows[0])
        results: list[TaskResult] = []
        for size in _sizes(job.assignment.cohorts):
            cohort = slice(len(results), len(results) + size)
            results += self._fused.train(job, tasks[cohort], rows[cohort])
        return results

    def _sum(self, job: Job, tree: CohortTree, tasks: Iterator[Task], total: Weights) -> list[TaskResult]:
        """The server adds the sums of assignments in the same way, so it does not matter where the tree is cut."""
        if isinstance(tree, int):
            return self._fused.sum(job, list(itertools.islice(tasks, tree)), total, adds=False)
        first, second = tree
        results = self._sum(job, first, tasks, total)
        if isinstance(second, int):
            return results + self._fused.sum(job, list(itertools.islice(tasks, second)), total, adds=True)
        other = self._spare_sums.pop() if self._spare_sums else self._workspace.model.exchange.empty()
        results += self._sum(job, second, tasks, other)
        add_weights(total, other)
        self._spare_sums.append(other)
        return results


def _sizes(tree: CohortTree) -> list[int]:
    return [tree] if isinstance(tree, int) else [size for branch in tree for size in _sizes(branch)]
