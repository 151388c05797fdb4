"""Where tensors are on a machine with GPUs, which are simulated. Their arithmetic is the CPU's, and so are the bits."""

import contextvars
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Subset, TensorDataset

from pbbackend._util import seeds
from pbbackend.federation.executors import StubExecutor
from pbbackend.pool.managed import ManagedPool
from pbbackend.training import Callback, Client
from support.faulty_gpu import ERROR, fail
from support.federation import ON_STUBS, REFERENCE, outcome, said, small_config, table
from support.simulated_gpu import Gpus

SMALL = {"train.rounds": 2, "clients.total": 4, "clients.per_round": 4, "data.size": None, "data.size_range": [5, 14]}
SMALL |= {"train.batch_size": 5, "data.scale": 16, "runtime.device": "auto"}
WEIGHTS = torch.linspace(1, 2, 10)


@pytest.fixture
def run(run):
    """On few samples, since each call of torch is slow in the simulation."""
    pixels = torch.randint(17, (70, 64), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    sets = (TensorDataset(x, torch.arange(len(x)) % 10) for x in pixels.split(60))
    return partial(run, data=tuple(sets))


@pytest.fixture
def on_gpus(monkeypatch):
    return lambda: Gpus().installed(monkeypatch)


def net(depth=1, *, frozen=False):
    hidden = [layer for _ in range(depth) for layer in (nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU())]
    first = nn.Linear(64, 8).requires_grad_(not frozen)
    return nn.Sequential(nn.Flatten(), first, *hidden, nn.Linear(8, 10))


def linear():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))


def engine_lines(result):
    return [line for line in said(result.out, "INFO") if " engine" in line]


class OwnLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = WEIGHTS

    def forward(self, output, target):
        return (F.cross_entropy(output, target, reduction="none") * self.weights[target]).mean()


CASES = {
    "sums": ({"strategy.name": "fedprox", "train.momentum": 0.5}, {}),
    "single updates": ({"strategy.name": "median", "train.optimizer": "adam"}, {}),
    "scaffold": ({"strategy.name": "scaffold", "compression.name": "topk"}, {"loss": OwnLoss}),
    "fedbuff": ({"strategy.name": "fedbuff", "compression.name": "quantize"}, {"loss": nn.CrossEntropyLoss(WEIGHTS)}),
    "privacy": (
        {"privacy.clip": 1.0, "privacy.noise_multiplier": 0.1, "privacy.seed": 1, "clients.per_round": 3},
        {"model": linear, "loss": partial(F.cross_entropy, weight=WEIGHTS)},
    ),
    "local and frozen": (
        {"model.local": ["3.*"], "clients.do_test": True, "data.validation_share": 0.1},
        {"model": partial(net, frozen=True), "metrics": {"top": lambda output, target: output.numpy().max()}},
    ),
    "one client": (
        {"clients.per_round": 1},
        {"model": linear, "loss": lambda output, target: F.cross_entropy(output, target, WEIGHTS)},
    ),
}


@pytest.mark.parametrize(
    ("case", "engine"),
    [(case, "auto") for case in CASES if case != "fedbuff"]
    + [(case, "reference") for case in ("fedbuff", "local and frozen")],
)
def test_a_run_on_a_gpu_takes_the_same_engine_and_steps_as_on_the_cpu(run, on_gpus, case, engine):
    settings, given = SMALL | CASES[case][0] | {"runtime.engine": engine}, {"model": net} | CASES[case][1]
    with on_gpus() as gpus:
        result = run(settings, **given)
    expected = run(settings, **given)
    assert gpus.used == {torch.device("cuda", 0)}
    assert outcome(result.out) == outcome(expected.out)
    assert engine_lines(result) == engine_lines(expected)
    assert len(engine_lines(result)) == 1
    assert ("fused" in engine_lines(result)[0]) == (engine == "auto")
    assert said(result.out, "WARNING") == said(expected.out, "WARNING")


class OwnLoop(Client):
    """Moves nothing but what its loader's worker gives it, and keeps one tensor off the device."""

    def train(self):
        earlier = self.state.setdefault("earlier", [each.detach().clone() for each in self.model.parameters()])
        counts = self.state.setdefault("counts", torch.zeros(10))
        loaders = [DataLoader(each, 20) for each in (self.trainset, Subset(self.trainset, torch.arange(3)))]
        batches = [*loaders[0], *loaders[1], self.trainset[:4]]
        if (self.client_id, self.round) == (0, 1):
            forked = DataLoader(self.trainset, 20, num_workers=1, multiprocessing_context="fork")
            batches += [(x.to(self.device), y.to(self.device)) for x, y in forked]
        for x, y in batches:
            self.optimizer.zero_grad()
            pull = sum((each - old).square().sum() for each, old in zip(self.model.parameters(), earlier, strict=True))
            (self.loss_fn(self.model(x), y) + pull).backward()
            self.optimizer.step()
            counts += torch.bincount(y.cpu(), minlength=10)


def as_floats(samples):
    x, y = torch.utils.data.default_collate(samples)
    return torch.from_numpy(x.numpy() / 16).float(), y


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("collate", [None, as_floats])
def test_an_own_loop_finds_batches_loss_and_state_on_the_device_also_after_a_resume(run, on_gpus, tmp_path, collate):
    loss, settings = (
        nn.CrossEntropyLoss(WEIGHTS),
        SMALL | {"strategy.name": "fedprox", "data.scale": None if collate else 16},
    )
    given = {"model": linear, "client": OwnLoop if collate is None else Client, "loss": loss, "collate": collate}
    with on_gpus():
        run(settings | {"train.rounds": 1}, out=tmp_path / "run", **given)
        resumed = run(settings, out=tmp_path / "run", resume=True, **given)
        assert loss.weight.is_cpu
    assert resumed.weights_sha256 == run(settings, **given).weights_sha256


@pytest.mark.parametrize(
    ("settings", "engine"),
    [
        ({}, "auto"),
        ({"strategy.name": "median", "train.loss": "mse"}, "auto"),
        ({"strategy.name": "scaffold"}, "reference"),
    ],
)
def test_more_steps_and_more_tensors_add_no_wait_for_the_gpu(run, on_gpus, settings, engine):
    def cost(size, depth):
        """Of a second round, which leaves out setting up."""
        counts = []
        note = type("Note", (Callback,), {"on_round_end": lambda *_: counts.append(gpus.counts.copy())})
        sizes = {"data.size": size, "data.size_range": None, "clients.per_round": 2, "runtime.engine": engine}
        with on_gpus() as gpus:
            run(SMALL | settings | sizes, model=partial(net, depth, frozen=True), callbacks=[note()])
        return counts[1] - counts[0]

    few, longer, deeper = cost(5, 1), cost(15, 1), cost(5, 2)
    assert 0 < max(longer["waits"], deeper["waits"]) <= few["waits"]
    assert longer["up"] - few["up"] == 2 * 10 * 8  # The further samples' row numbers, and nothing for a step.


@pytest.mark.parametrize("engine", ["auto", "reference"])
def test_data_and_frozen_tensors_that_do_not_fit_stay_on_the_cpu_and_change_no_bit(run, on_gpus, engine):
    def model():
        return linear().append(nn.ReLU()).append(nn.Linear(10, 10).requires_grad_(False))

    settings = SMALL | {"runtime.engine": engine, "train.batch_size": 2}
    with on_gpus() as gpus:
        gpus.free_bytes = 100
        result = run(settings, model=model)
    assert gpus.largest_copy < 60 * 64  # The training set.
    assert len(engine_lines(result)) == 1
    assert result.weights_sha256 == run(settings, model=model).weights_sha256


def test_a_stub_makes_its_gpu_the_current_one_and_cuda_stacks_more_clients(run, on_gpus, monkeypatch):
    class Net(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Flatten(), nn.Dropout(0.2), nn.Linear(64, 10))
            self.scale = torch.ones(10, device="cuda")

        def forward(self, x):
            return super().forward(x.to("cuda")) * self.scale

    monkeypatch.setenv("PBBACKEND_STUB", "stub-3")
    with on_gpus() as gpus:
        result = run(SMALL | {"runtime.device": "cuda"}, model=Net)
    assert gpus.used == {torch.device("cuda", 1)}
    assert [line.partition(",")[0] for line in engine_lines(result)] == [
        "the fused engine trains the clients in stacks of up to 1024"
    ]


def test_each_client_has_its_own_draws_on_a_gpu_and_the_host_gets_its_generators_back(run, on_gpus):
    class Drawing(Callback):
        def on_epoch_end(self, context):
            context.metrics["drawn"] = float(torch.empty(()).uniform_(generator=gpus.generators[1]))

    drawn = []
    for engine in {}, REFERENCE:
        with on_gpus() as gpus:
            gpus.generators[1].manual_seed(len(drawn))
            before = torch.cuda.get_rng_state_all()
            out = run(SMALL | engine | {"train.epochs": 2}, model=linear, client_callbacks=[Drawing()]).out
            assert all(map(torch.equal, before, torch.cuda.get_rng_state_all()))
        drawn.append([row["drawn"] for row in table(out, "clients")])
    assert drawn[0] == drawn[1]
    assert len(set(drawn[0])) == 8


def test_before_cuda_has_started_a_stub_seeds_the_gpus_and_a_host_leaves_them_alone(on_gpus, monkeypatch):
    monkeypatch.setattr(seeds, "_has_gpus", seeds._has_gpus.__wrapped__)
    with seeds.preserved(), on_gpus() as gpus:
        seeds.reseed(0, "host")
        assert gpus.generators[1].initial_seed() == 1
        contextvars.Context().run(seeds.reseed, 0, "stub")
        assert gpus.generators[1].initial_seed() == seeds.derive(0, "stub")


@pytest.mark.parametrize(("settings", "stubs"), [({}, 2), ({"runtime.stubs": 3}, 3), ({"runtime.device": "cpu"}, 4)])
def test_there_is_a_stub_for_each_gpu(on_gpus, monkeypatch, tmp_path, settings, stubs):
    monkeypatch.setattr("pbbackend.federation.executors._stubs.usable_cpus", lambda: 16)
    monkeypatch.setattr(ManagedPool, "launch", lambda pool: pool)
    with on_gpus():
        executor = StubExecutor(small_config(SMALL | settings), {}, hub=None, out=tmp_path, should_stop=bool)
    executor.close(at_once=False)
    assert executor.workers == stubs


class Faulting(Callback):
    """Client 1 faults once, in round 1, and client 2 each time in round 2."""

    def __init__(self, mark):
        self.mark = str(mark)

    def on_epoch_end(self, context):
        if (context.round, context.client_id) == (1, 1) and not (mark := Path(self.mark)).exists():
            mark.touch()
            fail(is_lasting=True)
        if (context.round, context.client_id) == (2, 2):
            fail(is_lasting=True)


def test_work_is_tried_again_after_a_cuda_fault_and_a_client_that_always_faults_fails_alone(run, tmp_path):
    settings = SMALL | ON_STUBS | {"runtime.stubs": 1, "clients.retries": 1}
    out = run(settings, model=linear, client_callbacks=[Faulting(tmp_path / "mark")]).out
    assert outcome(out)["history"][0] == outcome(run(SMALL, model=linear).out)["history"][0]
    assert [(row["round"], row["client"]) for row in table(out, "clients") if row["outcome"] != "used"] == [(2, 2)]
    (error,) = (line for line in said(out, "ERROR") if line.startswith("client"))
    assert error.startswith("client 2 failed in round 2: stub-0")
    assert "its CUDA context had faulted" in error
    assert f"CUDA has faulted: {ERROR}" in said(out, "ERROR")
