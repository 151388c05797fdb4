"""The federation and what its stubs and the serving stubs run. The soak and the undisturbed run share it."""

import functools
import hashlib
import os
import sys
import time

import torch
from torch import nn

import pbbackend as pb
from pbbackend.federation import Config
from pbbackend.serving import load_version
from pbbackend.tracking import TBWriter
from pbbackend.training import Client
from soakbench.counters import CallCounter
from soakbench.plan import CLIENTS_A_ROUND, STUBS, Plan

_IMAGE_EVERY = 5
_PREDICT_S = 0.01
_PROGRESS_STEPS = 200

log = pb.get_logger("soak")


def config(plan: Plan, *, disturbed: bool) -> Config:
    return Config.from_dict(
        {
            "seed": plan.seed,
            # Exactness ends for a client whose stub dies more often than it may be tried again.
            "clients": {
                "total": 20,
                "per_round": CLIENTS_A_ROUND,
                "retries": 50,
                "callbacks": ["pbbackend.training:LogScalars"],
            },
            "train": {"rounds": plan.rounds, "batch_size": 16, "lr": 0.05, "eval_every": 5},
            "strategy": {"name": "fedavgm"},
            "runtime": {"executor": "stubs" if disturbed else "inline", "stubs": STUBS},
            "tracking": {"tensorboard": disturbed},
        }
    )


class Net(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10))


@functools.cache
def _counter() -> CallCounter:
    return CallCounter("client")


class StatefulClient(Client):
    """Its step size follows its visits and its past losses, so a state that is lost or kept twice changes the hash."""

    def run(self) -> None:
        visits = self.state["visits"] = self.state.get("visits", 0) + 1
        memory = self.state.get("memory", torch.zeros(1))
        self.optimizer.param_groups[0]["lr"] /= 1 + visits % 3 + float(memory)
        writer = TBWriter()
        writer.add_scalar("visits", visits, self.round)
        if visits % _IMAGE_EVERY == 1:
            writer.add_image("noise", torch.rand(8, 8), self.round, dataformats="HW")
        _counter().log(self.log.info)
        super().run()
        _counter().log(self.log.info)
        self.state["memory"] = 0.9 * memory + 0.1 * self.loss


@torch.no_grad()
def answer(model: nn.Module, input_id: int) -> str:
    """A digest of the exact scores for one of the fixed inputs."""
    scores = model.eval()(torch.rand(1, 64, generator=torch.Generator().manual_seed(input_id)))
    return hashlib.blake2b(scores.numpy().tobytes(), digest_size=8).hexdigest()


class Predictor:
    def __init__(self) -> None:
        self._model = Net()
        self._counter = CallCounter("predictor")

    def predict(self, published: object, input_id: int) -> dict[str, object]:
        version = load_version(self._model, published)
        self._counter.log(log.info)
        time.sleep(_PREDICT_S)  # So that kills also land inside calls.
        return {"version": version, "digest": answer(self._model, input_id)}

    def show_progress(self) -> None:
        token = os.urandom(4).hex()
        for step in range(1, _PROGRESS_STEPS + 1):
            print(f"\rprogress {token} {step}/{_PROGRESS_STEPS}", end="", file=sys.stderr, flush=True)
        print(file=sys.stderr)
