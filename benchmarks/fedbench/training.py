"""The clients' work and the evaluation, shared by the plain loop, pfl and Flower."""

import functools
import random
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fedbench import idx
from fedbench.net import make_net
from fedbench.workloads import Job, Outcome


class BareSgd:
    """Quicker than torch.optim.SGD, in its steps and because it does not import the compiler."""

    def __init__(self, parameters: Iterable[nn.Parameter], *, lr: float) -> None:
        self._parameters = list(parameters)
        self._lr = lr
        self.param_groups = [{"lr": lr}]  # pfl reports it.

    def zero_grad(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    @torch.no_grad()
    def step(self) -> None:
        for parameter in self._parameters:
            assert parameter.grad is not None
            parameter.sub_(parameter.grad, alpha=self._lr)


def optimizer_for(job: Job) -> type[BareSgd] | type[torch.optim.SGD]:
    return torch.optim.SGD if job.stock else BareSgd


def cohorts(job: Job) -> Iterator[list[int]]:
    """Each round's clients."""
    draws, workload = random.Random(job.seed), job.workload
    return (draws.sample(range(workload.clients), workload.per_round) for _ in range(workload.rounds))


class Worker:
    """A process's net and training set. The images stay bytes until a client needs them."""

    def __init__(self, job: Job) -> None:
        torch.set_num_threads(job.threads)
        self._job = job
        self._x, self._y = map(torch.from_numpy, idx.read(Path(job.data), "train"))
        self.net = make_net(job.workload.net, job.workload.hidden)

    def samples(self, client: int) -> tuple[Tensor, Tensor]:
        """In an order that is the same in any process. The set comes shuffled, so a run of its rows is IID."""
        size = self._job.workload.client_samples
        order = torch.randperm(size, generator=torch.Generator().manual_seed(client))
        rows = (client * size + order) % len(self._y)
        return self._x.index_select(0, rows).float().div_(255), self._y[rows].long()

    def train(self, client: int) -> None:
        workload = self._job.workload
        optimizer = optimizer_for(self._job)(self.net.parameters(), lr=workload.lr)
        for x, y in zip(*(torch.split(each, workload.batch_size) for each in self.samples(client)), strict=True):
            cross_entropy(self.net(x), y).backward()  # type: ignore[no-untyped-call]
            optimizer.step()
            optimizer.zero_grad()


@functools.cache
def worker_for(job: Job) -> Worker:
    """Each process has one Worker, however many clients it serves."""
    return Worker(job)


@torch.no_grad()
def evaluate_and_save(job: Job, net: nn.Module, round_ends: list[float]) -> None:
    """Evaluates the net and hands the outcome to the benchmark."""
    x, y = map(torch.from_numpy, idx.read(Path(job.data), "t10k"))
    output = torch.cat([net(part.float().div_(255)) for part in torch.split(x, 1000)])
    accuracy = (output.argmax(dim=1) == y).float().mean().item()
    job.write_outcome(Outcome(round_ends=round_ends, accuracy=accuracy, loss=cross_entropy(output, y.long()).item()))
