"""`Result.open`, its history and model, and `pbbackend evaluate`."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset
from typer.testing import CliRunner

from pbbackend._runfolder.model_file import read_model_info
from pbbackend.cli._parser import app
from pbbackend.errors import ConfigError, DataError, RunError
from pbbackend.federation import Result
from support.federation import said, table

THREE = {"clients.total": 3, "data.size": None}


@pytest.fixture
def arrays(tmp_path):
    x = np.random.default_rng(0).normal(size=(90, 4)).astype(np.float32)
    np.savez(tmp_path / "a.npz", x=x, y=(x[:, 0] > 0).astype(int))
    return THREE | {"data.source": str(tmp_path / "a.npz")}


def evaluate(*words):
    done = CliRunner().invoke(app("evaluate"), ["evaluate", *map(str, words)], catch_exceptions=False)
    return json.loads(done.stdout) if "--json" in words else done.stdout


def by_hand(model, x, y):
    output = model(x).detach()
    return {
        "accuracy": (output.argmax(1) == y).double().mean().item(),
        "loss": nn.functional.cross_entropy(output, y).item(),
    }


def test_an_opened_result_is_the_one_that_the_run_returned(run, tmp_path):
    result = run({"train.eval_every": 2, "data.validation_share": 0.1}, loss=lambda output, target: output.mean())
    assert Result.open(str(result.out)) == result == pickle.loads(pickle.dumps(result))
    assert result.history == table(result.out, "history")
    assert [row["val_loss"] is None for row in result.history] == [True, False, False]
    (result.out / "summary.json").unlink()
    for folder, message in (result.out, "has no result yet"), (tmp_path / "none", "holds no run"):
        with pytest.raises(RunError, match=message):
            Result.open(folder)


def test_the_command_repeats_the_runs_scores_and_scores_all_of_another_file(run, arrays, tmp_path):
    result = run(arrays | {"seed": 4, "data.seed": 9, "train.patience": 1, "train.lr": 2.0, "train.rounds": 20})
    assert result.best_round < result.rounds
    before = {path: path.stat().st_mtime_ns for path in result.out.rglob("*")}
    assert evaluate(result.out, "--json") == {"accuracy": result.accuracy, "loss": result.loss, **result.metrics}
    assert f"{result.loss:.4f}" in evaluate(result.out)

    x, y = torch.randn(7, 4), torch.zeros(7, dtype=torch.int64)
    np.savez(tmp_path / "a.npz", x=x.repeat(9, 1), y=y.repeat(9))
    with pytest.raises(DataError, match="the data has changed"):
        evaluate(result.out)
    other = (tmp_path / "a.npz").rename(tmp_path / "b.npz")
    state = torch.get_rng_state()
    expected = by_hand(Result.open(result.out).load_model(), x, y)
    assert evaluate(result.out, "--data", other, "--json") == pytest.approx(expected)
    assert torch.equal(torch.get_rng_state(), state)
    assert {path: path.stat().st_mtime_ns for path in result.out.rglob("*")} == before
    with pytest.raises(DataError, match=r"shape|4"):
        result.evaluate(TensorDataset(x[:, :3], y))


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.body(x["values"]))


def test_passed_parts_local_tensors_and_samples_that_are_no_arrays(run):
    x, y = torch.randn(60, 4), torch.arange(60) % 2
    data = [({"values": row}, label) for row, label in zip(x, y, strict=True)]
    result = run(THREE | {"model.local": ["head"], "data.validation_share": 0.2}, model=Named, data=data)
    assert result.evaluate() == {"accuracy": result.accuracy, "loss": result.loss, **result.metrics}
    opened = Result.open(result.out)
    for call, missing in (opened.load_model, "model"), (lambda: opened.evaluate(model=Named), "data"):
        with pytest.raises(ConfigError, match=f"got its {missing} from Python"):
            call()
    losses = [by_hand(opened.load_model(Named, client=client), {"values": x}, y)["loss"] for client in range(3)]
    scores = opened.evaluate(data, model=Named, metrics={"rows": lambda output, target: len(target)})
    assert (scores["loss"], scores["loss_max"], scores["rows"]) == pytest.approx((np.mean(losses), max(losses), 60))
    with pytest.raises(ConfigError, match="does not fit the model"):
        opened.load_model(lambda: nn.Linear(1, 1))


def test_a_run_of_the_first_release_is_scored_as_it_was(tmp_path):
    stored = Path(__file__).parents[1] / "released/killed-format-1/fedprox"
    for part in "killed", "unbroken":
        shutil.copytree(stored / part, tmp_path, dirs_exist_ok=True)
    result = Result.open(tmp_path)
    assert result.evaluate() == pytest.approx({"accuracy": result.accuracy, "loss": result.loss})
    assert len(result.history) == result.rounds


def test_weights_are_not_tuned_on_other_held_out_rows_by_default(run, arrays):
    first = run(arrays | {"data.seed": 7})
    settings = arrays | {"model.weights": str(first.out), "train.rounds": 1}
    with pytest.raises(ConfigError, match=r"held out other rows.*set data\.seed = 7"):
        run(settings)
    assert "held out other rows" in said(run(settings | {"data.seed": 8}).out, "WARNING")[0]
    tuned = run(settings | {"data.seed": 7})
    shutil.rmtree(first.out)
    assert (tuned.history[0]["loss"], tuned.evaluate()["loss"]) == (first.loss, tuned.loss)


def test_every_way_to_score_on_trained_rows_is_named(run, tmp_path):
    path = tmp_path / "t.csv"
    path.write_text("site,size,label\n" + "".join(f"{'abc'[at % 3]},{at * 7 % 61}.5,{at // 30}\n" for at in range(60)))
    pooled = THREE | {"data.source": str(path), "data.ignore": ["site"], "train.rounds": 1}

    def warnings(settings):
        return " ".join(said(run(pooled | settings).out, "WARNING"))

    tuned = {"model.weights": str(run(pooled).out)}
    assert not warnings(tuned | {"seed": 2})
    assert "for validation now" in warnings(tuned | {"train.patience": 2})
    assert "same rows, data.label and data.client" in warnings(tuned | {"data.ignore": [], "data.client": "site"})
    on_all = run(pooled | {"data.test": str(path)}).out
    assert "data.test is data.source" in said(on_all, "WARNING")[0]
    with pytest.raises(ConfigError, match=r'held out other rows.*set data\.test = ".*t\.csv"'):
        run(pooled | {"model.weights": str(on_all)})


def write_table(path, rows, *, shift=0, labels=("no", "yes"), colors=("blue", "green", "red")):
    lines = (f"{colors[row % len(colors)]},{row * 7 % 11 + shift + 0.5},{labels[row % len(labels)]}\n" for row in rows)
    path.write_text("color,size,label\n" + "".join(lines))
    return THREE | {"data.source": str(path), "train.rounds": 1}


def test_a_table_is_scored_and_tuned_with_the_encoding_of_the_weights(run, arrays, tmp_path):
    first = run(write_table(tmp_path / "first.csv", range(60)))
    settings = write_table(tmp_path / "b.csv", range(40), shift=5, colors=["red"]) | {"model.weights": str(first.out)}
    write_table(tmp_path / "test.csv", range(9), shift=5, colors=["red", "green"], labels=["yes"])
    tuned = run(settings | {"data.test": str(tmp_path / "test.csv")})
    assert tuned.history[0]["loss"] == evaluate(first.out, "--data", tmp_path / "test.csv", "--json")["loss"]
    assert read_model_info(tuned.out) == read_model_info(first.out)
    assert tuned.evaluate()["loss"] == tuned.loss
    with pytest.raises(ConfigError, match="is standardized otherwise"):
        run(arrays | {"model.weights": str(first.out)})

    write_table(tmp_path / "b.csv", range(60), shift=5, labels=["cat", "dog", "hen", "owl"])
    with pytest.raises(DataError, match="none of the classes no, yes"):
        run(settings)
    body, *_, head = sorted(name.partition(".")[0] for name in first.load_weights())
    with pytest.raises(ConfigError, match="has other classes"):
        run(settings | {"model.fresh": [body]})
    info = read_model_info(run(settings | {"model.fresh": [head]}).out)
    assert (info.class_names, info.x_scaling) == (["cat", "dog", "hen", "owl"], read_model_info(first.out).x_scaling)
