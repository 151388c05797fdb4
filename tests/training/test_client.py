"""A client's life cycle, its data, its optimizer and the models that it can train."""

import copy
import math

import numpy as np
import pytest
import torch
from torch import nn

from pbbackend._runfolder import state_files
from pbbackend.errors import BadType, RunError
from pbbackend.training import Client, Samples, _models
from pbbackend.training._sgd import PlainSgd
from support.federation import REFERENCE, column, small_config, table
from support.federation_parts import BatchNormNet

ONE = {"clients.total": 1, "clients.per_round": 1, "train.rounds": 1}
STEPS = "set_link set_delay set_bias set_shard set_data async_configure configure run train test get_report".split()  # noqa: SIM905


@pytest.fixture
def finished(run):
    """Runs a federation, and returns the Client object of each task, with the `calls` that it got."""

    def recorded(name):
        def method(self, *args):
            vars(self).setdefault("calls", []).append(name)
            if name == "get_report":
                clients.append(self)
            return getattr(Client, name)(self, *args)

        return method

    def finished(settings, **given):
        clients.clear()
        recording = type("Recording", (Client,), {name: recorded(name) for name in STEPS})
        finished.out = run(settings, client=recording, **given).out
        assert len(clients) == len(table(finished.out, "clients")) > 0
        return list(clients)

    clients = []
    return finished


@pytest.mark.parametrize(
    ("settings", "extra"),
    [
        ({}, []),
        ({"data.partition": "bias", "clients.do_test": True}, ["set_bias", "test"]),
        ({"data.partition": "shard", "strategy.name": "fedasync"}, ["set_shard", "async_configure"]),
    ],
)
def test_a_task_goes_through_the_life_cycle_in_order(finished, settings, extra):
    always = ["set_link", "set_delay", "set_data", "configure", "run", "train", "get_report"]
    assert finished(settings)[0].calls == [name for name in STEPS if name in always + extra]


def test_a_report_tells_what_the_task_did(finished):
    clients = finished({"clients.do_test": True, "clients.test_partition": 0.25, "strategy.name": "fedasync"})
    for applied, (client, row) in enumerate(zip(clients, table(finished.out, "clients"), strict=True)):
        report = Client.get_report(client)
        assert (len(client.trainset), len(client.testset), report.num_samples) == (15, 5, 15)
        assert (report.client_id, report.loss, report.accuracy) == (row["client"], row["loss"], row["accuracy"])
        assert report.delay == pytest.approx(row["finish_s"] - row["start_s"])
        assert client.version == applied - row["staleness"]


def inputs_of(samples):
    return {x.numpy().tobytes() for x, _ in samples}


def test_a_client_never_trains_on_what_it_holds_back(finished):
    first, second = finished(ONE | {"clients.do_test": True, "train.rounds": 2})
    assert inputs_of(first.testset) == inputs_of(second.testset) == inputs_of(first.data) - inputs_of(first.trainset)
    x, y = second.testset[:]
    assert second.accuracy == (second.model(x).argmax(1) == y).sum().item() / 4


def test_what_clients_hold_back_follows_data_seed_alone(finished):
    def held_back(seeds):
        settings = {"clients.do_test": True, "data.partition": "dirichlet", "train.rounds": 1}
        clients = finished(settings | {"clients.total": 3, "clients.per_round": 3} | seeds)
        return {client.client_id: inputs_of(client.testset) for client in clients}

    assert held_back({"seed": 1}) == held_back({"seed": 2}) != held_back({"data.seed": 2})


def test_a_biased_client_is_told_its_label(finished):
    for client in finished({"data.partition": "bias", "data.primary": 0.7}):
        assert (client.bias, (client.data[:][1] == client.pref).sum()) == (0.7, 14)


def test_a_client_is_told_the_shards_that_it_holds_at_each_draw(finished):
    settings = {"data.partition": "shard", "data.loading": "dynamic", "data.size": None, "clients.total": 10}
    a_label_a_shard = torch.utils.data.TensorDataset(torch.zeros(100, 1), torch.arange(100) % 20)
    for client in finished(settings, data=(a_label_a_shard, a_label_a_shard)):
        assert client.data[:][1].unique().tolist() == client.shard


def test_a_client_remembers_its_loss_and_its_steps(run):
    seen = []

    class Remembering(Client):
        def run(self):
            seen.append((self.round, self.loss, self.global_step))
            super().run()

    out = run(ONE | {"train.rounds": 2, "train.epochs": 3}, client=Remembering).out
    assert seen == [(1, 10.0, 0), (2, column(out, "clients", "loss")[0], 6)]


def test_a_client_works_alone_and_its_loss_is_the_mean_over_samples():
    x, y, model = torch.randn(25, 4), torch.arange(25) % 3, nn.Linear(4, 3)
    client = Client(7)
    client.config = small_config({"train.lr": 1e-12})
    client.set_data(Samples(x, y))
    client.configure(model)
    client.run()
    assert client.get_report().loss == pytest.approx(nn.functional.cross_entropy(model(x), y).item())
    assert (client.global_step, client.test()) == (3, None)


def test_samples_are_scaled_copies():
    x = torch.arange(10, dtype=torch.uint8).view(5, 2)
    samples = Samples(x, torch.arange(5), rows=torch.tensor([4, 0, 2]), scale=2.0)
    samples[:][1].zero_()
    assert [(x.tolist(), y.item()) for x, y in samples] == [([4, 4.5], 4), ([0, 0.5], 0), ([2, 2.5], 2)]
    assert [y.tolist() for _, y in samples.batches(2)] == [[4, 0], [2]]
    assert [y.tolist() for _, y in torch.utils.data.DataLoader(samples, 2)] == [[4, 0], [2]]


@pytest.mark.parametrize("momentum", [0.0, 0.9])
@pytest.mark.parametrize("weight_decay", [0.0, 0.01])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_plain_sgd_is_torchs_to_the_bit(momentum, weight_decay, dtype):
    ours = nn.Sequential(nn.Linear(37, 19), nn.Tanh(), nn.Linear(19, 3)).to(dtype)
    ours[2].bias.requires_grad = False
    theirs, batches = copy.deepcopy(ours), torch.randn(6, 8, 37).to(dtype)
    for model, kind in (ours, PlainSgd), (theirs, torch.optim.SGD):
        optimizer = kind(model.parameters(), lr=0.07, momentum=momentum, weight_decay=weight_decay)
        for x in batches:
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [("sgd", torch.optim.SGD, {"momentum": 0.9}), ("adam", torch.optim.Adam, {}), ("adamw", torch.optim.AdamW, {})],
)
def test_named_optimizers_are_torchs(run, name, kind, options):
    options |= {"weight_decay": 0.1}
    named = run(REFERENCE | {"train.optimizer": name} | {f"train.{key}": value for key, value in options.items()})
    passed = run(optimizer=lambda parameters, lr: kind(parameters, lr=lr, **options))
    assert named.weights_sha256 == passed.weights_sha256


def test_built_in_models_have_their_papers_sizes_on_mnist():
    models = _models.two_layer((1, 28, 28), 10), _models.convolutional((1, 28, 28), 10)
    assert [sum(parameter.numel() for parameter in model.parameters()) for model in models] == [199_210, 431_080]


def test_the_cnn_learns_the_digits(run):
    assert run({"model.name": "cnn", "data.size": 150, "train.epochs": 2, "train.rounds": 4}).accuracy > 0.7


def test_batch_normalisation_is_never_given_a_batch_of_one(run):
    assert column(run({"data.size": 21}, model=BatchNormNet).out, "history", "failed") == [0, 0, 0]


class UnusualTensors(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(64, 64), nn.Linear(64, 64)
        self.second.weight = self.first.weight
        self.frozen = nn.Parameter(torch.full((2,), 0.1), requires_grad=False)
        self.narrow = nn.Parameter(torch.zeros(10, dtype=torch.bfloat16))
        self.register_buffer("mask", torch.tensor([0.0, -math.inf]))
        self.register_buffer("flags", torch.tensor([True, False]))

    def forward(self, x):
        return self.second(self.first(x.flatten(1)))[:, :10] + self.narrow


@pytest.mark.parametrize("strategy", ["fedavg", "fedadam", "scaffold", "fedasync"])
def test_tied_frozen_narrow_and_constant_tensors_keep_their_dtypes_and_ties(run, strategy):
    weights, built = (
        run({"strategy.name": strategy}, model=UnusualTensors).load_weights(),
        UnusualTensors().state_dict(),
    )
    assert {name: each.dtype for name, each in weights.items()} == {name: each.dtype for name, each in built.items()}
    assert torch.equal(weights["first.weight"], weights["second.weight"])
    assert all(torch.equal(weights[name], built[name]) for name in ("frozen", "mask", "flags"))
    assert weights["narrow"].any()


def test_state_comes_back_as_it_was_stored():
    plain = {"a": [None, True, 2**70, -math.inf, "é\ud800", b"\0"], (1, 2): {3: ()}, "tensor": "tree"}
    assert state_files.loads(state_files.dumps(plain)) == plain
    tensor = torch.arange(6.0).view(2, 3)
    tensors = [
        tensor,
        tensor,
        tensor.T,
        tensor[1].bfloat16(),
        torch.tensor(1),
        torch.empty(0),
        np.arange(4)[::-1].copy(),
    ]
    torch.testing.assert_close(state_files.loads(state_files.dumps(tensors)), tensors, rtol=0, atol=0)
    with pytest.raises(BadType, match="cannot keep a set at /seen/0"):
        state_files.dumps({"seen": [set()]})


def test_state_that_cannot_be_kept_fails_the_client_by_name(run):
    class KeepsTheModel(Client):
        def run(self):
            self.state["model"] = self.model

    with pytest.raises(RunError, match="cannot keep a Sequential at /state/model"):
        run(client=KeepsTheModel)
