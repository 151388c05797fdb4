"""Models as people write them: "auto" gives the reference's result, on the engine that is named here."""

from functools import partial

import numpy as np
import pytest
import torch
from numpy import random as npr
from numpy.random import rand
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from pbbackend.federation import Strategy
from pbbackend.training import Callback, ClientHalf, Correction
from pbbackend.training.runner import Runner
from support.federation import REFERENCE, said, table


def net(forward, *, train=None, **layers):
    """A class with those layers, each given as a function of the model so far."""

    def build(self):
        nn.Module.__init__(self)
        for name, make in layers.items():
            setattr(self, name, make(self))
        self.double()

    return type("Net", (nn.Module,), {"__init__": build, "forward": forward} | ({"train": train} if train else {}))


def mlp(then, **more):
    """`then` gets the 6 hidden values."""
    layers = {"first": lambda _: nn.Linear(64, 6), "last": lambda _: nn.Linear(6, 3)}
    return net(lambda self, x: self.last(then(self, self.first(x.double().view(x.size(0), -1)))), **layers | more)


def mnist_example(self, x):
    x = F.max_pool2d(F.relu(self.conv(x.type(torch.float64))), 2)
    x = torch.flatten(self.drop(x), 1)
    x = F.dropout(F.relu(self.first(x)), training=self.training)
    return F.log_softmax(self.last(x), dim=1)


def residual_block(self, x):
    identity = x = self.stem(x.double())
    out = self.norm(self.conv(self.relu(self.conv(x))))
    out += identity
    out = self.relu(out)
    gate = torch.sigmoid(self.gate(F.adaptive_avg_pool2d(out, 1).view(-1, 3))).view(len(x), 3, 1, 1)
    return (out * gate.expand_as(out)).mean((2, 3))


def dense_list(self, y):
    features = [y]
    for layer in self.layers:
        features.append(layer(input=torch.cat(features, dim=1)).relu_())
    return features[-1] + F.normalize(y.detach(), dim=1)


def normalizing_a_transpose(self, y):
    """The norm's result is contiguous though its input is not, so `flat` is a view."""
    flat = (y := self.norm(y.view(-1, 3, 2).transpose(1, 2))).reshape(len(y), -1)
    y.relu_()
    return flat


def adding_a_view_of(buffer):
    def then(self, y):
        view = getattr(self.norm, buffer).expand_as(y.view(-1, 3, 2))
        return (self.norm(y.view(-1, 2, 3)).view(-1, 3, 2) + view).flatten(1)

    return then


def tied_tokens(self, x):
    hidden = self.table(x.flatten(1).abs().long().clamp(max=2)).permute(0, 2, 1).contiguous().mean(-1)
    return F.linear(hidden.tanh(), self.table.weight) + hidden @ self.table.weight.T


def freezing_norms(self, mode=True):
    nn.Module.train(self, mode)
    for module in self.modules():
        if module.__class__.__name__.find("BatchNorm") != -1:
            module.eval()
            module.weight.requires_grad = False
    return self


def clipping_weights(self, mode=True):
    if mode:
        self.last.weight.data.clamp_(-0.3, 0.3)
    return nn.Module.train(self, mode)


def counting_epochs(self, mode=True):
    self.epochs += mode
    return nn.Module.train(self, mode)


def dropping_once(self, y):
    y = self.drop(y)
    self.drop.eval()
    return y


kept = []


def appending_to_a_global(self, y):
    outputs = kept if self.training else []
    outputs.append(1)
    return y


def scaled_after_scoring(self, y):
    return y * (self.scale if self.training else self.scale.fill_(2))


class SharingMemory(nn.Module):
    def __init__(self, *, is_constant):
        super().__init__()
        self.first = nn.Linear(64, 3)
        self.other = self.first.weight.detach() if is_constant else nn.Parameter(self.first.weight.data)

    def forward(self, x):
        return self.first(x.flatten(1)) + F.linear(x.flatten(1).tanh(), self.other)


FUSED = {
    "the MNIST example": net(
        mnist_example,
        conv=lambda _: nn.Conv2d(1, 2, 3),
        drop=lambda _: nn.Dropout2d(0.25),
        first=lambda _: nn.Linear(18, 6),
        last=lambda _: nn.Linear(6, 3),
    ),
    "a residual block": net(
        residual_block,
        stem=lambda _: nn.Conv2d(1, 3, 3, stride=2),
        conv=lambda _: nn.Conv2d(3, 3, 3, padding=1, padding_mode="reflect", bias=False),
        norm=lambda _: nn.BatchNorm2d(3),
        relu=lambda _: nn.ReLU(inplace=True),
        gate=lambda _: nn.Linear(3, 3),
    ),
    "a list of features": mlp(dense_list, layers=lambda _: nn.ModuleList([nn.Linear(6, 2), nn.Linear(8, 6)])),
    "tied weights": net(tied_tokens, table=lambda _: nn.Embedding(3, 4, padding_idx=0)),
    "a layer used twice": mlp(
        lambda self, y: self.again(F.dropout(self.again(y.view(-1, 2, 3)).relu(), 0.3, self.training)).flatten(1),
        again=lambda _: nn.Linear(3, 3),
    ),
    "a learned query": mlp(
        lambda self, y: (self.again(self.query.expand_as(y)) * y).tanh() + self.query,
        query=lambda _: nn.Parameter(torch.randn(6)),
        again=lambda _: nn.Linear(6, 6),
    ),
    "frozen norms": mlp(lambda self, y: self.norm(y), train=freezing_norms, norm=lambda _: nn.BatchNorm1d(6)),
    "a root of relu": mlp(lambda self, y: y.relu().sqrt()),
}
UNPROVEN = {
    "train() calls data": mlp(lambda self, y: y, train=clipping_weights),
    "train() assigns": mlp(lambda self, y: y * (1 + self.epochs // 2), train=counting_epochs, epochs=lambda _: -1),
    "switches a layer": mlp(dropping_once, drop=lambda _: nn.Dropout()),
    "uses a generator, a": mlp(lambda self, y: y * 2 if self.training and rand() < 0.1 else y),
    "uses a generator": mlp(lambda self, y: y * 2 if self.training and npr.rand() < 0.1 else y),
    "calls append": mlp(appending_to_a_global),
    "shares its memory": partial(SharingMemory, is_constant=False),
    "a view of one": mlp(normalizing_a_transpose, norm=lambda _: nn.BatchNorm1d(2)),
    "such as a view": mlp(adding_a_view_of("running_mean"), norm=lambda _: nn.BatchNorm1d(2)),
    "that it changed in place": mlp(adding_a_view_of("num_batches_tracked"), norm=lambda _: nn.BatchNorm1d(2)),
    "cannot be followed": partial(SharingMemory, is_constant=True),
}


def data(targets=lambda classes: classes, sizes=(1, 2, 7, 12)):
    rng = np.random.default_rng(0)
    sets = [
        TensorDataset(torch.tensor(rng.normal(size=(size, 1, 8, 8))).float(), targets(torch.arange(size) % 3))
        for size in (*sizes, 9)
    ]
    return sets[:-1], sets[-1]


def compare(run, settings=None, **given):
    """Returns what "auto" says of its engine."""
    base = {"clients.total": 4, "clients.per_round": 4, "data.size": None, "train.rounds": 2, "train.epochs": 2}
    settings, given = base | {"train.batch_size": 3} | (settings or {}), {"data": data()} | given
    auto, reference = run(settings, **given), run(settings | REFERENCE, **given)
    torch.testing.assert_close(auto.load_weights(), reference.load_weights(), rtol=1e-9, atol=1e-9)
    ours, theirs = ([(row["outcome"], row["loss"]) for row in table(it.out, "clients")] for it in (auto, reference))
    assert ours == [("used", pytest.approx(loss)) for _, loss in theirs]
    return [line for line in said(auto.out, "INFO") if " engine" in line]


@pytest.mark.parametrize("name", FUSED)
def test_the_fused_engine_takes(run, name):
    first, *fallbacks = compare(run, model=FUSED[name])
    assert first.startswith("the fused engine")
    assert bool(fallbacks) == (name == "a root of relu")  # Only torch's own backward pass masks its infinite slope.


def test_scoring_leaves_nothing_in_the_model_on_a_stub_either(run, monkeypatch):
    monkeypatch.setattr(Runner, "shares_process", property(lambda _: False, lambda *_: None))
    (line,) = compare(run, model=mlp(scaled_after_scoring, scale=lambda _: torch.ones(6)))
    assert line.startswith("the fused engine")


@pytest.mark.parametrize("reason", UNPROVEN)
def test_the_reference_takes_a_model_that(run, reason):
    (line,) = compare(run, model=UNPROVEN[reason])
    assert line.startswith("the reference engine")
    assert reason in line


WITH_IDLE_PARTS = mlp(
    lambda self, y: y, spare=lambda _: nn.Linear(2, 2), marks_device=lambda _: nn.Parameter(torch.empty(0))
)


@pytest.mark.parametrize("strategy", ["fedprox", "scaffold"])
def test_parameters_that_nothing_uses_stay_in_the_stack_and_do_not_decay(run, strategy):
    (line,) = compare(run, {"strategy.name": strategy, "train.weight_decay": 0.1}, model=WITH_IDLE_PARTS)
    assert line.startswith("the fused engine")


class Shrinking(Strategy):
    class Half(ClientHalf):
        def begin(self, start, instructions, state):
            return Correction(shift=start / 10)

    def client_half(self):
        return self.Half()


class Nudging(Callback):
    def on_train_start(self, context):
        context.model.spare.bias.data += 1


@pytest.mark.parametrize(
    ("settings", "given"),
    [({}, {"strategy": Shrinking}), ({"strategy.name": "fedprox"}, {"client_callbacks": [Nudging()]})],
)
def test_a_term_for_a_parameter_that_nothing_uses_takes_the_reference(run, settings, given):
    assert "a parameter that the loss does not reach" in compare(run, settings, model=WITH_IDLE_PARTS, **given)[1]


def one_hot(classes):
    return F.one_hot(classes, 3).float()


@pytest.mark.parametrize(
    ("settings", "targets", "loss"),
    [
        ({"train.batch_size": 1}, lambda classes: classes, None),
        ({}, one_hot, lambda output, target: F.binary_cross_entropy_with_logits(output, target.to(output.dtype))),
        ({}, lambda classes: classes / 2, lambda output, target: F.smooth_l1_loss(output.sum(1), target.double())),
        ({"train.momentum": 0.9}, lambda classes: classes, nn.CrossEntropyLoss(reduction="sum")),
    ],
)
def test_other_losses_and_batches_of_one(run, settings, targets, loss):
    (line,) = compare(run, settings, model=FUSED["a layer used twice"], loss=loss, data=data(targets))
    assert line.startswith("the fused engine")
