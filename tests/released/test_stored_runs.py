"""Run folders as each release wrote them. They are never changed: a new format adds a folder beside them."""

import json
import shutil
from pathlib import Path

import pytest
from tritonclient.http import InferenceServerClient
from typer.testing import CliRunner

from pbbackend.cli._parser import app
from pbbackend.data import load
from pbbackend.federation import Config, Federation, Result
from pbbackend.tracking import read_metrics
from support.federation import curves, logged, said, table
from support.serving import serving


@pytest.fixture(params=sorted(Path(__file__).parent.glob("format-*")), ids=lambda folder: folder.name)
def stored(request, tmp_path):
    """Three rounds of FedBuff, with clients in flight, clients' state, and an image."""
    return shutil.copytree(request.param, tmp_path / "stored")


def command(*arguments):
    result = CliRunner().invoke(app(), list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_it_resumes_to_what_an_unbroken_run_gives(stored, tmp_path):
    before = table(stored, "history")
    config = Config.load(stored / "config.json", ["train.rounds=5"])
    resumed = Federation(config, out=stored, resume=True).run()
    assert [record["message"] for record in logged(stored, "INFO")].count("resuming after round 3") == 1
    assert table(stored, "history")[:3] == before
    # Not to the bit: it was stored with another torch, or on another CPU.
    unbroken = Federation(config, out=tmp_path / "unbroken").run()
    assert (resumed.loss, resumed.virtual_s) == pytest.approx((unbroken.loss, unbroken.virtual_s), rel=1e-4)


def change_settings(stored, changes):
    path = stored / "checkpoints/identity.json"
    identity = json.loads(path.read_text())
    path.write_text(json.dumps(identity | {"settings": identity["settings"] | changes}))


def test_it_resumes_without_the_test_partition_that_an_flsim_config_had_in_vain(stored):
    change_settings(stored, {"clients.test_partition": 0.3})
    config = Config.load(stored / "config.json", ["train.rounds=4", "runtime.executor=inline"])
    assert Federation(config, out=stored, resume=True).run().rounds == 4


@pytest.mark.parametrize("lists_labels", [False, True])
def test_tuning_its_weights_on_a_data_set_that_is_now_split_otherwise_is_named(stored, tmp_path, lists_labels):
    class Digits:
        data = load("digits")
        targets = data.test_y if lists_labels else None

        def __len__(self):
            return len(self.data.test_y)

        def __getitem__(self, row):
            return self.data.test_x[row] / 16, self.data.test_y[row]

    built = Result.open(stored).load_model()
    change_settings(stored, {"data.source": "own:Digits"})
    overrides = ["data.source=own:Digits", "data.partition=iid", f"model.weights={stored}", "train.rounds=1"]
    config = Config.load(stored / "config.json", [*overrides, "runtime.executor=inline", "runtime.engine=reference"])
    out = Federation(config, out=tmp_path / "tuned", data=Digits, model=lambda hidden: built).run().out
    assert any("held out now" in message for message in said(out, "WARNING")) != lists_labels


def test_its_log_and_its_metrics_are_read_whole(stored):
    assert command("logs", stored) == (stored / "run.log").read_text()
    accuracy = [(row["round"], pytest.approx(row["accuracy"])) for row in table(stored, "history")]
    points = list(read_metrics(stored / "metrics.jsonl"))
    assert [(point.step, point.value) for point in points if point.tag == "server/accuracy"] == accuracy
    command("replay", stored, "--tensorboard")
    assert curves(stored)["server", "server/accuracy"] == accuracy


def test_it_is_reported_and_served(stored):
    command("report", stored)
    page = (stored / "report.html").read_text()
    assert f"{json.loads((stored / 'summary.json').read_text())['accuracy']:.1%}" in page
    assert "data:image/png" in page
    with serving(stored.parent, stored) as host, InferenceServerClient(f"127.0.0.1:{host.port}") as client:
        assert client.get_model_metadata("stored")["outputs"][0]["shape"] == [-1, 10]
