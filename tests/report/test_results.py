"""Sweeps, costs, users' scalars, the spread over clients, and saving a chart."""

import numpy as np
import pytest

import pbbackend as pb
from pbbackend._runfolder.status import State, Status, write_status
from pbbackend._runfolder.summary import Summary, write_summary
from pbbackend._runfolder.sweep import Grid, Setting, write_grid
from pbbackend.tracking import TBWriter
from pbbackend.training import Callback, Client
from support.federation import column, table

HEADING = "round,wall_s,virtual_s,accuracy,loss,train_loss,reports,failed,version,epsilon\n"


def numbers(rows, heading):
    return [float(row[heading]) for row in rows]


def write_run(folder, accuracies, *, val_loss=1.0, state=State.FINISHED):
    (folder / "checkpoints").mkdir(parents=True)
    rows = (f"{round},1,{round},{value},,,1,0,1,{round**0.5}\n" for round, value in enumerate(accuracies, 1))
    (folder / "history.csv").write_text(HEADING + "".join(rows))
    rest = {"loss": 1, "weights_sha256": "", "virtual_s": 1, "wall_s": 1, "finished": True, "reason": "ended"}
    write_summary(folder, Summary(rounds=1, accuracy=accuracies[-1], metrics={"val_loss": val_loss}, **rest))
    write_status(folder, Status(state, "it broke" if state is State.FAILED else "ended"))


def test_a_sweep_has_a_table_and_a_mean_and_a_band_for_each_setting(report, tmp_path):
    folder = tmp_path / "rates"
    settings = [Setting(values=[rate], runs=[f"{rate}-{seed}" for seed in "abc"]) for rate in ("1", "2", "3")]
    write_run(folder / "1-a", [0.1, 0.5])
    write_run(folder / "1-b", [0.2, 0.6, 0.7])
    write_run(folder / "1-c", [0.3, 0.4, 0.3])
    write_run(folder / "2-a", [0.9], val_loss=0.1, state=State.FAILED)  # Its summary is from before a resume.
    write_run(folder / "2-b", [0.8, 0.9], val_loss=0.1)
    write_grid(folder, Grid(keys=["train.lr"], seeds=[1, 2, 3], settings=settings, select_by="loss", common={}))
    page = report(folder)

    assert [row[:3] for row in page.rows("sweeps")[1:]] == [
        ["train.lr=1 selected", "3", "50.0% ± 20.0%"],
        ["train.lr=2", "1 of 3", "90.0%"],
        ["train.lr=3", "0 of 3", "\N{EN DASH}"],
    ]
    assert page.texts("sweeps", ".//li")[:2] == ["failed 2-a", "not begun 2-c"]
    assert page.texts("problems", ".//pre") == ["it broke"]
    (chart,) = page.charts("Test accuracy by round")
    assert np.round([chart.curve(0), chart.curve(1)], 3).tolist() == [[[1, 2], [0.2, 0.5]], [[1, 2], [0.8, 0.9]]]
    heights = chart.pixels("run-0")[:, 1]
    band = chart.group("band-0").find(".//{*}path").get("d").split()[2::3]
    assert np.ptp(np.array(band, float)) / np.ptp(heights) == pytest.approx((0.6 - 0.1) / 0.3, abs=1e-3)
    assert chart.group("band-1") is None

    (rows,) = page.saved("test-accuracy-by-epsilon.csv")
    assert [(row["run"], row["seeds"]) for row in rows] == [("train.lr=1", "3")] * 2 + [("train.lr=2", "1")] * 2
    found = [numbers(rows[:2], name) for name in ("epsilon", "accuracy", "std")]
    assert np.allclose(found, [[1, 2**0.5], [0.2, 0.5], [0.1, 0.1]])
    assert page.charts("Test accuracy by epsilon")[0].curve(0)[0] == pytest.approx([1, 2**0.5], abs=1e-3)
    (saved,) = page.saved("test-accuracy-by-round.svg")
    assert saved.curve(0) == chart.curve(0)
    assert [each.text for each in saved.root.findall("{*}text")] == [
        "Test accuracy by round",
        "train.lr=1",
        "train.lr=2",
    ]
    assert [row["selected"] for row in page.saved("sweep.csv")[0]] == ["1", "0", "0"]
    with pytest.raises(pb.Error, match=r"must end in \.html"):
        report(folder, out=folder / "sweep.json")


class Tracking(Client):
    def train(self, reg=None):
        super().train(reg)
        TBWriter().add_scalar("id", self.client_id * self.round, self.round)


class Adding(Callback):
    def on_round_end(self, context):
        context.metrics["twice"] = 2 * context.round
        TBWriter().add_scalar("<b>$x", -context.round, 10 * context.round)


def test_a_run_shows_its_best_model_costs_scalars_and_clients_by_name(run, report, tmp_path):
    sites = "<i>$\\frac{$猫", "=1+1", "north"
    rows = (f"{sites[row % 3]},{row * 7 % 11}.5,{'ab'[row % 2]}\n" for row in range(90))
    (tmp_path / "sites.csv").write_text("site,size,label\n" + "".join(rows), encoding="utf-8")
    settings = {"data.source": str(tmp_path / "sites.csv"), "data.client": "site", "data.size": None, "train.lr": 1.0}
    settings |= {"clients.total": 3, "clients.do_test": True, "data.validation_share": 0.2, "train.eval_every": 2}
    result = run(settings | {"compression.name": "topk"}, client=Tracking, callbacks=[Adding()])
    page, history = report(result.out), result.history
    assert f"{result.accuracy:.1%} test accuracy after round {result.best_round}, the best on" in page.text("runs")
    assert "the enginereference" in page.text("settings")
    losses = page.charts("Validation loss by round")[0].curve(0)[1]
    assert losses == pytest.approx([row["val_loss"] for row in history[1:]], abs=1e-3)

    up, down = (np.cumsum(column(result.out, "history", name))[1:] for name in ("bytes_up", "bytes_down"))
    assert numbers(*page.saved("test-accuracy-by-bytes-uploaded.csv"), "bytes_up") == up.tolist()
    assert numbers(*page.saved("test-accuracy-by-bytes-sent-both-ways.csv"), "bytes_both") == (up + down).tolist()

    titles = ["twice by round", "id over clients, by step", "<b>$x by step"]
    assert sorted(page.texts("scalars", ".//figcaption")) == sorted(titles)
    curves = [np.round(page.charts(title)[0].curve(0), 2).tolist() for title in titles]
    assert curves == [[[1, 2, 3], [2, 4, 6]], [[1, 2, 3], [1, 2, 3]], [[10, 20, 30], [-1, -2, -3]]]
    assert numbers(*page.saved("id-over-clients-by-step.csv"), "highest_client") == [2, 4, 6]

    (spread,) = page.saved("accuracy-on-own-test-split-over-clients-by-round.csv")
    assert numbers(spread, "lowest_client") == [row["client_accuracy_min"] for row in history]
    last = {sites[row["client"]]: row["accuracy"] for row in table(result.out, "clients")}
    (chart,), (rows,) = page.charts("Accuracy by client"), page.saved("accuracy-by-client.csv")
    assert [last[name] for name in chart.labels("y")] == numbers(rows, "accuracy") == sorted(last.values())
    assert {row["client"] for row in rows} == {sites[0], "'=1+1", "north"}
    for title, axis in ("Timeline of clients", "y"), ("Label mix", "x"):
        assert sorted(page.charts(title)[0].labels(axis)) == list(sites)
    assert len(page.saved("timeline-of-clients.csv")[0]) == 9
    assert [list(row) for row in page.saved("label-mix.csv")[0]] == [["client", "a", "b"]] * 3
