"""Callbacks in clients and on the server."""

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from pbbackend.training import (
    Callback,
    Context,
    CounterCallback,
    EarlyStopping,
    Event,
    LogImages,
    LogScalars,
    SaveModel,
)
from support.federation import column, said, table
from support.federation_parts import Adder, Number
from support.logs import records

ONE = {"clients.total": 1, "clients.per_round": 1, "train.rounds": 1}
THREE = {"clients.total": 3, "clients.per_round": 3}


def recorder(seen, look=lambda context: None):
    class Recorder(Callback):
        def on_event(self, event, context):
            seen.append((event.value.removeprefix("on_"), look(context)))

    return Recorder()


def fail(context):
    raise KeyError("on purpose")


def points(out, tag):
    return [point for point in records(out / "metrics.jsonl") if point.get("tag") == tag]


def test_a_client_fires_epochs_and_batches(run):
    seen = []
    run(
        ONE | {"train.epochs": 2},
        client_callbacks=[recorder(seen, lambda context: (context.epoch, context.global_step))],
    )
    assert seen == [
        ("train_start", (0, 0)),
        *(
            (event, (epoch, 2 * (epoch - 1) + done))
            for epoch in (1, 2)
            for event, done in [
                ("epoch_start", 0),
                *[("batch_start", 0), ("batch_end", 1), ("batch_start", 1), ("batch_end", 2)],
                ("epoch_end", 2),
            ]
        ),
        ("train_end", (2, 4)),
    ]


def test_the_server_fires_rounds_with_a_copy_of_the_model(run):
    def look(context):
        w = context.model.w.item()
        assert not context.model.training
        context.model.train().w.data.zero_()
        return context.round, w, sorted(context.metrics)

    seen, metrics = [], ["accuracy", "loss"]  # An Adder measures no loss of its own.
    run(
        THREE | {"train.rounds": 2, "train.eval_every": 2}, model=Number, client=Adder, callbacks=[recorder(seen, look)]
    )
    assert seen == [
        ("train_start", (0, 10, [])),
        ("round_start", (1, 10, [])),
        ("round_end", (1, 13, [])),
        ("round_start", (2, 13, [])),
        ("round_end", (2, 16, metrics)),
        ("train_end", (2, 16, metrics)),
    ]


@pytest.mark.parametrize(
    ("side", "event"), [("callbacks", Event.ON_ROUND_END), ("client_callbacks", Event.ON_BATCH_END)]
)
def test_an_exception_is_announced_in_place_of_the_end(run, side, event):
    seen = []
    with pytest.raises(Exception, match="on purpose"):
        run(ONE, **{side: [recorder(seen, lambda context: repr(context.exception)), CounterCallback(event, fail, "f")]})
    assert seen[-1] == ("exception", "KeyError('on purpose')")
    assert "train_end" not in dict(seen)


def test_counts_belong_to_each_client_and_to_the_server_and_outlast_a_resume(run):
    batches, rounds = [], []

    def callbacks():
        note_batch = lambda context: batches.append((context.client_id, context.global_step))  # noqa: E731
        return {
            "client_callbacks": [CounterCallback(Event.ON_BATCH_END, note_batch, "batches", 3)],
            "callbacks": [CounterCallback(Event.ON_ROUND_END, lambda context: rounds.append(context.round), "r", 3)],
        }

    out = run({"train.rounds": 4}, **callbacks()).out
    run({"train.rounds": 9}, out=out, resume=True, **callbacks())
    visits = column(out, "clients", "client")
    assert sorted(batches) == [(each, step) for each in range(6) for step in range(3, 2 * visits.count(each) + 1, 3)]
    assert rounds == [3, 6, 9]


def test_a_counter_checks_its_arguments():
    with pytest.raises(TypeError, match="must be an Event"):
        CounterCallback("on_batch_end", fail, "name")
    with pytest.raises(TypeError, match="fn must be a function"):
        CounterCallback(Event.ON_BATCH_END, None, "name")
    with pytest.raises(ValueError, match="event_freq is 0"):
        CounterCallback(Event.ON_BATCH_END, fail, "name", 0)


def test_a_counter_on_the_wrong_side_is_warned_of(run):
    assert sorted(said(run(callbacks=[LogScalars], client_callbacks=[SaveModel]).out, "WARNING")) == [
        "the callback save_model waits for ON_ROUND_END, which never happens in clients",
        "the callback scalars waits for ON_BATCH_END, which never happens on the server",
    ]


def test_stop_ends_a_clients_training_or_the_run(run):
    steps = []
    in_client = [CounterCallback(Event.ON_BATCH_END, Context.stop, "enough", 3)]
    in_client.append(CounterCallback(Event.ON_TRAIN_END, lambda context: steps.append(context.global_step), "note"))
    on_server = [CounterCallback(Event.ON_ROUND_END, lambda context: context.stop("bored"), "enough", 2)]
    settings = ONE | {"train.rounds": 9, "train.epochs": 9, "train.eval_every": 9}
    result = run(settings, client_callbacks=in_client, callbacks=on_server)
    assert (steps, result.rounds, result.finished, result.reason) == ([3, 6], 2, True, "bored")
    assert result.accuracy is not None


def test_built_in_callbacks_write_scalars_images_and_models(run):
    result = run(
        ONE | {"train.rounds": 2, "tracking.images": True},
        client_callbacks=[LogScalars(event_freq=2), LogImages(tag="seen", max_images=3), SaveModel(Event.ON_TRAIN_END)],
        callbacks=[LogScalars(Event.ON_ROUND_END, prefix="mine/"), SaveModel(event_freq=2)],
    )
    out = result.out
    assert [(point["client"], point["step"]) for point in points(out, "batch/loss")] == [(0, 2), (0, 4)]
    assert [point["value"] for point in points(out, "mine/accuracy")] == column(out, "history", "accuracy")
    for tag, size in ("seen", (24, 8)), ("inputs", (80, 40)):
        with Image.open(out / points(out, tag)[0]["file"]) as image:
            assert image.size == size
    assert {path.stem for path in (out / "models").iterdir()} == {"client-0-step-2", "client-0-step-4", "round-2"}
    torch.testing.assert_close(load_file(out / "models" / "round-2.safetensors"), result.load_weights(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "values", "stops_at"),
    [
        ({}, [3, 2, 2, 1, 1, 1.5, 0], 5),
        ({"min_delta": 0.5}, [3, 2.8, 2.6, 0], 2),
        ({"metric": "accuracy"}, [0.1, 0.3, 0.2, 0.3, 0.9], 3),
        ({"metric": "macro_f1"}, [0.1, 0.3, 0.2, 0.3, 0.9], 3),
        ({"metric": "client_accuracy_std"}, [0.1, 0.3, 0.2, 0.3, 0.9], 2),
    ],
)
def test_early_stopping_waits_for_its_patience(options, values, stops_at):
    stopper, stopped = EarlyStopping(patience=2, **options), []
    for index, value in enumerate(values):
        context = Context(Number)
        context.metrics, context.stop = {options.get("metric", "loss"): value}, lambda _, at=index: stopped.append(at)
        stopper.on_round_end(context)
    assert stopped[0] == stops_at


def test_patience_counts_evaluations_across_a_resume(run):
    settings, parts = THREE | {"train.patience": 3, "train.eval_every": 2}, {"model": Number, "client": Adder}
    parts["loss"] = lambda output, target: output.mean()
    out = run(settings | {"train.rounds": 4}, **parts).out
    for _ in range(2):
        result = run(settings | {"train.rounds": 50}, out=out, resume=True, **parts)
        assert (result.rounds, result.reason) == (8, "val_loss has not improved for 3 evaluations")
    assert len(table(out, "history")) == 8


def test_early_stopping_on_an_unknown_metric_names_the_known_ones(run):
    with pytest.raises(ValueError, match="watches 'acc', but the metrics are train_loss, accuracy, loss"):
        run(callbacks=[EarlyStopping("acc")])
