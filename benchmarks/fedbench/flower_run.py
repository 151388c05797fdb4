# mypy: disable-error-code="import-not-found, misc, untyped-decorator"
"""FedAvg in Flower's simulation, on Ray."""

import logging
import time
from collections.abc import Iterable
from typing import Any, cast

import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation

from fedbench.loopback import require_loopback, require_offline
from fedbench.net import make_net
from fedbench.training import cohorts, evaluate_and_save, worker_for
from fedbench.workloads import Job

_POLL_S = 0.02  # How often the server looks for replies. Flower's default is 0.1.


def make_client(job: Job) -> ClientApp:
    app = ClientApp()

    @app.train()
    def train(message: Message, _: Context) -> Message:
        worker = worker_for(job)
        worker.net.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
        worker.train(cast(int, message.content.config_records["task"]["client"]))
        metrics = MetricRecord({"num-examples": job.workload.client_samples})
        content = RecordDict({"arrays": ArrayRecord(worker.net.state_dict()), "metrics": metrics})
        return Message(content, reply_to=message)

    return app


def make_server(job: Job) -> ServerApp:
    app, workload = ServerApp(), job.workload
    schedule = cohorts(job)
    round_ends: list[float] = []

    class TimedFedAvg(FedAvg):
        def configure_train(self, *args: Any) -> list[Message]:
            """Flower's choice of nodes has no seed, so each is told whose samples to train on."""
            messages = list(super().configure_train(*args))
            for message, client in zip(messages, next(schedule), strict=True):
                message.content = RecordDict({**message.content, "task": ConfigRecord({"client": client})})
            return messages

        def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Any:
            replies = list(replies)
            # Flower would carry on without a failed client, and so do less work than the others.
            if (reports := sum(not reply.has_error() for reply in replies)) != workload.per_round:
                raise RuntimeError(f"round {server_round} has {reports} reports, not {workload.per_round}")
            aggregated = super().aggregate_train(server_round, replies)
            round_ends.append(time.time())
            return aggregated

    @app.main()
    def serve(grid: Grid, _: Context) -> None:
        if not job.stock:
            grid.pull_interval = _POLL_S  # type: ignore[attr-defined]
        strategy = TimedFedAvg(
            fraction_train=workload.per_round / workload.clients,
            fraction_evaluate=0.0,
            min_train_nodes=workload.per_round,
            min_available_nodes=workload.clients,
        )
        result = strategy.start(
            grid, ArrayRecord(make_net(workload.net, workload.hidden).state_dict()), workload.rounds
        )
        net = make_net(workload.net, workload.hidden)
        net.load_state_dict(result.arrays.to_torch_state_dict())
        evaluate_and_save(job, net, round_ends)

    return app


def _ray_for(job: Job) -> dict[str, Any]:
    if job.ray_address is not None:
        require_offline()
        return {"address": job.ray_address, "log_to_driver": False}
    require_loopback()
    return {
        "address": "local",
        "num_cpus": job.workers,
        "num_gpus": 0,
        "resources": {"TPU": 0},  # Ray asks a metadata server about any TPU that it finds.
        "include_dashboard": False,
        "log_to_driver": False,
        "_node_ip_address": "127.0.0.1",
        "_temp_dir": job.folder,
    }


def main(job: Job) -> None:
    backend = {"init_args": _ray_for(job), "client_resources": {"num_cpus": 1, "num_gpus": 0}}
    torch.set_num_threads(job.threads)
    logging.getLogger("flwr").setLevel(logging.WARNING)
    run_simulation(make_server(job), make_client(job), job.workload.clients, backend_config=backend)


if __name__ == "__main__":
    main(Job.from_arguments())
