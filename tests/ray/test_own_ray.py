"""With no address, a run starts a Ray of its own."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from raybench.machines import Network

from support.clusters import ISOLATED, needs_isolation, ours
from support.federation import Runs, logged, write_config
from support.logs import until

pytestmark = pytest.mark.timeout(240)

HOST = """
import json, os, signal, sys, threading
from pathlib import Path
from torch import nn
import pbbackend as pb
from pbbackend.federation import Config, Federation
from pbbackend.training import CounterCallback, Event

def net():
    pb.get_logger("host").info("home is %s", Path.home())
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))

def state():
    return [dict(os.environ), str(signal.getsignal(signal.SIGTERM)), str(sys.excepthook)]

def descendants(pid):
    children = [child for file in Path(f"/proc/{pid}/task").glob("*/children") for child in file.read_text().split()]
    return children + [each for child in children for each in descendants(child)]

def pause(context):
    print(flush=True)
    input()

if __name__ == "__main__":
    before = state()
    callbacks = [CounterCallback(Event.ON_TRAIN_END, pause, "pause")]
    config = Config.load("run.json")
    federation = Federation(config, out="out", model=net, loss=nn.CrossEntropyLoss(), callbacks=callbacks)
    (thread := threading.Thread(target=federation.run)).start()
    thread.join()
    print(json.dumps({"unchanged": state() == before, "ray": "ray" in sys.modules, "left": descendants(os.getpid())}))
"""


def net():
    from torch import nn

    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))


def uv_run(folder):
    """The start of a command that Ray takes for `uv run`, since it goes by the command lines of its ancestors.

    Ray's support for uv rejects the option, so if that support is on, the run fails before anything is uploaded.
    """
    (folder / "uv").symlink_to(shutil.which("bash"))
    (folder / "run").write_text('"${@:2}"; exit')
    return [folder / "uv", "run", "--offline=1"]


def listening(machine):
    rows = [line.split() for name in ("tcp", "tcp6") for line in machine.network_table(name).splitlines()[1:]]
    return {row[1].partition(":")[0] for row in rows if row[3] == "0A"}


def neighbours(machine):
    """Its ARP table. Any packet for another machine, or for the gateway, leaves an entry there."""
    return machine.network_table("arp").splitlines()[1:]


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    (folder / "host.py").write_text(HOST)
    write_config(folder / "run.json", {"runtime.executor": "ray", "runtime.stubs": 2})
    with Network(isolated=ISOLATED) as network:
        machine = network.add_machine()
        if ISOLATED:  # The run must set all of this itself. If it does not, nothing can leave the test's network.
            Path(machine.environment["HOME"], "ray_bootstrap_config.yaml").unlink()
            for name in "RAY_USAGE_STATS_ENABLED", "RAY_AUTH_MODE", "RAY_AUTH_TOKEN":
                del machine.environment[name]
        env = {"RAY_ADDRESS": "127.0.0.1:9"}
        with machine.start(
            [*uv_run(folder), sys.executable, "host.py"], cwd=folder, env=env, stdin=-1, stdout=-1, text=True
        ) as host:
            assert host.stdout.readline() == "\n"
            seen = {"listening": listening(machine)} if ISOLATED else {}
            seen |= json.loads(host.communicate("\n")[0])
        yield machine, folder / "out", seen


def test_under_uv_run_it_gives_the_bits_of_a_local_run_and_users_code_keeps_its_home(own, tmp_path):
    machine, out, _ = own
    assert json.loads((out / "summary.json").read_text())["weights_sha256"] == Runs(tmp_path)(model=net).weights_sha256
    homes = {record["message"] for record in logged(out, "INFO") if record["logger"] == "host"}
    assert homes == {f"home is {machine.environment['HOME']}"}
    assert logged(out, "WARNING") == []


def test_it_leaves_the_host_as_it_was_and_nothing_behind(own):
    machine, _, seen = own
    assert (seen["unchanged"], seen["ray"], seen["left"]) == (True, False, [])
    assert ours(machine) == []


@needs_isolation
def test_it_listens_only_on_loopback_and_contacts_no_other_machine(own):
    machine, _, seen = own
    loopback = {"0100007F", "0000000000000000FFFF00000100007F", "00000000000000000000000001000000"}
    assert set() < seen["listening"] <= loopback
    assert neighbours(machine) == []

    # The check can fail: this address is in the test's own network, and nobody has it.
    send_packet = "import socket; socket.socket(type=socket.SOCK_DGRAM).sendto(b'', ('10.77.0.254', 9))"
    machine.run([sys.executable, "-c", send_packet])
    until(lambda: neighbours(machine))
