"""A head and a worker node, each with its own network interface and /dev/shm. Only the head has the user's files."""

import os
import re
import signal
import subprocess
import sys
from datetime import datetime
from importlib.util import find_spec

import pytest
from raybench.machines import Network, end

from support.clusters import ISOLATED, Site, ours
from support.federation import REFERENCE, Runs, column, curves, line_with, logged, outcome, said, table, write_config
from support.logs import records, until

pytestmark = pytest.mark.timeout(240)


@pytest.fixture(scope="module")
def two_nodes(project):
    with Network(isolated=ISOLATED) as network:
        site = Site(network, project)
        site.add_node()
        yield site


@pytest.fixture
def site(two_nodes):
    two_nodes.clear_signs()
    return two_nodes


@pytest.fixture(scope="module")
def settings(project):
    return {
        "model.name": f"{project}/app.py:Net",
        "clients.class": f"{project}/app.py:StatefulClient",
        "clients.callbacks": [f"{project}/app.py:save_after_each_task"],
        "clients.per_round": 5,
        "clients.dropout": 0.05,
        "data.loading": "dynamic",
        "train.rounds": 6,
        "checkpoint.every": 2,
        "tracking.tensorboard": True,
        "runtime.files": [f"{project}/width.json"],
    }


@pytest.fixture(scope="module")
def plain(settings, project):
    """On the reference engine, a node that joins in the middle of a short round still gets some of its clients."""
    return settings | REFERENCE | {"clients.class": None, "clients.callbacks": [f"{project}/app.py:FollowsSigns"]}


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def scaffold(two_nodes, settings, tmp_path_factory):
    """A run that both nodes work on and in which a stub is killed, and the same run inline."""
    folder, site = tmp_path_factory.mktemp("scaffold"), two_nodes
    site.clear_signs()
    (site.signs / "die").touch()
    hold = site.hold(1)
    parent = site.start(settings | {"strategy.name": "scaffold"}, folder / "ray")
    site.gather(parent, hold, 1, 0, len(site.nodes) - 1)
    parent.finish()
    left = [ours(machine) for machine in (site.nodes[0], site.nodes[-1])]
    return parent.out, Runs(folder)(settings | {"strategy.name": "scaffold"}).out, left


def test_two_nodes_give_the_bits_of_a_local_run_though_a_stub_dies(scaffold):
    out, inline, _ = scaffold
    assert outcome(out) == outcome(inline)
    assert sum(text.startswith("trying client") for text in said(out, "WARNING")) == 1


def test_records_arrive_with_their_node_and_the_users_own_file_and_line(scaffold, project):
    out, app = scaffold[0], project / "app.py"
    nodes = [text.split()[1] for text in said(out, "INFO") if text.endswith("joins the run with 1 stubs")]
    visits = [record for record in logged(out, "INFO") if record["message"].startswith("visit")]
    assert len(set(nodes)) == 2
    assert {record["worker"] for record in visits} == {f"{node}/stub-0" for node in nodes}
    assert {(record["file"], record["line"]) for record in visits} == {(str(app), line_with(app, '"visit %d"'))}
    ran = [row for row in table(out, "clients") if row["outcome"] != "dropped"]
    assert len(visits) == len(ran) + 1

    failure, *_ = (record for record in logged(out, "ERROR") if "a failure on purpose" in record["message"])
    assert (failure["file"], failure["line"]) == (str(app), line_with(app, "a failure on purpose"))
    assert f'File "{app}"' in failure["exception"]
    assert "pbbackend-node-" not in (out / "log.jsonl").read_text()  # The folder with a node's copies.


def test_points_images_and_files_of_clients_reach_the_run_folder(scaffold):
    out, inline, _ = scaffold
    assert curves(out) == curves(inline) != {}
    workers = {point["worker"] for point in records(out / "metrics.jsonl") if point.get("tag") == "visits"}
    assert len(workers) == 2
    assert files_in(out / "metrics.files") == files_in(inline / "metrics.files") != {}
    assert files_in(out / "models") == files_in(inline / "models") != {}


def test_a_run_leaves_nothing_on_its_nodes(scaffold):
    assert scaffold[2] == [[], []]


def test_a_killed_node_costs_a_retry_and_a_node_that_joins_is_used(site, settings, tmp_path):
    settings = settings | {"strategy.name": "fedbuff", "strategy.buffer": 3, "train.rounds": 8}
    to_kill = len(site.nodes) - 1
    first, third, fifth = site.hold(1), site.hold(3, to_kill), site.hold(5, 0)
    parent = site.start(settings, tmp_path / "ray")
    site.gather(parent, first, 1, 0, to_kill)
    parent.until(lambda: site.is_held(3, to_kill))
    # A record does not wait for the end of its task.
    parent.until(lambda: "round=3] held" in (parent.out / "run.log").read_text())
    site.nodes[to_kill].kill()
    third.unlink()
    newcomer = site.add_node()
    parent.until(lambda: (parent.out / "run.log").read_text().count("joins the run") == 3)
    fifth.unlink()
    parent.finish()
    assert (site.signs / f"worked-{newcomer}").exists()
    assert sum("is lost with" in text for text in said(parent.out, "WARNING")) == 1

    inline = Runs(tmp_path)(settings).out
    assert outcome(parent.out) == outcome(inline)
    assert curves(parent.out) == curves(inline)

    (notice,) = (text for text in said(parent.out, "WARNING") if "unfinished tasks" in text)
    node, tasks, since = re.fullmatch(
        r"node (\S+) is lost with (\d) unfinished .* tracked after (\S+)", notice
    ).groups()
    retries = [text for text in said(parent.out, "WARNING") if text.startswith("trying client")]
    assert 0 < len(retries) <= int(tasks)  # A slow client's update may not be due before the run ends.
    assert all(text.endswith(f"because node {node} is lost") for text in retries)
    last = [record for record in logged(parent.out, "INFO") if record["worker"] == f"{node}/stub-0"][-1]
    assert last["message"] == "held"
    assert datetime.fromisoformat(last["time"]) <= datetime.fromisoformat(since)


def test_a_killed_parent_resumes_to_the_same_bits_and_its_nodes_are_cleared(site, settings, project, tmp_path):
    settings = settings | {"strategy.name": f"{project}/app.py:Halving"}
    worker = len(site.nodes) - 1
    first, _ = site.hold(1), site.hold(4)
    parent = site.start(settings, tmp_path / "ray")
    site.gather(parent, first, 1, 0, worker)
    parent.until(lambda: site.is_held(4, 0) and site.is_held(4, worker))
    end(parent.process)
    assert ours(site.nodes[worker])
    site.clear_signs()

    hold = site.hold(3)
    parent = site.start(settings, tmp_path / "ray", "--resume")
    site.gather(parent, hold, 3, 0, worker)  # So the dead run has given up its CPUs.
    parent.finish()
    assert outcome(parent.out) == outcome(Runs(tmp_path)(settings | {"clients.callbacks": []}).out)
    assert "resuming after round 2" in said(parent.out, "INFO")
    until(lambda: not ours(site.nodes[worker]))


def test_a_model_that_no_node_can_build_is_one_line_with_its_file_and_line(site, project, tmp_path):
    app = project / "app.py"
    parent = site.start({"model.name": f"{app}:Unbuildable"}, tmp_path / "ray")
    last = parent.finish(1).splitlines()[-1]
    assert f"ValueError: cannot be built ({app}:{line_with(app, 'cannot be built')})" in last
    assert not parent.out.exists()
    assert ours(site.nodes[0]) == []


METRICS = '{"median_score": lambda output, target: output.gather(1, target[:, None]).median()}'
WITH_METRICS = f"""
import sys
from pbbackend.federation import Config, Federation
Federation(Config.load(sys.argv[1]), out=sys.argv[2], metrics={METRICS}).run()
"""


def test_lazy_data_frozen_and_local_tensors_compression_and_metrics_give_the_bits_of_a_local_run(
    site, plain, project, tmp_path
):
    settings = plain | {"data.source": f"{project}/app.py:Noisy", "data.loading": "static", "train.rounds": 3}
    settings |= {"model.name": f"{project}/app.py:Personal", "model.local": ["head.*"], "clients.do_test": True}
    settings |= {"strategy.name": "median", "compression.name": "topk", "compression.share": 0.2}
    hold = site.hold(1)
    parent = site.start(settings, tmp_path / "ray", program=WITH_METRICS)
    site.gather(parent, hold, 1, 0, len(site.nodes) - 1)
    parent.finish()
    local = Runs(tmp_path)(settings | {"clients.callbacks": []}, metrics=eval(METRICS))
    assert outcome(parent.out) == outcome(local.out)
    assert {"median_score", "client_median_score"} <= local.metrics.keys()


def test_stacked_cohorts_cross_as_one_sum_and_give_the_bits_of_a_local_run_though_a_stub_dies(site, plain, tmp_path):
    parameters, worker = 100_000, len(site.nodes) - 1
    settings = plain | {"runtime.engine": "auto", "model.args": {"extra_parameters": parameters}, "train.rounds": 5}
    settings |= {"clients.total": 40, "clients.per_round": 30, "data.size": None, "data.size_range": [4, 25]}
    (site.signs / "die").touch()
    first, fourth, fifth = site.hold(1), site.hold(4), site.hold(5)
    parent = site.start(settings, tmp_path / "ray")
    parent.until(lambda: site.is_held(1, 0) or site.is_held(1, worker))
    parent.until(lambda: (parent.out / "run.log").read_text().count("joins the run") == 2)
    first.unlink()
    parent.until(lambda: site.is_held(4, worker))
    before = site.nodes[worker].traffic()[1]
    fourth.unlink()
    parent.until(lambda: site.is_held(5, worker))
    updates_sent = (site.nodes[worker].traffic()[1] - before) / (4 * parameters)
    fifth.unlink()
    parent.finish()
    assert 1 < updates_sent < 3  # Of about 15 clients. Uneven halves are cut once more.
    assert outcome(parent.out) == outcome(Runs(tmp_path)(settings | {"clients.callbacks": []}).out)
    assert any("the fused engine trains the clients in stacks" in text for text in said(parent.out, "INFO"))
    assert sum(text.startswith("trying client") for text in said(parent.out, "WARNING")) == 1


@pytest.fixture(scope="module")
def private(two_nodes, plain, project, tmp_path_factory):
    """A private run whose worker node cannot build the model, and the same run inline. Flower trains, if installed."""
    folder, site = tmp_path_factory.mktemp("private"), two_nodes
    settings = plain
    if find_spec("flwr") or "CI" in os.environ:
        settings = {key: plain[key] for key in ("model.name", "runtime.files", "clients.per_round")}
        settings |= {"flower.client": f"{project}/flower_app.py:Wanderer", "data.size": None, "train.batch_size": 50}
    settings = settings | {"train.rounds": 2, "privacy.clip": 0.5, "privacy.noise_multiplier": 1.0, "privacy.seed": 1}
    site.clear_signs()
    (site.signs / "verbose").touch()
    (site.signs / f"broken-{len(site.nodes) - 1}").touch()
    hold = site.hold(1)
    parent = site.start(settings, folder / "ray")
    parent.until(lambda: site.is_held(1, 0) and "left out of the run" in (parent.out / "run.log").read_text())
    hold.unlink()
    parent.finish()
    return parent.out, Runs(folder)(settings | {"clients.callbacks": []}).out, ours(site.nodes[-1])


def test_a_node_that_cannot_build_the_model_is_left_out_and_one_may_log_much_while_it_does(private):
    out, _, left = private
    (warning,) = (text for text in said(out, "WARNING") if not text.startswith("privacy.seed is set"))
    assert re.match(r"node \S+ is left out of the run: .*ImportError: no such library here", warning)
    assert column(out, "history", "failed") == [0, 0]
    assert sum(text.startswith("verbose") for text in said(out, "INFO")) == 600
    assert left == []


def test_flower_clients_and_privacy_give_the_bits_of_a_local_run(private):
    out, inline, _ = private
    assert outcome(out) == outcome(inline)
    assert outcome(out)["summary"]["epsilon"] > 0


INTERRUPTED = """
import signal, sys
from pbbackend.federation import Config, Federation
sys.path.append(sys.argv[3])
import losses
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    Federation(Config.load(sys.argv[1]), out=sys.argv[2], loss=lambda *batch: losses.cross_entropy(*batch)).run()
except KeyboardInterrupt:
    print("interrupted")
"""

WHOLE_ROUNDS, MODEL_BYTES, DATA_BYTES = 3, 4_000_000, 40_000 * (64 * 4 + 8)


@pytest.fixture(scope="module")
def interrupted(two_nodes, plain, project, tmp_path_factory):
    """A large run that gets Ctrl-C while both nodes are in a round: its folder, and the bytes that the worker received.

    The program has no file, so its lambda goes by value, and the module that only the lambda uses is copied. The worker
    has a stale copy of another module, which would end the run.
    """
    folder, site = tmp_path_factory.mktemp("interrupted"), two_nodes
    worker, last_round = len(site.nodes) - 1, WHOLE_ROUNDS + 1
    (library := project.with_name("library")).mkdir()
    (library / "losses.py").write_text("from torch.nn.functional import cross_entropy")
    stale = f"mkdir -p '{project}/parts' && echo 'raise SystemExit' > '{project}/parts/layers.py'"
    site.nodes[worker].run(["sh", "-c", stale])
    large = {"data.source": f"{project}/app.py:large_data", "model.args": {"extra_parameters": MODEL_BYTES // 4}}
    large |= {"clients.total": 12, "clients.per_round": 12, "clients.dropout": 0}
    config = write_config(folder / "run.json", plain | large | {"runtime.executor": "ray", "runtime.address": "auto"})

    site.clear_signs()
    before = site.nodes[worker].traffic()[0]
    holds = {round: site.hold(round) for round in range(1, last_round + 1)}
    command = [sys.executable, "-P", "-c", INTERRUPTED, config, folder / "out", library]
    parent = site.cluster.head.start(command, cwd=project, stdout=subprocess.PIPE, text=True, preloaded="torch")
    for round, hold in holds.items():
        until(lambda round=round: site.is_held(round, 0) and site.is_held(round, worker))
        if round != last_round:
            hold.unlink()
    until(lambda: len(table(folder / "out", "history")) == WHOLE_ROUNDS)  # The next round starts before the score.
    os.killpg(parent.pid, signal.SIGINT)
    assert parent.communicate()[0] == "interrupted\n"
    return folder / "out", site.nodes[worker].traffic()[0] - before


def test_ctrl_c_in_a_round_stops_the_nodes_and_a_stale_copy_on_one_is_not_used(two_nodes, interrupted):
    out, _ = interrupted
    until(lambda: not (ours(two_nodes.nodes[0]) or ours(two_nodes.nodes[-1])))
    assert said(out, "INFO").count("held") == 2 * (WHOLE_ROUNDS + 1)
    assert logged(out, "ERROR") == []


def test_auto_finds_the_cluster_and_the_data_and_each_version_cross_the_network_once(two_nodes, interrupted):
    out, received = interrupted
    trained = [record for record in logged(out, "INFO") if record["message"].startswith("trained")]
    assert sum(record["worker"].startswith(two_nodes.nodes[-1].address) for record in trained) >= 2 * WHOLE_ROUNDS
    assert WHOLE_ROUNDS + 1 < (received - DATA_BYTES) / MODEL_BYTES < WHOLE_ROUNDS + 1.5
    assert column(out, "history", "reports") == [12] * WHOLE_ROUNDS


def test_a_wrong_token_is_named_as_the_cause(site, tmp_path, monkeypatch):
    monkeypatch.setitem(site.cluster.head.environment, "RAY_AUTH_TOKEN", "another")
    errors = site.start({}, tmp_path / "out").finish(1)
    assert re.search(f"Ray at {site.cluster.address} cannot be used: (AuthenticationError|.*RAY_AUTH_TOKEN)", errors)
