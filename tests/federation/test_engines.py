"""The fused engine gives what the reference gives, within rounding, and leaves to it whatever it cannot prove."""

import itertools
import logging
import random
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from pbbackend.training import Callback, Client, EarlyStopping, Event, LogScalars
from support.federation import REFERENCE, said, table
from support.random_models import random_model


def engine_lines(result):
    return [line for line in said(result.out, "INFO") if " engine" in line]


def assert_close(fused, reference, tolerance=1e-9):
    assert [line.partition(" trains")[0] for line in engine_lines(fused)] == ["the fused engine"]
    close = partial(torch.testing.assert_close, rtol=tolerance, atol=tolerance)
    close(fused.load_weights(), reference.load_weights())
    for name in "clients", "history":
        for ours, theirs in zip(table(fused.out, name), table(reference.out, name), strict=True):
            numbers = {key: value for key, value in theirs.items() if isinstance(value, float)}
            approximate = {key: pytest.approx(value, rel=tolerance, abs=tolerance) for key, value in numbers.items()}
            assert ours | {"wall_s": None} == theirs | approximate | {"wall_s": None}


def focal(output, target):
    losses = F.cross_entropy(output, target, reduction="none")
    return ((1 - torch.exp(-losses)) ** 2 * losses).mean()


OPTIMIZERS = [
    {},
    {},
    {"train.weight_decay": 0.05},
    {"train.momentum": 0.9, "train.weight_decay": 0.01},
    {"train.optimizer": "adam", "train.lr": 0.01, "train.weight_decay": 0.01},
    {"train.optimizer": "adamw", "train.lr": 0.01, "train.weight_decay": 0.1},
]
METHODS = [
    {},
    {"strategy.weighting": "uniform", "clients.dropout": 0.3},
    {"strategy.name": "fedprox", "strategy.mu": 0.5, "train.lr_schedule": "cosine"},
    {"strategy.name": "scaffold", "train.optimizer": "sgd", "train.momentum": 0.0},
    {"strategy.name": "median"},
    {"strategy.name": "fedbuff", "strategy.buffer": 3},
    {"strategy.name": "fedavgm", "clients.do_test": True, "clients.selection": "high_loss_first"},
    {"compression.name": "quantize", "compression.bits": 8},
    {"model.local": ["1.*"]},
]
LOSSES = [
    {},
    {},
    {"loss": nn.NLLLoss()},
    {"loss": focal},
    {"loss": nn.CrossEntropyLoss(weight=torch.linspace(1, 2, 10).double(), label_smoothing=0.1)},
]


@pytest.mark.parametrize("seed", range(36))
def test_random_models_optimizers_and_client_sizes_train_as_in_the_reference(run, seed):
    rng = random.Random(seed)
    settings = {"seed": seed, "data.size": None, "data.size_range": [4, rng.choice([5, 23])], "train.rounds": 2}
    settings |= {"clients.per_round": 6, "train.epochs": rng.choice([1, 2]), "train.batch_size": rng.choice([3, 5, 8])}
    settings |= rng.choice(OPTIMIZERS) | METHODS[seed % len(METHODS)]
    given = LOSSES[seed % len(LOSSES)]
    given = given | {"model": partial(random_model, seed, isinstance(given.get("loss"), nn.NLLLoss))}
    assert_close(run(settings, **given), run(settings | REFERENCE, **given), tolerance=1e-7)


@pytest.mark.parametrize("settings", [{"model.name": "2nn"}, {"model.name": "cnn"}, {"train.loss": "mse"}])
def test_the_built_in_models_train_as_in_the_reference(run, settings):
    assert_close(run(settings), run(settings | REFERENCE), tolerance=1e-4)


def test_ignored_targets_count_as_in_the_reference(run):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(200, 64)).astype("float32"), np.where(np.arange(200) % 7, rng.integers(0, 10, 200), -100)
    given = {"data": TensorDataset(torch.from_numpy(x), torch.from_numpy(y)), "model": partial(random_model, 0)}
    assert_close(run(**given), run(REFERENCE, **given))


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 10)

    def forward(self, x):
        return self.then(self.layer(x.flatten(1)))

    def then(self, y):
        return y


def plain_then(then, **attributes):
    return type("Net", (Plain,), {"then": then, **attributes})


def hooked():
    (model := Plain()).layer.register_forward_hook(lambda module, inputs, output: output * 2)
    return model


def with_gradient_hook():
    (model := Plain()).layer.bias.register_hook(lambda gradient: gradient * 2)
    return model


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda context, y: y.view_as(y))
    backward = staticmethod(lambda context, gradient: -gradient)


def counting(self, y):
    self.calls = getattr(self, "calls", 0) + 1
    return y * self.calls


def changing_a_view(self, y):
    y[:, :5].mul_(2)
    return y


seen, ticks, log = [], itertools.count(), logging.getLogger("model")
UNPROVEN = {
    "layer has a hook": {"model": hooked},
    "layer.bias has a hook": {"model": with_gradient_hook},
    "as control flow does": {"model": plain_then(lambda self, y: y if y.sum() > 0 else -y)},
    "depends on the size of its batch": {"model": plain_then(lambda self, y: y / len(y))},
    "calls mean, whose result is not": {"model": plain_then(lambda self, y: y - y.mean(0))},
    "reads a tensor's value in Python": {"model": plain_then(lambda self, y: y * len(y.tolist()))},
    "calls softmax across the samples": {"model": plain_then(lambda self, y: y.softmax(0))},
    "calls randn_like": {"model": plain_then(lambda self, y: y + torch.randn_like(y))},
    "assigns to an attribute": {"model": plain_then(counting)},
    "calls append": {"model": plain_then(lambda self, y: seen.append(1) or y)},
    "uses a generator": {"model": plain_then(lambda self, y: y * np.random.rand())},
    "a logger": {"model": plain_then(lambda self, y: log.debug("called") or y)},
    "another object with effects": {"model": plain_then(lambda self, y: y + 0 * next(ticks))},
    "an autograd function of its own": {"model": plain_then(lambda self, y: Reversed.apply(y))},
    "a view of one that it changed in place": {"model": plain_then(changing_a_view)},
    "output is not one tensor": {"model": plain_then(lambda self, y: {"logits": y})},
    "the loss draws random numbers": {"loss": lambda y, target: F.cross_entropy(F.dropout(y), target)},
    "the client is a class of your own": {"client": type("Own", (Client,), {})},
    "the optimizer is your own": {"optimizer": torch.optim.RMSprop},
    "the callback scalars sees each batch": {"client_callbacks": [LogScalars()]},
    "has a collate function": {"collate": torch.utils.data.default_collate},
}


@pytest.mark.parametrize("reason", UNPROVEN)
def test_what_cannot_be_proven_takes_the_reference_and_the_log_says_why(run, reason):
    given = {"model": Plain} | UNPROVEN[reason]
    result = run({"train.rounds": 1}, **given)
    (line,) = engine_lines(result)
    assert line.startswith("the reference engine trains the clients, because")
    assert reason in line
    assert result.weights_sha256 == run({"train.rounds": 1} | REFERENCE, **given).weights_sha256


def test_a_batch_size_at_which_the_model_does_something_else_takes_the_reference(run):
    model = plain_then(lambda self, y: y * 3 if len(y) == 7 else y)
    fused, reference = (run({"data.size": 17} | engine, model=model) for engine in ({}, REFERENCE))
    assert "some clients take the reference engine, because what the model does depends" in engine_lines(fused)[1]
    torch.testing.assert_close(fused.load_weights(), reference.load_weights())


class Onlooker(Callback):
    """Looks at all that there is, and keeps the model that it first saw."""

    def on_train_start(self, context):
        self.model = context.model

    def on_epoch_end(self, context):
        with torch.no_grad():
            x, y = context.batch
            context.metrics["seen"] = float(F.cross_entropy(self.model.eval()(x), y)) + context.global_step
        context.metrics["gradient"] = float(sum(each.grad.norm() for each in self.model[-1].parameters()))
        context.metrics["drawn"] = random.random() + np.random.rand()


UNEVEN = {"data.size": None, "data.size_range": [5, 30], "train.epochs": 2, "clients.per_round": 6}


@pytest.mark.parametrize("settings", [UNEVEN, UNEVEN | {"strategy.name": "fedprox"}, {"clients.per_round": 1}])
def test_a_callback_that_only_looks_sees_what_the_reference_shows_and_changes_no_bit(run, settings):
    model, callbacks = partial(random_model, 3), [Onlooker(), LogScalars(Event.ON_EPOCH_END)]
    watched = run(settings, model=model, client_callbacks=callbacks)
    assert watched.weights_sha256 == run(settings, model=model).weights_sha256
    assert_close(watched, run(settings | REFERENCE, model=model, client_callbacks=callbacks))


def test_a_callback_that_only_looks_changes_no_bit_in_float32(run):
    assert run(UNEVEN, client_callbacks=[Onlooker()]).weights_sha256 == run(UNEVEN).weights_sha256


class Meddler(Callback):
    def on_epoch_end(self, context):
        context.model[-1].weight.data.clamp_(-0.1, 0.1).add_(torch.rand(()) / 100)
        if context.client_id % 2:
            context.stop()


def test_a_callback_may_change_weights_draw_numbers_and_stop_its_own_client(run):
    given = {"model": partial(random_model, 3), "client_callbacks": [Meddler()]}
    assert_close(run(UNEVEN, **given), run(UNEVEN | REFERENCE, **given))


knobs = {"temperature": 1.0}


def on_epoch_start(act):
    return type("Act", (Callback,), {"on_epoch_start": lambda self, context: act(context)})()


@pytest.mark.parametrize(
    "act",
    [
        lambda context: context.model.layer.bias.requires_grad_(False),
        lambda context: context.model.layer.register_forward_hook(lambda module, inputs, output: output * 2),
        lambda context: setattr(context.model, "notes", getattr(context.model, "notes", 0) + 1),
        lambda context: knobs.update(temperature=1 + context.epoch),
        lambda context: context.stop(),
    ],
)
def test_a_callback_that_changes_more_than_weights_sends_its_cohort_to_the_reference(run, monkeypatch, act):
    model, results = plain_then(lambda self, y: y / knobs["temperature"]), []
    for engine in {}, REFERENCE:
        monkeypatch.setitem(knobs, "temperature", 1.0)
        results.append(run(UNEVEN | engine, model=model, client_callbacks=[on_epoch_start(act)]))
    assert engine_lines(results[0])[1].startswith("some clients take the reference engine, because")
    torch.testing.assert_close(*(result.load_weights() for result in results))


def test_a_callback_that_may_act_on_any_event_counts_as_seeing_batches(run):
    assert "early_stopping sees each batch" in engine_lines(run(client_callbacks=[EarlyStopping()]))[0]
