"""W&B's own settings: its mode, its login and its sweeps. Its server's address is a closed port on loopback."""

import socket

import pytest

import pbbackend as pb
from pbbackend.tracking import MetricsSink, TBWriter, WandBReceiver
from support.tracking import WandBRun

pytestmark = pytest.mark.timeout(300)

SWEEP = {"WANDB_SWEEP_ID": "sweep1", "WANDB_RUN_ID": "trial1", "WANDB_PROJECT": "swept"}


@pytest.fixture(autouse=True)
def _no_mode_and_no_key(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    for name in "WANDB_MODE", "WANDB_API_KEY":
        monkeypatch.delenv(name, raising=False)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://me:zq7-jx9@127.0.0.1:{closed.getsockname()[1]}")
        yield


def send(path, log):
    with pb.LogHub([MetricsSink(path, [WandBReceiver("tests")]), log]) as hub:
        TBWriter().add_scalar("loss", 0.5, 1)
        hub.close(timeout_s=None)


def test_the_mode_of_wandb_offline_is_used_and_a_sweep_gets_the_run_for_its_trial(path, log, tmp_path, monkeypatch):
    (tmp_path / "wandb").mkdir()
    (tmp_path / "wandb/settings").write_text("[default]\nmode = offline\n")
    for name, value in SWEEP.items():
        monkeypatch.setenv(name, value)
    send(path, log)
    run = WandBRun(path.parent)
    assert (run.ids, run.sweeps, run.series()) == (["trial1"], {"sweep1"}, {("server", "loss"): [(1, 0.5)]})
    assert log.messages == []
    assert [file for file in path.parent.rglob("*") if file.is_file() and b"zq7" in file.read_bytes()] == []


def test_in_a_sweep_the_hosts_own_run_is_left_alone_and_its_settings_are_used(box):
    assert box.ask(f"""
        os.environ.update({SWEEP!r})
        import wandb
        from pbbackend.tracking import MetricsSink, TBWriter, WandBReceiver
        wandb.setup(wandb.Settings(mode="offline", silent=True))
        with wandb.init() as trial:
            with pb.LogHub([MetricsSink("run/metrics.jsonl", [WandBReceiver("tests")])]) as hub:
                TBWriter().add_scalar("loss", 0.5, 1)
                hub.close(timeout_s=None)
            trial.log({{"score": 1}}, step=0)
            say(wandb.run is trial)
    """)
    ours, hosts = WandBRun(box / "run"), WandBRun(box.folder)
    assert (ours.series(), ours.sweeps) == ({("server", "loss"): [(1, 0.5)]}, {""})
    assert (hosts.ids, [row["score"] for row in hosts.rows]) == (["trial1"], [1])
    assert ours.ids != hosts.ids


def test_with_no_key_there_is_a_warning_and_no_prompt(path, log, capfd):
    send(path, log)
    assert [("wandb login" in message, "zq7" in message) for message in log.messages] == [(True, False)]
    assert capfd.readouterr() == ("", "")
