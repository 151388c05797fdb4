"""What the charts plot, and how much of a huge run they take."""

import json

import numpy as np
import pytest
import safetensors.numpy

from support.federation import column, table

HISTORY = "round,wall_s,virtual_s,accuracy,loss,train_loss,reports,failed,version\n"


def test_curves_plot_each_run_s_history_and_the_settings_that_differ_are_named(pair, report):
    page = report(*pair)
    for title, measure in ("Test accuracy", "accuracy"), ("Test loss", "loss"), ("Training loss", "train_loss"):
        for words, against in ("round", "round"), ("virtual time", "virtual_s"):
            (chart,) = page.charts(f"{title} by {words}")
            for index, out in enumerate(pair):
                x, y = chart.curve(index)
                assert x == pytest.approx(column(out, "history", against), abs=1e-4)
                assert y == pytest.approx(column(out, "history", measure), abs=1e-4)
    assert page.rows("differences") == [
        ["Setting", "fedavg", "fedasync"],
        ["strategy.name", "fedavg", "fedasync"],
        ["strategy.weighting", "samples", "\N{EN DASH}"],
        ["strategy.alpha", "\N{EN DASH}", "0.6"],
        ["strategy.rho", "\N{EN DASH}", "0.005"],
        ["strategy.staleness", "\N{EN DASH}", "polynomial"],
    ]
    assert page.states == ["finished", "finished"]
    accuracy = json.loads((pair[0] / "summary.json").read_text())["accuracy"]
    assert f"{accuracy:.1%} test accuracy after round 4" in page.texts("runs", "article")[0]
    assert page.rows("learning")[4][:3:2] == ["4", f"{accuracy:.1%}"]
    assert len(page.charts("Label mix")) == len(page.images()) == 1  # The runs share them.


def test_the_timeline_has_every_task_and_marks_stragglers_and_stale_updates(pair, report):
    page = report(*pair)
    synchronous, asynchronous = page.charts("Timeline of clients")

    def check(chart, kind, tasks):
        x = np.reshape(chart.values(kind, "x"), (-1, 4))
        tasks = sorted(tasks, key=lambda task: task["start_s"])
        assert x[:, 0] == pytest.approx([task["start_s"] for task in tasks], abs=1e-3)
        gap_s = max(column(pair[chart is asynchronous], "clients", "finish_s")) / 1000
        assert x[:, 1] == pytest.approx([task["finish_s"] - gap_s for task in tasks], abs=1e-3)
        heights = [float(tick.find(".//{*}text").get("y")) for tick in chart.ticks("y")]
        rows = [np.abs(heights - y).argmin() for y in chart.pixels(kind)[:, 1].reshape(-1, 4).mean(axis=1)]
        assert [int(chart.labels("y")[row]) for row in rows] == [task["client"] for task in tasks]

    tasks = table(pair[0], "clients")
    ends = {round: max(task["finish_s"] for task in tasks if task["round"] == round) for round in range(1, 5)}
    used = [task for task in tasks if task["outcome"] == "used"]
    check(synchronous, "slowest-of-its-round", [task for task in used if task["finish_s"] == ends[task["round"]]])
    check(synchronous, "used", [task for task in used if task["finish_s"] < ends[task["round"]]])
    check(synchronous, "dropped", [task for task in tasks if task["outcome"] == "dropped"])

    def mean_s(client):
        return np.mean([task["finish_s"] - task["start_s"] for task in tasks if task["client"] == int(client)])

    assert synchronous.labels("y") == sorted(synchronous.labels("y"), key=mean_s, reverse=True)

    used = [task for task in table(pair[1], "clients") if task["outcome"] == "used"]
    check(asynchronous, "fresh", [task for task in used if task["staleness"] == 0])
    stale = [name.rpartition(" (")[0] for name in page.texts("timeline", ".//li") if name.startswith("stale")]
    ranges = [[int(word) for word in name.split() if word.isdecimal()] for name in stale]
    for name, bounds in zip(stale, ranges, strict=True):
        within = [task for task in used if bounds[0] <= task["staleness"] <= bounds[-1]]
        check(asynchronous, name.replace(" ", "-"), within)
    assert ranges[-1][-1] == max(task["staleness"] for task in used)


def test_the_label_chart_plots_each_client_s_shares(pair, report):
    (chart,) = report(pair[0]).charts("Label mix")
    saved = safetensors.numpy.load_file(pair[0] / "labels.safetensors")
    counts = np.zeros((6, 10))
    counts[saved["client"], saved["label"]] = saved["samples"]
    shares = counts[[int(client) for client in chart.labels("x")]] / 20
    boxes = {label: chart.pixels(f"label-{label}")[:, 1].reshape(-1, 4) for label in set(saved["label"].tolist())}
    height = np.ptp(np.concatenate(list(boxes.values())))
    for label, corners in boxes.items():
        assert np.ptp(corners, axis=1) / height == pytest.approx(shares[shares[:, label] > 0, label], abs=1e-4)


def test_a_regression_run_has_losses_and_ranges_but_no_accuracy(run, report, tmp_path):
    x = np.random.default_rng(0).normal(size=(200, 3)).astype(np.float32)
    np.savez(tmp_path / "data.npz", x=x, y=x.sum(axis=1, keepdims=True))
    out = run({"data.source": str(tmp_path / "data.npz"), "train.loss": "mse", "train.lr": 0.01}).out
    page = report(out)
    assert page.charts("Test accuracy by round") == []
    assert page.charts("Test loss by round")[0].curve(0)[1] == pytest.approx(column(out, "history", "loss"), abs=1e-4)
    assert "test loss after round 3" in page.text("runs")
    assert [name.split()[0] for name in page.texts("labels", ".//li")] == ["from"] * 10


def test_losses_that_are_not_finite_leave_marked_gaps(bare, report):
    losses = ["2.0", "nan", "1.5", "inf", "1e308", "1.0"]
    rows = [f"{round},1,{round},,{loss},nan,3,0,1\n" for round, loss in enumerate(losses, 1)]
    (bare / "history.csv").write_text(HISTORY + "".join(rows))
    page = report(bare)
    (chart,) = page.charts("Test loss by round")
    assert np.round(chart.curve(0), 3).tolist() == [[1, 3, 6], [2, 1.5, 1]]
    assert [len(chart.group(name).findall(".//{*}use")) for name in ("run-0", "gaps-0")] == [3, 3]
    assert len(page.charts("Training loss by round")[0].group("gaps-0").findall(".//{*}use")) == 6
    assert page.rows("learning")[2][3] == "NaN"


def test_a_huge_run_gives_a_small_page_that_keeps_its_extremes_and_says_what_it_left_out(bare, report):
    many = 100_000
    rows = [f"{round},1,{round},,{9 if round == 4321 else 1},,10,0,1\n" for round in range(1, 10_001)]
    (bare / "history.csv").write_text(HISTORY + "".join(rows))
    rows = [f"{n},{n // 10},{n},{n},{n + (900 if n == 77_777 else 1)},0,used\n" for n in range(many)]
    (bare / "clients.csv").write_text("task,round,client,start_s,finish_s,staleness,outcome\n" + "".join(rows))
    info = {"format": 1, "clients": 2 * many, "dynamic": False, "kind": "classes", "labels": 1000, "names": None}
    tensors = {"client": np.arange(many), "label": np.arange(many) % 1000, "samples": np.ones(many, np.uint8)}
    safetensors.numpy.save_file(tensors, bare / "labels.safetensors", {"pbbackend": json.dumps(info)})
    page = report(bare)

    assert page.path.stat().st_size < 500_000
    x, y = page.charts("Test loss by round")[0].curve(0)
    assert (x[np.argmax(y)], max(y), x[-1]) == pytest.approx((4321, 9, 10_000), abs=0.01)
    assert "thinned to about 1,000 points" in page.text("learning")
    assert "100 of 10,000 rounds" in page.text("learning")
    assert page.charts("Timeline of clients")[0].labels("y")[0] == "77777"
    assert "100 of the 100,000 clients" in page.text("timeline")
    assert "recorded 100,000 of its 200,000 clients. Drawn: 100 of 100,000" in page.text("labels")
    assert page.texts("labels", ".//li")[::19] == ["0 to 49", "950 to 999"]


def test_a_long_timeline_is_cut_and_says_so(bare, report):
    rows = [f"{n},{n},{n % 2},{n},{n + 1},0,used\n" for n in range(3000)]
    (bare / "clients.csv").write_text("task,round,client,start_s,finish_s,staleness,outcome\n" + "".join(rows))
    page = report(bare)
    assert len(page.charts("Timeline of clients")[0].pixels("slowest-of-its-round")) == 4 * 2500
    assert "Only the first 2,500 of 3,000 bars" in page.text("timeline")


def test_a_late_task_s_bar_ends_where_the_client_s_next_begins(bare, report):
    rows = "1,1,0,0,700,0,late\n2,1,1,0,900,0,late\n3,2,0,500,1000,0,late\n"
    (bare / "clients.csv").write_text("task,round,client,start_s,finish_s,staleness,outcome\n" + rows)
    (chart,) = report(bare).charts("Timeline of clients")
    assert chart.values("late", "x")[1::4] == pytest.approx([499, 899, 999], abs=0.01)
