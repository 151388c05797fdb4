"""W&B's own settings: its mode, its login and its sweeps. Its server is on loopback, and refuses every request."""

import contextlib

import pytest

import pbbackend as pb
from pbbackend.tracking import MetricsSink, TBWriter, WandBReceiver
from support.logs import until
from support.tracking import WandBRun
from support.tracking_server import Proxy

pytestmark = pytest.mark.timeout(300)

SWEEP = {"WANDB_SWEEP_ID": "sweep1", "WANDB_RUN_ID": "trial1", "WANDB_PROJECT": "swept"}


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    """The environment has its address, with a password, but no mode and no key."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    for name in "WANDB_MODE", "WANDB_API_KEY":
        monkeypatch.delenv(name, raising=False)
    with contextlib.closing(Proxy(0)) as server:
        server.outage = 401
        monkeypatch.setenv("WANDB_BASE_URL", server.uri.replace("//", "//me:zq7@/#jx9@"))
        yield server


def test_the_mode_of_wandb_offline_is_used_and_a_sweep_gets_the_run_for_its_trial(path, log, tmp_path, monkeypatch):
    (tmp_path / "wandb").mkdir()
    (tmp_path / "wandb/settings").write_text("[default]\nmode = offline\n")
    for name, value in SWEEP.items():
        monkeypatch.setenv(name, value)
    with pb.LogHub([MetricsSink(path, [WandBReceiver("tests")]), log]) as hub:
        TBWriter().add_scalar("loss", 0.5, 1)
        hub.close(timeout_s=None)
    run = WandBRun(path.parent)
    assert (run.ids, run.sweeps, run.series()) == (["trial1"], {"sweep1"}, {("server", "loss"): [(1, 0.5)]})
    assert log.messages == []


def test_in_a_sweep_the_hosts_own_run_is_left_alone_and_its_settings_are_used(box, server):
    assert box.ask(f"""
        os.environ.update({SWEEP!r}, WANDB_BASE_URL={server.uri!r})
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


def test_there_is_no_prompt_for_a_key_and_the_servers_password_is_in_no_file(path, log, capfd, server, monkeypatch):
    with pb.LogHub([MetricsSink(path, [WandBReceiver("tests")]), log]) as hub:
        TBWriter().add_scalar("loss", 0.5, 1)
        until(lambda: log.messages)
        monkeypatch.setenv("WANDB_API_KEY", "a" * 40)
        hub.close(timeout_s=None)
    [message] = log.messages
    assert "wandb login" in message or "wandb.login(" in message  # W&B's own advice, which differs by version.
    assert "zq7" not in message
    assert capfd.readouterr() == ("", "")
    assert server.refused
    stored = b"".join(file.read_bytes() for file in path.parent.rglob("*") if file.is_file())
    assert (f":{server.server_port}".encode() in stored, b"zq7" in stored) == (True, False)
