"""Users' metrics, from `metrics=`, clients and callbacks to the tables, the trackers and the strategy."""

import json
import math
from collections import namedtuple
from functools import partial

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from pbbackend.errors import ConfigError, RunError
from pbbackend.federation import Strategy
from pbbackend.ipc import Arena
from pbbackend.training import Callback, Client, CounterCallback, Event, LogScalars
from pbbackend.training.batch import Pair
from pbbackend.training.evaluator import Score, evaluate
from pbbackend.training.metrics import Metrics
from support.federation import ON_STUBS, by_round, column, outcome, said, table
from support.logs import records
from support.scores import macro_f1

_random = torch.Generator().manual_seed(0)
X = torch.randn(2600, 3, generator=_random)  # More rows than one piece of an evaluation has.
Y = (X + torch.randn(2600, 3, generator=_random)).argmax(1).sort().values


def points(out, tag):
    return [point["value"] for point in records(out / "metrics.jsonl") if point.get("tag") == tag]


def test_metrics_are_those_of_the_whole_test_set_on_stubs_as_inline(run):
    given = torchmetrics.F1Score("multiclass", num_classes=3, average="macro")
    metrics = {"f1": macro_f1, "merged": given, "auc": torchmetrics.AUROC("multiclass", num_classes=3)}
    parts = {"data": (TensorDataset(X, Y),) * 2, "model": partial(nn.Linear, 3, 3), "metrics": metrics}
    result = run({"train.rounds": 1}, **parts)
    output = F.linear(X, **result.load_weights())
    auc = torchmetrics.functional.auroc(output, Y, "multiclass", num_classes=3).item()
    assert result.metrics == pytest.approx({"f1": macro_f1(output, Y), "merged": macro_f1(output, Y), "auc": auc})
    assert column(result.out, "history", "f1") == points(result.out, "server/f1") == [result.metrics["f1"]]
    assert json.loads((result.out / "summary.json").read_text())["metrics"] == result.metrics
    assert not given.update_called
    on_stubs = run({"train.rounds": 1} | ON_STUBS, **parts | {"metrics": {"f1": macro_f1}})
    assert (on_stubs.metrics, on_stubs.loss) == ({"f1": result.metrics["f1"]}, result.loss)


def computed(metrics, batches, loss=F.mse_loss, model=None):
    metrics = Metrics(metrics)
    with Arena() as arena:
        arena.put([list(evaluate(model or nn.Identity(), loss, [batch], metrics)) for batch in batches])
        score = Score.total(Score(*piece) for piece in arena.get())
    return score.as_metrics(metrics), score


class Mean(torchmetrics.Metric):
    """Its states cannot be merged, though it says that they can."""

    full_state_update = False

    def __init__(self):
        super().__init__()
        self.add_state("mean", torch.zeros(()), dist_reduce_fx="mean")

    def update(self, output, target):
        self.mean = output.mean()

    def compute(self):
        return self.mean


@pytest.mark.parametrize(
    ("make", "gathers"),
    [
        (torchmetrics.R2Score, False),
        (torchmetrics.PearsonCorrCoef, True),
        (Mean, True),
        (lambda: torchmetrics.MeanSquaredError() * 2, True),
    ],
)
def test_outputs_travel_only_for_an_object_whose_states_do_not_merge(make, gathers):
    output, target = X[:50, 0], X[:50].sum(1)
    values, score = computed({"m": make()}, map(Pair, output.split(17), target.split(17)))
    assert values["m"] == pytest.approx(make()(output, target).item(), rel=1e-5)
    assert bool(score.pieces[0]["batches"]) == gathers


class LossFirst(nn.Module):
    def forward(self, x, labels):
        return F.cross_entropy(x, labels), x


class WithState(nn.Module):
    def forward(self, x):
        return x, -x


@pytest.mark.parametrize("model", [LossFirst, WithState])
@pytest.mark.parametrize("times", [None, 1])  # A product of metrics cannot merge its states.
def test_an_object_gets_the_logits_of_a_tuple(model, times):
    metric = torchmetrics.Accuracy("multiclass", num_classes=3)
    batches = map(Pair, X[::50].split(17), Y[::50].split(17))
    values, _ = computed({"m": metric * times if times else metric}, batches, F.cross_entropy, model())
    assert values["m"] == pytest.approx(values["accuracy"])
    assert values["accuracy"] == (X.argmax(1) == Y)[::50].double().mean().item()


def test_metrics_name_themselves_and_their_parts():
    def parts(output, target):
        return {"rows": len(target), "first": output[0, :2]}

    collection = torchmetrics.MetricCollection([torchmetrics.MeanAbsoluteError()])
    values, _ = computed([parts, collection], [Pair(torch.ones(2, 3), torch.zeros(2, 3))] * 2)
    assert values == {"loss": 1, "parts/rows": 4, "parts/first/0": 1, "parts/first/1": 1, "MeanAbsoluteError": 1}


def test_a_function_gets_the_outputs_structure_with_batches_of_other_lengths_padded():
    class Net(nn.Module):
        def forward(self, x):
            return namedtuple("Output", "logits more")(x, {"rows": [*x], "cache": object()})

    def look(output, target):
        assert target.tolist() == [[1, 0, 0], [1, 0, 0], [1, 1, 1]]
        assert (output.logits.shape, len(output[1]["rows"]), output.more.cache) == ((3, 2, 3), 3, None)
        return 1

    batches = [Pair(torch.ones(rows, 2, length), torch.ones(rows, length).long()) for rows, length in [(2, 1), (1, 3)]]
    loss = lambda output, y: F.cross_entropy(output.logits, y, ignore_index=0)  # noqa: E731
    assert computed(look, batches, loss, Net())[0]["look"] == 1


@pytest.mark.parametrize(
    ("metrics", "cause"),
    [
        ({"loss": macro_f1}, "'loss' is taken by a column of history.csv"),
        ({"a,b": macro_f1}, "'a,b' must start with"),
        ([lambda output, target: 1], "'<lambda>' must start with"),
        ([macro_f1, macro_f1], "two metrics are named 'macro_f1'"),
        ({"f1": torchmetrics.F1Score}, "must be a function of"),
        ({"f1": lambda output: 1}, "the metric f1 failed: TypeError"),
        ({"f1": torchmetrics.F1Score("binary")}, "the metric f1 failed: RuntimeError"),
        ({"f1": lambda output, target: "good"}, "f1 gives a str"),
    ],
)
def test_a_metric_that_cannot_work_is_refused_before_training(run, tmp_path, metrics, cause):
    with pytest.raises(ConfigError, match=cause):
        run(metrics=metrics, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_metric_that_needs_more_samples_fails_no_client(run):
    def rows(output, target):
        if len(target) < 100:
            raise ValueError("too few")
        return len(target)

    result = run({"clients.do_test": True, "train.rounds": 1}, metrics=[rows])
    assert (result.metrics["rows"], column(result.out, "history", "reports")) == (360, [3])
    assert [text[:43] for text in said(result.out, "WARNING")] == ["the metric rows failed: ValueError: too few"] * 3
    with pytest.raises(RunError, match="the metric m failed: ValueError"):
        run(metrics={"m": lambda output, target: rows(output, target[:1])})


class Measuring(Client):
    def run(self):
        super().run()
        self.metrics["loss"] = torch.tensor(2.0)
        self.metrics["odd"] = self.client_id if self.client_id % 2 else math.nan
        if self.round > 2:
            self.metrics["late"] = np.float32(self.round)


def test_clients_metrics_reach_the_tables_the_trackers_and_the_strategy_with_their_spread(run):
    class Watching(Strategy):
        def weight(self, update):
            seen.append(update.metrics)
            return 1

    seen, rows = [], lambda output, target: len(target)
    out = run({"clients.do_test": True}, client=Measuring, strategy=Watching, metrics={"rows": rows}).out
    assert (
        [each["test_loss"] for each in seen] == column(out, "clients", "test_loss") == points(out, "client/test_loss")
    )
    assert {(each["rows"], each["loss"]) for each in seen} == {(4, 2)}
    assert column(out, "clients", "own_loss") == [2] * 9
    assert column(out, "clients", "late") == [None] * 6 + [3] * 3
    for row, tasks in zip(table(out, "history"), by_round(out), strict=True):
        for name in "accuracy", "test_loss":
            values = np.array([task[name] for task in tasks])
            found = [row[f"client_{name}{end}"] for end in ("", "_std", "_min", "_max")]
            assert found == pytest.approx([values.mean(), values.std(), values.min(), values.max()])
        assert row["client_odd_max"] == max((task["client"] for task in tasks if task["client"] % 2), default=None)


def test_a_resume_from_before_a_column_appeared_gives_the_same_files(run):
    def crash(context):
        raise KeyError

    settings, parts = {"train.rounds": 4, "checkpoint.every": 2}, {"client": Measuring, "metrics": {"f": lambda *_: 1}}
    unbroken = run(settings, **parts).out
    out = unbroken.with_name("broken")
    with pytest.raises(KeyError):
        run(settings, out=out, callbacks=[CounterCallback(Event.ON_ROUND_END, crash, "crash", 4)], **parts)
    assert "late" in table(out, "clients")[0]
    run(settings, out=out, resume=True, **parts)
    assert outcome(out) == outcome(unbroken)
    assert (out / "clients.csv").read_bytes() == (unbroken / "clients.csv").read_bytes()


def test_what_callbacks_add_to_the_context_is_reported_or_named(run):
    class Adding(Callback):
        def on_batch_start(self, context):
            context.metrics["steps"] = context.global_step

        def on_round_start(self, context):
            context.metrics["rate"] = 1 / context.round

        def on_round_end(self, context):
            context.metrics |= {"twice": 2 * context.metrics["loss"], "note": "text"}

    one = {"clients.total": 1, "clients.per_round": 1, "train.rounds": 2}
    out = run(one, callbacks=[Adding], client_callbacks=[Adding, LogScalars]).out
    assert (points(out, "batch/steps"), column(out, "clients", "steps")) == ([0, 1, 2, 3], [1, 3])
    assert [(row["rate"], row["twice"] / row["loss"]) for row in table(out, "history")] == [(1, 2), (0.5, 2)]
    assert set(said(out, "WARNING")) == {"context.metrics['note'] is not reported: it is a str, not one number"}
