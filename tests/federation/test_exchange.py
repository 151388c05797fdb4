"""Which tensors travel, which stay with each client, which are frozen, and that none passes between clients."""

import collections
import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

from pbbackend.errors import BadValue, ConfigError, RunError
from pbbackend.federation import Strategy
from pbbackend.training import Callback, Client
from pbbackend.training._frozen import PrivateView
from support.federation import ON_STUBS, column, outcome, said, table
from support.federation_parts import Adder, BatchNormNet, Number

THREE = {"clients.total": 3, "clients.per_round": 3, "clients.min_reports": 1, "train.rounds": 2}
TABLE_ROWS = 4000


class Adapted(nn.Module):
    """650 trained numbers on a frozen megabyte."""

    def __init__(self, shift=0.0):
        super().__init__()
        self.table = nn.Parameter(torch.randn(TABLE_ROWS, 64) / 8 + shift, requires_grad=False)
        self.head = nn.Linear(64, 10)

    def forward(self, x):
        return self.head(x.flatten(1) @ self.table[:64])


class Noisy(Strategy):
    def apply(self, weights, mean_delta):
        assert len(weights) == 650
        weights.add_(mean_delta + torch.randn_like(weights) / 100)


def test_frozen_tensors_reach_no_strategy_take_no_time_and_are_stored_once(run):
    class Watch(Callback):
        def on_train_start(self, context):
            built.append(context.model.table.clone())

    built = []
    settings = THREE | {"checkpoint.every": 1, "link.min_speed": 1.3, "link.max_speed": 1.3}
    result = run(settings, model=Adapted, strategy=Noisy, callbacks=[Watch()])
    assert torch.equal(result.load_weights()["table"], built[0])
    assert result.virtual_s == pytest.approx(2 * 2 * 2.6 / 1.3)
    assert {path.name for path in result.out.rglob("*") if path.stat().st_size > 100_000} == {
        "model.safetensors",
        "frozen.safetensors",
    }


def test_a_resume_uses_the_stored_frozen_tensors_and_mends_their_file_only_if_it_can(run):
    def model():
        return Adapted(shift)

    def resume(rounds):
        return run(THREE | {"train.rounds": rounds}, model=model, out=out, resume=True)

    shift = 0.0
    out, whole = run(THREE | {"train.rounds": 1}, model=model).out, run(THREE | {"train.rounds": 3}, model=model)
    shift = 1.0
    resume(2)
    stored = out / "checkpoints/frozen.safetensors"
    stored.write_bytes(stored.read_bytes()[:-4] + b"junk")
    with pytest.raises(RunError, match=r"frozen.safetensors is damaged.*other frozen values"):
        resume(3)
    shift = 0.0
    assert resume(3).weights_sha256 == whole.weights_sha256
    assert torch.equal(load_file(stored)["table"], whole.load_weights()["table"])


class Scribbler(Client):
    def run(self):
        super().run()
        if self.client_id == 0:
            self.model.table.data[3, 3] += 1
        if self.client_id == 1:
            self.model.load_state_dict(self.model.state_dict())


class Failing(Client):
    def run(self):
        super().run()
        assert self.client_id != 0


@pytest.mark.parametrize("kernel_tells", [True, False])
def test_a_client_that_changes_a_frozen_tensor_fails_by_name_and_harms_no_other(run, monkeypatch, kernel_tells):
    expected = run(THREE, model=Adapted, client=Failing).weights_sha256
    if not kernel_tells:
        monkeypatch.setattr(PrivateView, "may_be_written", lambda self: True)
    result = run(THREE, model=Adapted, client=Scribbler)
    assert result.weights_sha256 == expected
    assert said(result.out, "ERROR")[0] == (
        "client 0 is left out of round 1: it changed table, which is frozen in the model as built: "
        "to train it, add it to model.unfrozen"
    )


def test_a_frozen_tensor_that_clients_train_travels_if_it_is_named(run):
    class Unfreezing(Client):
        def configure(self, model):
            super().configure(model.requires_grad_(True))

    late = run(THREE | {"model.unfrozen": ["table"]}, model=Adapted, client=Unfreezing)
    assert late.weights_sha256 == run(THREE, model=lambda: Adapted().requires_grad_(True)).weights_sha256


class Counting(Adapted):
    def __init__(self):
        super().__init__()
        self.batches = nn.Parameter(torch.zeros(()), requires_grad=False)

    def forward(self, x):
        self.batches.data += self.training
        return super().forward(x)


class MemoryReporter(Client):
    def run(self):
        super().run()
        address = self.model.table.data_ptr()
        for line in Path("/proc/self/maps").read_text().splitlines():
            span, modes, _, _, inode, *_ = line.split()
            if int(span.split("-")[0], 16) <= address < int(span.split("-")[1], 16):
                self.log.warning("%s %s", modes, inode)


def test_stubs_share_one_copy_of_the_frozen_tensors_and_give_the_inline_bits(run):
    settings = {"model.local": ["head.bias"], "clients.per_round": 4}
    inline, on_stubs = (run(settings | where, model=Counting, client=MemoryReporter) for where in ({}, ON_STUBS))
    assert outcome(on_stubs.out) == outcome(inline.out)
    ((modes, inode),) = {tuple(text.split()) for text in said(on_stubs.out, "WARNING")}
    assert modes == "rw-p"
    assert inode != "0"
    assert on_stubs.load_weights()["batches"] == 3 * 2  # Frozen, but changed by the model itself.
    assert torch.equal(on_stubs.load_weights(client=5)["head.bias"], inline.load_weights(client=5)["head.bias"])


class TwoNumbers(Number):
    def __init__(self):
        super().__init__()
        self.own = nn.ParameterList([torch.tensor([100.0])])


class Hiding(TwoNumbers):
    def state_dict(self, **options):
        return {name: tensor for name, tensor in super().state_dict(**options).items() if name == "w"}


class AddsToBoth(Adder):
    def train(self, reg=None):
        super().train()
        self.model.own[0].data += self.client_id + 1


@pytest.mark.parametrize(("model", "local"), [(TwoNumbers, ["own"]), (TwoNumbers, ["ParameterL*"]), (Hiding, [])])
def test_local_tensors_stay_with_each_client_across_a_resume(run, model, local):
    settings = THREE | {"model.local": local}
    out = run(settings | {"train.rounds": 1}, model=model, client=AddsToBoth).out
    result = run(settings, model=model, client=AddsToBoth, out=out, resume=True)
    assert [result.load_weights(client=client)["own.0"].item() for client in range(3)] == [102, 104, 106]
    shared = {name: tensor.item() for name, tensor in result.load_weights().items()}
    assert shared == ({"w": 16, "own.0": 100} if local else {"w": 16})
    with pytest.raises(BadValue, match="client is 3, but the run's clients are numbered from 0 to 2"):
        result.load_weights(client=3)


def scored_by_hand(result, client, x, y):
    (model := Adapted()).load_state_dict(result.load_weights(client=client))
    output = model(x).detach()
    return (output.argmax(1) == y).double().mean().item(), nn.functional.cross_entropy(output, y).item()


def relabelled(client, rows):
    """Two kinds of sample, for which each client has two labels of its own."""
    kinds = torch.arange(rows) % 2
    x = torch.randn(rows, 64, generator=torch.Generator().manual_seed(rows + client)) / 4 + (kinds[:, None] - 0.5)
    return TensorDataset(x, kinds + 2 * client)


def test_each_test_sample_is_scored_by_its_owners_model(run):
    sizes = 10, 20, 30
    train, test = [relabelled(client, 40) for client in range(3)], list(map(relabelled, range(3), sizes))
    settings = THREE | {"model.local": ["head.weight"], "data.size": None, "clients.per_round": 2, "train.rounds": 1}
    result = run(settings, model=Adapted, data=(train, test), metrics={"rows": lambda output, target: len(target)})
    accuracies, losses = np.array([scored_by_hand(result, client, *test[client].tensors) for client in range(3)]).T
    assert sorted(accuracies)[0] < 0.9 < sorted(accuracies)[1]  # One client has not trained.
    assert (result.accuracy, result.loss) == pytest.approx([np.average(x, weights=sizes) for x in (accuracies, losses)])
    spread = [result.metrics[f"accuracy_{end}"] for end in ("std", "min", "max")]
    assert spread == pytest.approx([accuracies.std(), accuracies.min(), accuracies.max()])
    assert [result.metrics[name] for name in ("rows", "rows_min", "rows_max")] == [60, 10, 30]


def test_with_one_test_set_the_scores_are_means_over_every_clients_model(run):
    test = relabelled(0, 30)
    settings = {"model.local": ["head.weight"], "train.rounds": 1}
    result = run(settings, model=Adapted, data=(relabelled(0, 120), test))
    accuracies, losses = np.array([scored_by_hand(result, client, *test.tensors) for client in range(6)]).T
    assert len(set(losses)) == 3 + 1
    assert (result.accuracy, result.loss) == pytest.approx((accuracies.mean(), losses.mean()))
    assert result.metrics["loss_std"] == pytest.approx(losses.std())


def test_a_local_tensor_that_is_not_finite_fails_its_client_and_is_not_kept(run):
    class Spoiling(AddsToBoth):
        def train(self, reg=None):
            super().train()
            self.model.own[0].data /= (self.client_id, self.round) != (0, 2)

    result = run(THREE | {"model.local": ["own.*"]}, model=TwoNumbers, client=Spoiling)
    assert said(result.out, "ERROR") == ["client 0 is left out of round 2: its own.0 holds an infinity"]
    assert result.load_weights(client=0)["own.0"] == 101


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.local": ["haed.*"]}, r'model.local has "haed\.\*", which matches none of .*: table, head.weight'),
        ({"model.unfrozen": ["body"]}, 'model.unfrozen has "body", which matches none'),
        ({"model.local": ["head"]}, "no parameters to train: all are frozen, or in model.local"),
    ],
)
def test_patterns_that_can_have_no_effect_are_refused(run, settings, message):
    with pytest.raises(ConfigError, match=message):
        run(settings, model=Adapted)


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


class Hoarder(Number):
    """Keeps a number in every place that it can, none of them in its state_dict."""

    def __init__(self):
        super().__init__()
        self.register_buffer("unsaved", torch.zeros(2, 2).T, persistent=False)
        self.nested = {"list": [torch.zeros(1)], "tuple": (torch.zeros(1).expand(3),)}
        self.unregistered = [nn.Linear(1, 1).apply(lambda layer: nn.init.zeros_(layer.bias))]
        self.queue, self.slotted, self.array = collections.deque(), Slotted(None), np.zeros(1)
        self.sparse = torch.ones(1).to_sparse()
        closed = torch.zeros(1)
        self.closure = lambda: closed

    def hoard(self):
        return [
            *(self.unsaved.sum(), self.nested["list"][0], self.nested["tuple"][0].sum(), self.unregistered[0].bias),
            *(len(self.queue), len(self.nested) - 2, self.slotted.value is not None, self.array[0], self.closure()),
            *(self.sparse.to_dense() - 1, hasattr(self.w, "note")),
        ]

    @torch.no_grad()
    def add(self):
        for each in self.unsaved, self.nested["list"][0], self.nested["tuple"][0][:1], self.unregistered[0].bias:
            each += 1
        self.nested["new"] = self.slotted.value = self.w.note = torch.ones(1)
        self.queue.append(torch.ones(1))
        self.array += 1
        self.closure().add_(1)
        self.sparse.mul_(2)


def test_no_tensor_passes_to_the_next_client_wherever_the_model_or_the_loss_keeps_it(run):
    class Centres(nn.CrossEntropyLoss):
        def __init__(self):
            super().__init__()
            self.centre = torch.zeros(1)

    class Hoarding(Adder):
        def train(self, reg=None):
            assert not any([*self.model.hoard(), self.loss_fn.centre])
            self.model.add()
            self.loss_fn.centre += 1
            assert all(self.model.hoard())

    result = run(THREE, model=Hoarder, client=Hoarding, loss=Centres())
    assert column(result.out, "history", "reports") == [3, 3]


class WithExtraState(Number):
    def __init__(self):
        super().__init__()
        self.extra = {"name": "v1", "steps": 0, "total": 0, "scale": [torch.ones(2, dtype=torch.float16)], "seen": []}

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


class ChangesExtraState(Client):
    def train(self, reg=None):
        extra = self.model.extra
        extra["steps"] += (1, 2, 4)[self.client_id]
        extra["total"] += self.client_id / 4
        extra["scale"][0] += self.client_id
        if self.config.model.local or (self.client_id, self.round) == (2, 2):
            extra["seen"].append(self.round)


def test_extra_state_is_averaged_where_it_is_numbers_and_must_otherwise_stay_as_it_is(run):
    result = run(THREE, model=WithExtraState, client=ChangesExtraState)
    (model := WithExtraState()).load_state_dict(result.load_weights())
    torch.testing.assert_close(model.extra.pop("scale"), [torch.full((2,), 1 + 1 + 0.5).half()])
    assert json.dumps(model.extra) == json.dumps({"name": "v1", "steps": 4, "total": 0.25 + 0.125, "seen": []})
    (error,) = said(result.out, "ERROR")
    assert "client 2 is left out of round 2: its _extra_state has changed in more than its numbers" in error


def test_local_extra_state_may_change_in_any_way(run):
    result = run(THREE | {"model.local": ["_extra_state"]}, model=WithExtraState, client=ChangesExtraState)
    own, shared = (result.load_weights(client=client)["_extra_state"] for client in (2, None))
    assert (own["steps"], own["seen"], shared["steps"], shared["seen"]) == (8, [1, 2], 0, [])


def test_extra_state_that_would_need_a_pickle_is_refused_by_name(run):
    class Opaque(WithExtraState):
        def get_extra_state(self):
            return {"when": object()}

    with pytest.raises(ConfigError, match=r"the model's _extra_state cannot be saved.* object at /when"):
        run(model=Opaque)


@pytest.mark.parametrize("normalise", [nn.utils.parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_spectral_norm_holds_for_the_averaged_weights(run, normalise):
    def net():
        return nn.Sequential(nn.Flatten(), normalise(nn.Linear(64, 16)), nn.ReLU(), nn.Linear(16, 10))

    (model := net()).load_state_dict(run({"data.partition": "bias", "train.lr": 1.0}, model=net).load_weights())
    model.eval()(torch.zeros(1, 64))
    assert torch.linalg.matrix_norm(model[1].weight.detach(), 2) == pytest.approx(1, abs=0.01)


def test_fedbn_keeps_each_clients_own_statistics(run):
    result = run({"model.local": ["BatchNorm*"]}, model=BatchNormNet)
    tasks = collections.Counter(row["client"] for row in table(result.out, "clients"))
    for client in range(6):
        assert result.load_weights(client=client)["2.num_batches_tracked"] == 2 * tasks[client]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda net: net.__setitem__(4, nn.Linear(16, 12)),
            r"4.weight was float32 \[10, 16\].* now float32 \[12, 16\]",
        ),
        (lambda net: net[1].requires_grad_(False), r"1.weight was .*, a parameter, and is now .*, frozen"),
        (lambda net: net[2].register_buffer("more", torch.ones(1)), "2.more was absent"),
    ],
)
def test_a_resume_with_another_model_is_refused_and_changes_nothing(run, change, message):
    def model():
        net = BatchNormNet()
        if is_changed:
            change(net)
        return net

    is_changed = False
    out = run({"train.rounds": 1}, model=model).out
    before, is_changed = outcome(out), True
    with pytest.raises(ConfigError, match=f"the model has changed: {message}"):
        run(model=model, out=out, resume=True)
    is_changed = False
    assert outcome(out) == before
    assert run(model=model, out=out, resume=True).rounds == 3


def test_a_run_of_format_1_refuses_a_wider_model_too(run):
    def model():
        return nn.Sequential(nn.Flatten(), nn.Linear(64, width))

    width = 10
    out = run({"train.rounds": 1}, model=model).out
    identity = out / "checkpoints/identity.json"
    settings = json.loads(identity.read_text())["settings"]
    del settings["the model"]
    identity.write_text(json.dumps({"format": 1, "settings": settings}))
    width = 11
    with pytest.raises(ConfigError, match=r"the model has changed\. It held 650 numbers, and now 715"):
        run(model=model, out=out, resume=True)
    width = 10
    assert run(model=model, out=out, resume=True).rounds == 3


def test_a_version_keeps_its_instructions_across_a_resume_though_no_client_holds_it(run):
    class Tallying(Strategy):
        buffer, added = 3, 0

        def add(self, update, weight):
            super().add(update, weight)
            self.added += 1

        def client_instructions(self):
            return {"added": self.added}

    class Obeying(Client):
        def train(self, reg=None):
            self.model.w.data += self.instructions["added"]

    settings, parts = {"clients.per_round": 1}, {"model": Number, "strategy": Tallying, "client": Obeying}
    out = run(settings | {"train.rounds": 1}, **parts).out
    assert run(settings | {"train.rounds": 6}, out=out, resume=True, **parts).load_weights()["w"] == 10 + 0 + 3
