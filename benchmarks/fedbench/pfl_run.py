# mypy: disable-error-code="import-not-found, misc"
"""FedAvg in pfl. Every worker process runs this, and they sum their updates over gloo."""

import dataclasses
import os
import time
from typing import Any

import torch
from torch import Tensor, nn

from fedbench.loopback import require_loopback
from fedbench.training import Worker, cohorts, evaluate_and_save, optimizer_for
from fedbench.workloads import Job


class NetWithLoss(nn.Module):
    """The form of net that pfl asks for."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.net(x), y)

    def metrics(self, x: Tensor, y: Tensor) -> dict[str, Any]:
        return {}


def main(job: Job) -> None:
    require_loopback()  # Before the imports: one of them connects the workers.
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
    from pfl.callback.base import TrainingProcessCallback
    from pfl.data.dataset import Dataset
    from pfl.data.federated_dataset import FederatedDataset
    from pfl.hyperparam import NNTrainHyperParams
    from pfl.internal.ops.pytorch_ops import distributed
    from pfl.metrics import Metrics
    from pfl.model.pytorch import PyTorchModel

    workload, worker, sgd = job.workload, Worker(job), optimizer_for(job)
    round_ends: list[float] = []

    class FedAvgWithoutEvaluation(FederatedAveraging):
        """pfl evaluates on the clients in round 1 whatever the frequency, which the others do not."""

        def get_next_central_contexts(self, *args: Any) -> Any:
            contexts, *rest = super().get_next_central_contexts(*args)
            return contexts and tuple(dataclasses.replace(each, do_evaluation=False) for each in contexts), *rest

    class RoundTimer(TrainingProcessCallback):
        def after_central_iteration(self, *_: object, **__: object) -> Any:
            round_ends.append(time.time())
            return False, Metrics()

    # For each client that a worker trains, pfl draws one for every worker and keeps this worker's.
    rank, workers = distributed.global_rank, distributed.world_size
    draws = (client for cohort in cohorts(job) for client in cohort[rank::workers] for _ in range(workers))
    clients = FederatedDataset(lambda client: Dataset(worker.samples(client)), draws.__next__)
    FedAvgWithoutEvaluation().run(
        NNAlgorithmParams(
            central_num_iterations=workload.rounds,
            evaluation_frequency=workload.rounds,
            train_cohort_size=workload.per_round,
            val_cohort_size=None,
        ),
        SimulatedBackend(training_data=clients, val_data=None),
        PyTorchModel(NetWithLoss(worker.net), sgd, central_optimizer=sgd(worker.net.parameters(), lr=1.0)),
        NNTrainHyperParams(local_num_epochs=1, local_learning_rate=workload.lr, local_batch_size=workload.batch_size),
        callbacks=[RoundTimer()],
        send_metrics_to_platform=False,
    )
    if rank == 0:
        evaluate_and_save(job, worker.net, round_ends)
    torch.distributed.barrier()
    os._exit(0)  # In a normal exit, one of gloo's threads sometimes aborts the process.


if __name__ == "__main__":
    main(Job.from_arguments())
