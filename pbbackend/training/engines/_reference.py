"""The reference engine: one client at a time, through the methods of `Client`. It runs any model and any subclass."""

from collections.abc import Sequence
from functools import partial

from pbbackend.training.engines._client_run import ClientRun
from pbbackend.training.engines._workspace import Job, Workspace
from pbbackend.training.exchange import Weights
from pbbackend.training.task import Task, TaskResult, Trained


def train_one_by_one(
    workspace: Workspace, job: Job, tasks: Sequence[Task], updates: Sequence[Weights]
) -> list[TaskResult]:
    """Fills each task's update. A client that fails does so alone."""

    def train(task: Task, update: Weights) -> Trained:
        run = ClientRun(workspace, job, task)
        run.train()
        return run.finish(update)

    try:
        pairs = zip(tasks, updates, strict=True)
        return [workspace.attempt(job, task, partial(train, task, update)) for task, update in pairs]
    finally:
        workspace.model.drop_gradients()
