import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import pbbackend as pb
from pbbackend.federation import Config, Federation
from pbbackend.serving import LiveModel, load_version
from support import serving_live
from support.logs import until
from support.serving_live import count_arenas, make_model


@pytest.fixture(scope="module")
def pool():
    with pb.StubPool(f"{serving_live.__file__}:Inspector", stubs=2) as pool:
        yield pool


def filled(value):
    return {name: torch.full_like(tensor, value) for name, tensor in make_model().state_dict().items()}


def live_at(version):
    live = LiveModel()
    live.publish(filled(version), version=version)
    return live


def test_under_load_across_50_swaps_every_answer_is_from_one_whole_version(pool):
    live, done, seen = live_at(0), threading.Event(), set()

    def load():
        versions = []
        while not done.is_set():
            version, least, greatest = pool.call("inspect", live.newest())
            assert version == least == greatest
            versions.append(version)
            seen.add(version)
        assert versions == sorted(versions)

    with ThreadPoolExecutor() as threads:
        loads = [threads.submit(load) for _ in range(4)]
        for version in range(1, 51):
            live.publish(filled(version), version=version)
            until(lambda: live.version in seen or any(each.done() for each in loads))
        done.set()
    for each in loads:
        each.result()
    assert seen >= set(range(1, 51))


def test_a_call_keeps_its_version_and_old_ones_are_freed(pool):
    live = live_at(1)
    kept = live.newest()
    in_host, in_stub = count_arenas(), pool.call("arenas")
    for version in range(2, 30):
        live.publish(filled(version), version=version)
        pool.submit("inspect", live.newest()).result()
    assert pool.call("inspect", kept) == (1, 1, 1)
    del kept
    until(lambda: count_arenas() <= in_host)
    assert pool.call("arenas") == in_stub


def test_restarted_stubs_answer_from_the_newest_version(pool):
    live = live_at(1)
    pids = {stub.pid for stub in pool.health().stubs}
    while pids & {stub.pid for stub in pool.health().stubs}:
        until(pool.health)
        for death in [pool.submit("die", live.newest()) for _ in pids]:
            assert isinstance(death.exception(), pb.StubDied)
    live.publish(filled(2), version=2)
    assert pool.call("inspect", live.newest()) == (2, 2, 2)


def test_a_number_that_is_used_again_still_loads():
    model, live = make_model(), live_at(1)
    load_version(model, live.newest())
    live.publish(filled(7), version=1)
    assert (load_version(model, live.newest()), model[0].bias[0]) == (1, 7)


def test_after_a_failed_load_the_previous_version_is_loaded_again():
    model, good, bad = make_model(), live_at(1), LiveModel()
    bad.publish(filled(2) | {"2.bias": torch.zeros(3)}, version=2)
    load_version(model, good.newest())
    with pytest.raises(RuntimeError, match=r"2\.bias"):
        load_version(model, bad.newest())
    assert (load_version(model, good.newest()), model[0].bias[0]) == (1, 1)


def test_misuse_says_what_to_do():
    live = LiveModel()
    assert live.version is None
    with pytest.raises(pb.RunError, match="no version has been published"):
        live.newest()
    with pytest.raises(TypeError, match=r"state_dict\(\)"):
        live.publish(make_model(), version=1)
    with pytest.raises(TypeError, match=r"LiveModel\.newest\(\)"):
        load_version(make_model(), live)


class RecordingLiveModel(LiveModel):
    def __init__(self):
        super().__init__()
        self.all = []

    def publish(self, state_dict, *, version):
        super().publish(state_dict, version=version)
        self.all.append(self.newest())


def small_net():
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10), torch.nn.BatchNorm1d(10))


def train(out, strategy, *, rounds, resume=False):
    settings = {"clients": {"total": 6, "per_round": 3}, "runtime": {"executor": "inline"}}
    config = Config.from_dict(settings | {"strategy": {"name": strategy}, "train": {"rounds": rounds}})
    live = RecordingLiveModel()
    result = Federation(config, out=out, model=small_net, callbacks=[live], resume=resume).run()
    models = [small_net() for _ in live.all]
    versions = list(map(load_version, models, live.all))
    torch.testing.assert_close(models[-1].state_dict(), result.load_weights(), rtol=0, atol=0)
    assert not any(torch.equal(one[1].weight, next[1].weight) for one, next in itertools.pairwise(models))
    return versions


def test_a_federation_publishes_its_first_version_and_each_new_one_and_so_does_its_resume(tmp_path):
    assert train(tmp_path, "fedavg", rounds=2) == [0, 1, 2]
    assert train(tmp_path, "fedavg", rounds=3, resume=True) == [2, 3]


def test_an_asynchronous_federation_publishes_the_versions_within_a_round(tmp_path):
    assert train(tmp_path, "fedasync", rounds=2) == list(range(7))
