"""Users' code, where stubs can import it."""

import os
import random
import signal
import threading
from pathlib import Path

import numpy as np
import torch
from torch import nn

from pbbackend.tracking import TBWriter
from pbbackend.training import Callback, Client, CounterCallback, Event, Report


def is_first_to(action: str) -> bool:
    """True once, across processes, if the test has set FAULTS_FOLDER."""
    try:
        Path(os.environ["FAULTS_FOLDER"], action).touch(exist_ok=False)
    except (KeyError, FileExistsError):
        return False
    return True


class Number(nn.Module):
    """One parameter that starts at 10."""

    def __init__(self) -> None:
        super().__init__()
        self.w = nn.Parameter(torch.tensor([10.0]))

    def forward(self, x):
        return self.w * torch.ones(len(x), 10)


class Adder(Client):
    """Adds 1, 2, 6 or 20, by its id, in place of training."""

    def train(self, reg=None):
        self.log.info("saw %s", self.model.w.item())
        self.model.w.data += (1, 2, 6, 20)[self.client_id]


class LeftoverChecker(Adder):
    """Checks that it finds nothing of the client before it, and leaves all that it can for the next."""

    def train(self, reg=None):
        w = self.model.w
        assert (w.grad, w.requires_grad, self.model.training, self.optimizer.state) == (None, True, True, {})
        assert not hasattr(self.model, "note")
        self.optimizer.param_groups[0]["lr"] = 0.0
        self.model(torch.zeros(1)).sum().backward()
        assert w.grad.item() == 10
        self.optimizer.step()
        super().train()
        w.register_hook(lambda gradient: gradient * 2)
        w.requires_grad = False
        self.model.register_forward_hook(lambda module, inputs, output: output * 2)
        self.model.eval().note = "mine"


class BatchNormNet(nn.Sequential):
    def __init__(self, width: int = 16) -> None:
        super().__init__(
            nn.Flatten(), nn.Linear(64, width), nn.BatchNorm1d(width), nn.Dropout(0.3), nn.Linear(width, 10)
        )


class RandomStatefulClient(Client):
    """Its weights depend on its state and on every global generator. With FAULTS_FOLDER it is slow, and dies once."""

    def train(self, reg=None):
        self.state["visits"] = self.state.get("visits", 0) + 1
        self.state["drift"] = self.state.get("drift", torch.zeros(10)) + torch.rand(10)
        TBWriter().add_scalar("visits", self.state["visits"], self.state["visits"])
        super().train(reg)
        self.model[-1].bias.data += 0.01 * self.state["drift"] * (random.random() + np.random.rand())
        if "FAULTS_FOLDER" in os.environ and "PBBACKEND_STUB" in os.environ:
            threading.Event().wait(random.SystemRandom().random() * 0.02)
            if self.state["visits"] == 2 and is_first_to("die"):
                self.state["visits"] = 99
                TBWriter().add_scalar("before dying", 1, 1)
                os.kill(os.getpid(), signal.SIGKILL)
            if self.round >= 4 and Path(os.environ["FAULTS_FOLDER"], "hang").exists():
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
                self.log.info("hanging")
                Path(os.environ["FAULTS_FOLDER"], f"hanging-{os.getpid()}").touch()
                threading.Event().wait()


class _Counter(CounterCallback):
    def __init__(self, event, name, event_freq):
        super().__init__(event, self.plot, name, event_freq)

    def plot(self, context):
        TBWriter().add_scalar(self.name, self.count + random.random(), context.global_step)


def count_batches():
    return _Counter(Event.ON_BATCH_END, "batches", 3)


def count_rounds():
    return _Counter(Event.ON_ROUND_END, "rounds", 3)


class KillsItsStub(Callback):
    """`once` and `always` are each a round and a client."""

    def __init__(self, once=None, always=None):
        super().__init__()
        self.once, self.always = once, always

    def on_epoch_end(self, context):
        task = context.round, context.client_id
        if "PBBACKEND_STUB" in os.environ and (task == self.always or (task == self.once and is_first_to("die"))):
            os.kill(os.getpid(), signal.SIGKILL)


class Raiser(Adder):
    """Client 1 raises in round 1, and everyone from round 2 on."""

    def train(self, reg=None):
        super().train()
        if self.client_id == 1 or self.round > 1:
            try:
                {}["cause"]
            except KeyError as error:
                raise ValueError("the effect") from error


class CrashesOrHangs(Adder):
    """Client 0 crashes every time, and client 3 never returns."""

    def train(self, reg=None):
        super().train()
        if self.client_id == 0:
            os._exit(3)
        if self.client_id == 3:
            threading.Event().wait()


class Waiter(Adder):
    """Never finishes round 2."""

    def train(self, reg=None):
        super().train()
        if self.round == 2:
            self.log.info("waiting")
            threading.Event().wait()


class Wide(nn.Module):
    def __init__(self, parameters: int) -> None:
        super().__init__()
        self.padding = nn.Parameter(torch.ones(parameters))
        self.linear = nn.Linear(64, 10)

    def forward(self, x):
        return self.linear(x.flatten(1)) * self.padding[:10]


def report_with(**changes):
    """A client class whose client 3 sends a report with these fields changed."""

    class Faulty(Adder):
        def get_report(self):
            report = super().get_report()
            return Report(**vars(report) | changes) if self.client_id == 3 else report

    return Faulty
