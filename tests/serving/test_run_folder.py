import json
import shutil

import numpy as np
import pytest
import torch
from tritonclient.http import InferenceServerClient, InferInput
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import pbbackend as pb
from pbbackend import data
from pbbackend.federation import Config, Federation
from pbbackend.serving import ModelServer
from pbbackend.serving._run import run_source
from pbbackend.serving.triton._run_model import RunModel
from support.serving import WAIT_S, serving

CONFIG = Config.from_dict(
    {"clients": {"total": 2, "per_round": 2}, "train": {"rounds": 3}, "runtime": {"executor": "inline"}}
)


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    return Federation(CONFIG, out=tmp_path_factory.mktemp("runs") / "first").run()


def test_a_served_run_has_the_loss_and_accuracy_that_training_reported(tmp_path, result):
    digits = data.load("digits", seed=CONFIG.seed, test_share=CONFIG.data.test_share)
    (tmp_path / "first").mkdir()
    for name in "config.json", "summary.json", "model.safetensors":  # It needs no other file.
        shutil.copy(result.out / name, tmp_path / "first")
    samples = InferInput("input", list(digits.test_x.shape), np_to_triton_dtype(digits.test_x.dtype))
    with (
        serving(tmp_path, tmp_path / "first") as host,
        InferenceServerClient(f"127.0.0.1:{host.port}", network_timeout=WAIT_S) as client,
    ):
        outputs = client.get_model_metadata("first")["outputs"]
        scores = client.infer("first", [samples.set_data_from_numpy(digits.test_x)]).as_numpy("output")
    assert outputs == [{"name": "output", "datatype": "FP32", "shape": [-1, 10]}]
    assert np.mean(scores.argmax(1) == digits.test_y) == pytest.approx(result.accuracy)
    loss = torch.nn.functional.cross_entropy(torch.tensor(scores), torch.tensor(digits.test_y))
    assert float(loss) == pytest.approx(result.loss, rel=1e-5)


def test_a_double_model_is_served_in_float64(tmp_path):
    (tmp_path / "wide.py").write_text("import torch\nNet = lambda: torch.nn.Linear(2, 2).double()\n")
    np.savez(tmp_path / "d.npz", x=(x := np.random.default_rng(0).random((20, 2))), y=np.arange(20) % 2)
    overrides = [f"data.source={tmp_path / 'd.npz'}", f"model.name={tmp_path / 'wide.py'}:Net"]
    result = Federation(Config.from_dict(CONFIG.to_dict(), overrides), out=tmp_path / "wide").run()
    source = run_source(result.out)
    assert source.config["input"][0]["data_type"] == "TYPE_FP64"
    served = RunModel(result.out, source.run)
    assert served.describe_output()["dims"] == [-1, 2]
    assert torch.equal(served._predict(torch.tensor(x)), result.load_model()(torch.tensor(x)).float())


def test_a_run_on_a_csv_takes_and_gives_numbers_in_the_files_units(tmp_path):
    x = np.random.default_rng(0).uniform([1000, 0.01], [2000, 0.02], (400, 2))
    y = 500 + x[:, 0] / 10 + 5000 * x[:, 1]
    rows = np.c_[np.arange(400), x, y].astype(np.float32)
    np.savetxt(tmp_path / "t.csv", rows, delimiter=",", header="id,speed,gap,label", comments="")
    overrides = [f"data.source={tmp_path / 't.csv'}", "train.loss=mse", "train.rounds=20", "train.batch_size=10"]
    out = (
        Federation(Config.from_dict(CONFIG.to_dict(), [*overrides, "train.lr=0.02"]), out=tmp_path / "table").run().out
    )
    cells = np.loadtxt(tmp_path / "t.csv", str, delimiter=",", skiprows=1).astype(object)
    with (
        serving(tmp_path, out) as host,
        InferenceServerClient(f"127.0.0.1:{host.port}", network_timeout=WAIT_S) as client,
    ):

        def infer(rows):
            samples = InferInput("input", list(rows.shape), np_to_triton_dtype(rows.dtype))
            return client.infer("table", [samples.set_data_from_numpy(rows)]).as_numpy("output")

        assert client.get_model_metadata("table")["inputs"] == [{"name": "input", "datatype": "FP32", "shape": [-1, 2]}]
        predicted = infer(x.astype(np.float32))
        for form in rows, rows[:, :3], cells, cells[:, :3], cells[:, 1:3]:
            assert np.array_equal(infer(form), predicted)
        with pytest.raises(InferenceServerException, match=r"\[400\] a row has 1 cells.*the 2 features: speed, gap"):
            infer(rows[:, :1])
    assert np.abs(predicted.ravel() - y).mean() < y.std() / 10


def test_a_run_on_a_table_with_text_and_gaps_takes_its_rows_as_the_file_has_them(tmp_path):
    rows = [
        [f"K{at}", ["grün", "rot", ""][at % 3], "" if at % 7 == 0 else f"{at % 5},5", "ab"[at % 3 == 0]]
        for at in range(90)
    ]
    path = tmp_path / "t.csv"
    path.write_text("\n".join(map(";".join, [["id", "colour", "size", "label"], *rows])), "utf-8")
    overrides = [f"data.source={path}", f"data.test={path}", "train.batch_size=5"]
    result = Federation(Config.from_dict(CONFIG.to_dict(), overrides), out=tmp_path / "table").run()
    with (
        serving(tmp_path, result.out) as host,
        InferenceServerClient(f"127.0.0.1:{host.port}", network_timeout=WAIT_S) as client,
    ):

        def infer(cells):
            cells = np.array(cells, object)
            return client.infer("table", [InferInput("input", list(cells.shape), "BYTES").set_data_from_numpy(cells)])

        scores = infer(rows).as_numpy("output")
        assert np.array_equal(infer([row[1:3] for row in rows]).as_numpy("output"), scores)
        with pytest.raises(InferenceServerException, match=r'\[400\] size is "big"'):
            infer([["rot", "big"]])
    loss = torch.nn.functional.cross_entropy(torch.tensor(scores), torch.tensor([int(row[3] == "b") for row in rows]))
    assert float(loss) == pytest.approx(result.loss, rel=1e-5)


def test_a_run_whose_model_came_from_python_is_refused(tmp_path):
    def model():
        return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))

    Federation(CONFIG, out=tmp_path / "run", model=model).run()
    with pytest.raises(pb.ConfigError, match=r"model 'run' .* passed as Federation\(model=...\)"):
        ModelServer(tmp_path).start()


@pytest.mark.parametrize(
    ("summary", "message"),
    [(None, "its run has not ended"), ("{", "damaged"), (json.dumps({"format": 99}), "has format 99")],
)
def test_a_run_folder_that_cannot_be_read_says_why(tmp_path, result, summary, message):
    path = shutil.copytree(result.out, tmp_path / "copy") / "summary.json"
    path.unlink() if summary is None else path.write_text(summary)
    with pytest.raises(pb.ConfigError, match=message):
        ModelServer(path.parent).start()
