import shutil

import pytest

import pbbackend as pb
from pbbackend.tracking import MetricsSink, MLflowReceiver, TBWriter, TensorBoardReceiver, WandBReceiver, read_metrics
from pbbackend.tracking.runs import resumed, scope, settle
from support.tracking import MLflowRuns, WandBRun, tensorboard_scalars


def task(number, value, *, round=1, client=0, attempt=1, steps=(None,)):
    with scope(round=round, client=client, task=number, attempt=attempt):
        for step in steps:
            TBWriter().add_scalar("loss", value, step)


def values(points):
    return [point.value for point in points]


def test_a_task_counts_once_settled_and_only_its_named_attempt(hub, points):
    task(0, 1.0)
    task(0, 2.0, attempt=2)
    task(1, 3.0, client=1)
    assert points() == []
    settle(hub.route, round=1, task=0, attempt=2)
    settle(hub.route, round=1, task=1, attempt=None)
    assert [(point.value, point.site, point.round, point.step) for point in points()] == [(2.0, "client-0", 1, 0)]


def test_a_point_that_comes_after_its_task_was_settled_counts_only_for_the_named_attempt(hub, points):
    settle(hub.route, round=1, task=0, attempt=2)
    task(0, 1.0)
    task(0, 2.0, attempt=2)
    assert values(points()) == [2.0]


def test_a_scope_sends_by_its_own_route_and_ends_with_its_block(hub, points, tmp_path):
    with pb.LogHub([MetricsSink(tmp_path / "host.jsonl")]):
        with scope(round=4, route=hub.route):
            TBWriter().add_scalar("inside", 1.0, 1)
        TBWriter().add_scalar("outside", 1.0, 1)
    assert [(point.tag, point.site, point.round) for point in points()] == [("inside", "server", 4)]
    assert [(point.tag, point.round) for point in read_metrics(tmp_path / "host.jsonl")] == [("outside", None)]


def test_settle_and_resume_lines_cause_no_warning_in_a_hub_without_metrics(log):
    with pb.LogHub([log]) as hub:
        resumed(hub.route, round=0)
        settle(hub.route, round=1, task=0, attempt=1)
    assert log.messages == []


def test_a_task_in_flight_at_the_checkpoint_counts_once(hub, points):
    for is_resumed in False, True:
        if is_resumed:
            resumed(hub.route, round=2)
        task(0, 1.0, round=1)
        task(1, 2.0, round=2, client=1)
        settle(hub.route, round=3, task=0, attempt=1)
    settle(hub.route, round=4, task=1, attempt=1)
    assert values(points()) == [1.0, 2.0]


def test_steps_that_start_again_in_each_round_are_not_taken_for_repeats(hub, points):
    for rounds in (1, 2), (2, 3):
        resumed(hub.route, round=rounds[0] - 1)
        for round in rounds:
            task(round, float(round), round=round, steps=[0, 1])
            settle(hub.route, round=round, task=round, attempt=1)
    assert values(points()) == [1, 1, 2, 2, 3, 3]


def federation(route, first, last):
    """Yields wherever it could be killed."""
    for round in range(first, last + 1):
        for client in 0, 1:
            number = 2 * round + client
            task(number, -1.0, round=round, client=client, steps=[2 * round])
            yield
            task(number, float(round), round=round, client=client, attempt=2, steps=[2 * round, 2 * round + 1])
            yield
            settle(route, round=round, task=number, attempt=2)
            yield
        for tag, step in ("accuracy", round), ("unnumbered", None), ("unnumbered", None):
            with scope(round=round):
                TBWriter().add_scalar(tag, float(round), step)
            yield


STOPS_A_ROUND = 9
UNINTERRUPTED = {
    ("client-0", "loss"): [(step, step // 2) for step in range(2, 10)],
    ("client-1", "loss"): [(step, step // 2) for step in range(2, 10)],
    ("server", "accuracy"): [(round, round) for round in range(1, 5)],
    ("server", "unnumbered"): [(step, step // 2 + 1) for step in range(8)],
}


def run_from(sink, checkpoint, stops=None):
    with pb.LogHub([sink]) as hub:
        resumed(hub.route, round=checkpoint)
        for stop, _ in enumerate(federation(hub.route, checkpoint + 1, 4)):
            if stop == stops:
                break


@pytest.mark.parametrize("stops", range(2 * STOPS_A_ROUND, 3 * STOPS_A_ROUND))
def test_a_run_that_is_killed_twice_at_any_point_has_the_points_of_an_uninterrupted_one(path, stops):
    run_from(MetricsSink(path), 0, stops)
    run_from(MetricsSink(path), 1, stops - 2 * STOPS_A_ROUND)
    run_from(MetricsSink(path), 1)
    found = {}
    for point in read_metrics(path):
        found.setdefault((point.site, point.tag), []).append((point.step, point.value))
    assert found == UNINTERRUPTED


def test_every_receiver_has_one_value_a_step_after_a_resume_and_after_a_replay(
    path, all_receivers, store, name, tmp_path
):
    run_from(MetricsSink(path, all_receivers), 0, 3 * STOPS_A_ROUND - 2)
    assert len(tensorboard_scalars(path.parent / "tensorboard")["server", "accuracy"]) == 3
    run_from(MetricsSink(path, all_receivers), 1)
    assert tensorboard_scalars(path.parent / "tensorboard") == UNINTERRUPTED
    assert MLflowRuns(store, name).scalars() == UNINTERRUPTED
    wandb = WandBRun(path.parent)
    assert wandb.series() == UNINTERRUPTED
    assert [row["_step"] for row in wandb.rows] == list(range(len(wandb.rows)))

    (copy := tmp_path / "copy").mkdir()
    to_new_experiment = MLflowReceiver(store, experiment=name, name=name)
    receivers = [TensorBoardReceiver(copy / "tb"), to_new_experiment, WandBReceiver("tests")]
    assert pb.LogHub([MetricsSink(shutil.copy(path, copy), receivers)]).start().close(timeout_s=None)
    assert tensorboard_scalars(copy / "tb") == MLflowRuns(store, name, experiment=name).scalars() == UNINTERRUPTED
    assert WandBRun(copy).series() == UNINTERRUPTED
