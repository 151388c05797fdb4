"""A federation inside someone's program: its folder, its log, stopping it, and what it leaves untouched."""

import concurrent.futures
import gc
import hashlib
import json
import os
import random
import threading

import numpy as np
import pytest
import torch
from safetensors import safe_open

import pbbackend as pb
from pbbackend.errors import HubError, RunError
from pbbackend.federation import Config, Federation, Strategy
from pbbackend.testing import Collector
from pbbackend.training import CounterCallback, Event
from support.federation import ALL_FEATURES, ON_STUBS, column, is_running, outcome, said, small_config
from support.federation_parts import Number, Waiter
from support.logs import until

THREE = {"clients.total": 3, "clients.per_round": 3}


def test_a_run_leaves_its_documented_files(run):
    result = run({"checkpoint.every": 1})
    out = result.out
    logs, results = (
        {"run.log", "log.jsonl", "metrics.jsonl"},
        {"model.safetensors", "summary.json", "status.json", "environment.json"},
    )
    tables = {"history.csv", "clients.csv", "labels.safetensors"}
    assert set(os.listdir(out)) == logs | results | tables | {"config.json", "checkpoints"}
    kept = "round-000002.safetensors", "round-000003.safetensors"
    assert set(os.listdir(out / "checkpoints")) == {"identity.json", *kept}
    with safe_open(out / "checkpoints" / kept[-1], "np") as file:
        tree = dict(json.loads(file.get_tensor("tree").tobytes())["dict"])
    assert (tree["format"], tree["round"]) == (2, 3)
    assert Config.load(out / "config.json") == small_config(
        {"checkpoint.every": 1, "strategy.weighting": "samples", "data.partition": "iid"}
    )
    stored = json.loads((out / "summary.json").read_text())
    assert {"metrics": {}, "best_round": None, "epsilon": None} | stored | {"out": out} == vars(result) | {"format": 2}
    assert result.weights_sha256 == hashlib.sha256((out / "model.safetensors").read_bytes()).hexdigest()


def test_the_reported_accuracy_and_loss_are_the_saved_models(run):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(6001, 4, generator=generator)
    y = (x[:, 0] + torch.randn(6001, generator=generator) > 0).long()
    parts = torch.utils.data.TensorDataset(x[:200], y[:200]), torch.utils.data.TensorDataset(x[200:], y[200:])
    result = run(data=parts, model=lambda: torch.nn.Linear(4, 2))
    output = torch.nn.functional.linear(x[200:], **result.load_weights())
    assert result.accuracy == pytest.approx((output.argmax(1) == y[200:]).double().mean().item())
    assert result.loss == pytest.approx(torch.nn.functional.cross_entropy(output, y[200:]).item())


def test_a_run_in_progress_cannot_be_overwritten_or_resumed(run, tmp_path):
    def start_another(context):
        with pytest.raises(RunError, match="already holds a run"):
            run(out=context.out)
        with pytest.raises(pb.Error, match=r"run\.log"):
            run(out=context.out, resume=True)
        refused_in.append(context.round)

    refused_in = []
    result = run(callbacks=[CounterCallback(Event.ON_ROUND_END, start_another, "start_another", 2)])
    assert refused_in == [2]
    assert outcome(result.out) == outcome(run().out)


def test_stop_from_another_thread_ends_a_round_and_the_hosts_hub_has_the_records(tmp_path):
    sink = Collector()
    with pb.LogHub([sink], export=False) as hub, concurrent.futures.ThreadPoolExecutor() as threads:
        federation = Federation(small_config(THREE | ON_STUBS), out=tmp_path, hub=hub, model=Number, client=Waiter)
        running = threads.submit(federation.run)
        try:
            until(lambda: "waiting" in sink.messages or running.done())
        finally:
            federation.stop()
        result = running.result()
        pb.get_logger("host").info("still open")
    assert (result.finished, result.rounds, result.load_weights()["w"]) == (False, 1, 13)
    assert [text for text in sink.messages if text.startswith(("saw 10", "still"))] == ["saw 10.0"] * 3 + ["still open"]
    assert said(tmp_path, "INFO").count("saw 10.0") == 3
    stubs = {record.pid for record in sink.records if record.worker.startswith("stub-")}
    assert stubs
    assert not any(map(is_running, stubs))


def test_stop_ends_a_run_whose_code_hangs_while_stubs_import_it(tmp_path):
    (tmp_path / "stuck.py").write_text(f"open({str(tmp_path / 'began')!r}, 'w')\nimport time\ntime.sleep(600)\n")
    config = small_config(ON_STUBS | {"train.loss": f"{tmp_path}/stuck.py:loss"})
    federation = Federation(config, out=tmp_path / "out")
    with concurrent.futures.ThreadPoolExecutor() as threads:
        running = threads.submit(federation.run)
        try:
            until((tmp_path / "began").exists)
        finally:
            federation.stop()
        with pytest.raises(RunError, match="stopped before its first round"):
            running.result()
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("event", [Event.ON_ROUND_START, Event.ON_ROUND_END])
def test_a_stopped_run_resumes_to_the_same_end(run, tmp_path, event):
    stop = CounterCallback(event, lambda context: federation.stop(), "stop", 3)
    federation = Federation(small_config(ALL_FEATURES["fedbuff"]), out=tmp_path / "out", callbacks=[stop])
    result = federation.run()
    assert (result.finished, result.reason) == (False, "was asked to stop")
    assert column(result.out, "history", "round")[-1] == result.rounds
    run(ALL_FEATURES["fedbuff"], out=result.out, resume=True)
    assert outcome(result.out) == outcome(run(ALL_FEATURES["fedbuff"]).out)


def test_a_closed_hub_is_refused(run):
    with pytest.raises(HubError, match="not open"):
        run(hub=pb.LogHub([]))


def host_state():
    gc.collect()  # Or what earlier tests left might close a descriptor between two looks.
    fresh = []
    thread = threading.Thread(target=lambda: fresh.append(torch.get_num_threads()))
    thread.start()
    thread.join()
    generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    others = dict(os.environ), sorted(os.listdir("/proc/self/fd")), torch.is_grad_enabled()
    return generators, torch.get_num_threads(), fresh, others


def test_the_hosts_threads_generators_and_descriptors_are_as_before(run):
    during = set()

    class RandomStep(Strategy):
        def apply(self, weights, mean_delta):
            during.add(torch.get_num_threads())
            weights.add_(mean_delta * torch.rand(()))

    def attempt():
        peek = CounterCallback(Event.ON_ROUND_END, lambda context: (context.model, random.random()), "peek")
        return run(
            ALL_FEATURES["fedadam"] | {"strategy.name": "fedavg"}, strategy=RandomStep, callbacks=[peek]
        ).weights_sha256

    expected, threads = attempt(), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        with torch.no_grad():
            before = host_state()
            assert attempt() == expected
            assert host_state() == before
    finally:
        torch.set_num_threads(threads)
    assert during == {1}
