"""Clusters that are not there, or that go away."""

import contextlib
import sys

import pytest
from raybench.machines import Network

from pbbackend.errors import ConfigError
from support.clusters import ISOLATED, Parent, Site, needs_isolation
from support.federation import logged, small_config

pytestmark = pytest.mark.timeout(240)


@pytest.fixture
def network():
    with Network(isolated=ISOLATED) as network:
        yield network


@pytest.mark.parametrize("address", ["ray://head:10001", "head", ":6379", "head:70000", "head:port"])
def test_an_address_of_another_form_is_refused_with_an_example(address):
    with pytest.raises(ConfigError, match=r'runtime\.address is .* such as "10\.0\.0\.1:6379"'):
        small_config({"runtime.address": address})


LISTEN = """
import socket, sys
server = socket.create_server(("127.0.0.1", 0))
print(server.getsockname()[1], flush=True)
if sys.argv[1] == "refuses":
    server.shutdown(socket.SHUT_RD)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def unanswered(tmp_path_factory):
    """Runs that find no Ray, each with its address. They mostly wait, so they are started together."""
    folder, runs = tmp_path_factory.mktemp("unanswered"), {}
    with Network(isolated=ISOLATED) as network, contextlib.ExitStack() as servers:
        machine = network.add_machine()
        for manner in "refuses", "is silent":
            server = machine.start([sys.executable, "-c", LISTEN, manner], stdin=-1, stdout=-1, text=True)
            address = f"127.0.0.1:{servers.enter_context(server).stdout.readline().strip()}"
            runs[manner] = address, Parent(machine, {"runtime.address": address, "runtime.wait_s": 1}, folder / manner)
        if ISOLATED:
            runs["auto"] = "auto", Parent(machine, {"runtime.address": "auto"}, folder / "auto")
        for _, parent in runs.values():
            parent.process.wait()
    return runs


@pytest.mark.parametrize(
    ("manner", "message"),
    [
        ("refuses", "did not answer within 1 s (Connection refused)"),
        ("is silent", "did not let the run join within 11 s: check that it is Ray's head"),
    ],
)
def test_an_address_that_does_not_answer_is_an_error_that_names_it(unanswered, manner, message):
    address, parent = unanswered[manner]
    errors = parent.finish(1)
    assert f"Ray at {address} {message}" in errors.splitlines()[-1]
    assert "restarting" not in errors
    assert not parent.out.exists()


@needs_isolation  # Otherwise it would find any Ray on this machine.
def test_auto_on_a_machine_without_ray_says_what_to_do(unanswered):
    _, parent = unanswered["auto"]
    assert "no Ray answers on this machine: run `ray start` here" in parent.finish(1)


def test_a_cluster_with_no_cpus_says_so_and_a_lost_head_ends_the_run_with_its_checkpoint(network, project, tmp_path):
    site = Site(network, project, head_cpus=0)
    parent = site.start({"runtime.wait_s": 1}, tmp_path / "none")
    assert "Ray has had no node with free CPUs for 1 s" in parent.finish(1)

    node = site.add_node()
    site.hold(3)
    settings = {"model.name": f"{project}/app.py:Net", "clients.callbacks": [f"{project}/app.py:FollowsSigns"]}
    settings |= {"runtime.files": [str(project)], "checkpoint.every": 1, "runtime.wait_s": 15}
    parent = site.start(settings, tmp_path / "out")
    parent.until(lambda: site.is_held(3, node))
    site.cluster.kill_ray_on(site.cluster.head)
    assert f"Ray at {site.cluster.address} has not answered for 15 s" in parent.finish(1)
    assert [path.name for path in sorted((parent.out / "checkpoints").glob("round-*"))][-1].startswith("round-000002")
    assert logged(parent.out, "WARNING")[-1]["message"].startswith("the run failed")
