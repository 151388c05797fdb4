"""Memory and descriptors."""

import os

import pytest

from pbbackend.federation import _versions
from pbbackend.training import CounterCallback, Event
from support.federation import FINDS_PARTS, ON_STUBS, PARTS, column, write_config

WATCHED = """
    from pbbackend.federation import Config, Federation
    from pbbackend.training import CounterCallback, Event

    def process_tree(pid):
        yield pid
        for thread in os.listdir(f"/proc/{pid}/task"):
            with open(f"/proc/{pid}/task/{thread}/children") as file:
                for child in file.read().split():
                    yield from process_tree(child)

    def measure(context):
        if context.round in (10, 500):
            memory = descriptors = 0
            for pid in process_tree(os.getpid()):
                with open(f"/proc/{pid}/status") as file:
                    memory += sum(int(line.split()[1]) for line in file if line.startswith(("RssAnon", "RssShmem")))
                descriptors += len(os.listdir(f"/proc/{pid}/fd"))
            seen.append([memory / 1000, descriptors])

    for name in sys.argv[1:]:
        seen = []
        watch = CounterCallback(Event.ON_ROUND_END, measure, "watch")
        Federation(Config.load(f"{name}.json"), out=name, callbacks=[watch]).run()
        say(seen)
"""


def test_memory_and_descriptors_grow_with_neither_clients_nor_rounds(box):
    # A copy of this 400 kB model for each client or each round would be 200 MB or more.
    settings = ON_STUBS | {"model.name": f"{PARTS}:Wide", "model.args": {"parameters": 100_000}, "data.size": 10}
    settings |= {"clients.per_round": 2, "train.eval_every": 10, "train.rounds": 500, "clients.total": 10_000}
    write_config(box / "few.json", settings | {"clients.total": 10, "train.rounds": 10})
    write_config(box / "many.json", settings)
    write_config(box / "asynchronous.json", settings | {"strategy.name": "fedasync"})
    program = box.start(WATCHED, "few", "many", "asynchronous", env=FINDS_PARTS, preloaded="torch")
    (few,), (early, late), (early_async, late_async) = program.hear(), program.hear(), program.hear()
    for (before_mb, before_fds), (after_mb, after_fds) in (few, early), (early, late), (early_async, late_async):
        assert after_mb < before_mb + 20
        assert after_fds <= before_fds + 12  # A stub may not have mapped each of the few slots by round 10.


@pytest.mark.timeout(300)
def test_eight_stubs_train_a_100_mb_model_with_64_mb_of_shared_memory(box):
    box.isolate(shm_bytes=64 << 20)
    settings = {"model.name": f"{PARTS}:Wide", "model.args": {"parameters": 25_000_000}, "data.size": 10}
    settings |= {"clients.total": 8, "clients.per_round": 8, "clients.min_reports": 8, "train.rounds": 1}
    write_config(box / "run.json", settings | ON_STUBS | {"runtime.stubs": 8})
    program = box.start(
        """
        from pbbackend.federation import Config, Federation
        weights = Federation(Config.load("run.json"), out="out").run().load_weights()["padding"]
        say([weights.nbytes, bool((weights[:10] != 1).all())])
        """,
        env=FINDS_PARTS,
        preloaded="torch",
    )
    assert program.hear() == [100_000_000, True]
    assert program.finish().stderr == ""
    assert column(box / "out", "history", "reports") == [8]
    assert list(box.shm.iterdir()) == []
    for path in (box / "out").rglob("*.safetensors"):
        path.unlink()


@pytest.mark.parametrize("strategy", ["fedasync", "fedbuff"])
def test_descriptors_do_not_grow_with_the_clients_in_flight_and_the_bits_do_not_depend_on_it(
    run, monkeypatch, strategy
):
    def count(context):
        counts.append(len(os.listdir("/proc/self/fd")))

    settings = {"strategy.name": strategy, "model.args": {"hidden": 2}, "data.size": 4, "train.rounds": 2}
    settings |= {
        "clients.total": 150,
        "clients.per_round": 120,
        "strategy.buffer": 2 if strategy == "fedbuff" else None,
    }
    counts, counting = (
        [],
        [CounterCallback(event, count, event.name) for event in (Event.ON_TRAIN_START, Event.ON_ROUND_END)],
    )
    out = run(settings | {"train.rounds": 1}).out
    result = run(settings, out=out, resume=True, callbacks=counting)
    assert max(counts) - counts[0] < 30
    counts.clear()
    monkeypatch.setattr(_versions, "_IDLE_ARENAS", 1000)
    assert run(settings, callbacks=counting).weights_sha256 == result.weights_sha256
    assert max(counts) - counts[0] > 30
