"""What a run reports was measured, and what it was told is used."""

import copy
import random
from collections import deque

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset, default_collate

from pbbackend.errors import BadValue, ConfigError, RunError
from pbbackend.federation import Strategy
from pbbackend.tracking import read_metrics
from pbbackend.training import Callback, Client, Report
from support.federation import column, said


def linear(outputs=3):
    return nn.Linear(5, outputs)


def data(target=lambda x: x[:, :3].argmax(1)):
    x = torch.randn(160, 5, generator=torch.Generator().manual_seed(0))
    return TensorDataset(x[:120], target(x[:120])), TensorDataset(x[120:], target(x[120:]))


def is_positive(x):
    return (x[:, 0] > 0).long()


def test_a_loss_that_a_client_did_not_measure_is_not_reported(run):
    class MeasuresOnce(Client):
        def train(self, reg=None):
            if self.round == 2 and self.client_id:
                self.loss = 10.0 * self.client_id

    class ReportsNone(Client):
        def get_report(self):
            return Report(self.client_id, 1, self.model.state_dict())

    out = run({"clients.total": 3}, client=MeasuresOnce).out
    assert column(out, "history", "train_loss") == [None, 15.0, None]
    assert sorted(filter(None, column(out, "clients", "loss"))) == [10.0, 20.0]
    assert sorted(each.value for each in read_metrics(out / "metrics.jsonl") if each.tag == "client/loss") == [10, 20]
    assert column(run({"train.rounds": 1}, client=ReportsNone).out, "history", "train_loss") == [None]


def with_generators():
    class Noisy(nn.Linear):
        def __init__(self):
            super().__init__(5, 3)
            self.generators = [torch.Generator(), np.random.default_rng(), random.Random()]

        def forward(self, x):
            first, second, third = self.generators
            return super().forward(x + torch.rand(5, generator=first) + second.random() + third.random())

    return {"model": Noisy}


def with_generators_in_closures():
    generator, rng = torch.Generator(), np.random.default_rng()

    def collate(samples):
        x, y = default_collate(samples)
        return x + torch.rand(5, generator=generator), y

    return {"collate": collate, "loss": lambda output, target: functional.cross_entropy(output, target) * rng.random()}


def with_tensors_on_the_class():
    class Remembering(nn.Linear):
        total, first = torch.zeros(5), None

        def __init__(self):
            super().__init__(5, 3)

        def forward(self, x):
            self.total += x.mean(0)
            Remembering.first = x[0] if self.first is None else self.first
            return super().forward(x + self.total + self.first)

    return {"model": Remembering}


@pytest.mark.parametrize("parts", [with_generators, with_generators_in_closures, with_tensors_on_the_class])
def test_a_client_does_not_depend_on_the_one_before_it(run, parts):
    def last_loss(clients):
        given = {"model": linear, "selection": lambda count, candidates: clients} | parts()
        return column(run({"train.rounds": 1}, data=data(), **given).out, "clients", "loss")[-1]

    assert last_loss([0, 1]) == last_loss([1])


def test_a_module_that_the_user_holds_is_left_as_it_was(run):
    class Looks(Callback):
        def on_train_end(self, context):
            self.model = context.model

    backbone, looks = nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5)), Looks()
    before = copy.deepcopy(backbone.state_dict())
    result = run(data=data(), model=lambda: nn.Sequential(backbone, linear()), callbacks=[looks])
    result.load_model()
    torch.testing.assert_close(backbone.state_dict(), before, rtol=0, atol=0)
    torch.testing.assert_close(dict(looks.model.state_dict()), result.load_weights(), rtol=0, atol=0)
    assert not torch.equal(result.load_weights()["0.0.weight"], before["0.weight"])


def test_logits_that_all_lie_between_0_and_1_are_not_taken_for_probabilities(run):
    from torchmetrics.classification import BinaryAccuracy, BinaryAUROC

    settings, parts = {"train.batch_size": 1, "train.rounds": 1, "train.lr": 0.01}, data(is_positive)
    given = {"model": lambda: linear(1), "loss": nn.BCEWithLogitsLoss, "collate": default_collate}
    result = run(settings, data=parts, metrics={"auc": BinaryAUROC(), "right": BinaryAccuracy()}, **given)
    (x, y), weights = parts[1].tensors, result.load_weights()
    logits = functional.linear(x, weights["weight"], weights["bias"])[:, 0]
    assert result.metrics["auc"] == pytest.approx((logits[y == 1, None] > logits[y == 0]).double().mean().item())
    assert result.metrics["right"] == pytest.approx(((logits > 0) == y).double().mean().item())


def test_matching_samples_with_each_other_is_no_accuracy(run):
    def contrastive(output, target):
        return functional.cross_entropy(output @ output.T, torch.arange(len(output)))

    result = run({"train.rounds": 1}, data=data(), model=linear, loss=contrastive)
    assert result.accuracy is None
    assert "matches a batch's samples with each other" in said(result.out, "WARNING")[0]


@pytest.mark.parametrize(
    "loss",
    [
        lambda output, target: (output.sigmoid() - target.float()).square().mean(),
        lambda output, target: functional.soft_margin_loss(output, 2.0 * target - 1),
        lambda output, target: functional.gaussian_nll_loss(output, target.float(), torch.ones_like(output)),
    ],
)
def test_a_column_made_of_the_output_is_not_broadcast_against_a_row_made_of_the_targets(run, loss):
    with pytest.raises(ConfigError, match="would broadcast"):
        run(data=data(is_positive), model=lambda: linear(1), loss=loss)


def test_what_would_have_no_effect_is_refused(run):
    class Replacing(Client):
        def configure(self, model):
            super().configure(model)
            self.model = copy.deepcopy(model)

    class ForClients(Callback):
        def on_batch_end(self, context):
            pass

    class ForTheServer(Callback):
        def on_round_end(self, context):
            pass

    with pytest.raises(RunError, match="optimizer belongs to the model that self\\.model replaced"):
        run(client=Replacing)
    with pytest.raises(ConfigError, match="ForClients has no hook that is called on the server"):
        run(callbacks=[ForClients])
    with pytest.raises(ConfigError, match="ForTheServer has no hook that is called in clients"):
        run(client_callbacks=[ForTheServer])
    with pytest.raises(ConfigError, match='alpha is set, but only data\\.partition = "dirichlet" uses it'):
        run({"data.alpha": 0.1})


class WithObjects(Strategy):
    def start(self, weights, config):
        self.parameter = nn.Parameter(weights)
        self.adam = torch.optim.Adam([self.parameter], lr=0.1)
        self.decay = torch.optim.lr_scheduler.StepLR(self.adam, 1)
        self.recent, self.met = deque(maxlen=2), set()
        self.first, self.second, self.third = np.random.default_rng(0), random.Random(0), torch.Generator()

    def weight(self, update):
        self.met.add(update.client_id)
        return len(self.met) + self.first.random() + self.second.random() + torch.rand(1, generator=self.third).item()

    def apply(self, weights, mean_delta):
        self.recent.append(mean_delta)
        self.parameter.grad = -sum(self.recent)
        self.adam.step()
        self.decay.step()


class WithViews(Strategy):
    def start(self, weights, config):
        self.layers, self.previous, self.velocity = self.named_parameters(weights), weights, torch.zeros_like(weights)
        self.velocities = list(self.named_parameters(self.velocity).values())

    def apply(self, weights, mean_delta):
        self.velocity.add_(mean_delta + 0.1 * (weights - self.previous))
        for layer, velocity in zip(self.layers.values(), self.velocities, strict=True):
            layer.add_(velocity)
        self.previous = weights / 2  # No longer the weights themselves.


@pytest.mark.parametrize("strategy", [WithObjects, WithViews])
def test_a_strategys_objects_and_views_survive_resumes(run, strategy):
    given, out = {"data": data(), "model": linear, "strategy": strategy}, None
    for rounds in 2, 3, 5:
        resumed = run({"train.rounds": rounds}, out=out, resume=True, **given)
        out = resumed.out
    assert resumed.weights_sha256 == run({"train.rounds": 5}, **given).weights_sha256
    assert said(out, "WARNING") == []


def test_buffers_count_as_add_counts_their_update(run):
    class Marking(Client):
        def train(self, reg=None):
            self.model[1].running_mean.fill_([1000, 1, 4][self.client_id])

    class Filtering(Strategy):
        def add(self, update, weight):
            if update.client_id:
                super().add(update, update.client_id)

    given = {"data": data(), "model": lambda: nn.Sequential(linear(), nn.BatchNorm1d(3)), "strategy": Filtering}
    for order in [0, 1, 2], [2, 0, 1]:
        result = run({"train.rounds": 1}, client=Marking, selection=lambda *_, order=order: order, **given)
        assert result.load_weights()["1.running_mean"].tolist() == [(1 * 1 + 2 * 4) / 3] * 3
    with pytest.raises(BadValue, match="put none of this version's updates into the mean"):
        run(selection=lambda *_: [0], **given)


def test_a_schedule_that_no_clients_optimizer_follows_is_refused(run):
    class Fixed(Client):
        def configure(self, model):
            super().configure(model)
            if self.client_id in fixed:
                self.optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    settings, fixed = {"clients.total": 3, "train.lr_schedule": "cosine"}, {0, 1}
    assert run(settings, data=data(), model=linear, client=Fixed).rounds == 3
    fixed.add(2)
    with pytest.raises(ConfigError, match="the client's optimizer keeps one rate"):
        run(settings, data=data(), model=linear, client=Fixed)
