"""The same bits at any number of stubs, after a crash, and after a resume."""

import concurrent.futures
import json
import signal
from collections import defaultdict

import pytest
import torch

from pbbackend.errors import ConfigError, RunError
from pbbackend.federation import Strategy
from pbbackend.training import CounterCallback, Event
from support.federation import ALL_FEATURES, FINDS_PARTS, ON_STUBS, curves, logged, outcome, said, table, write_config

TRACKED = {"tracking.tensorboard": True}


class Interrupted(Exception):
    pass


def interrupt(round):
    def act(context):
        if context.round == round:
            raise Interrupted

    return CounterCallback(Event.ON_ROUND_END, act, "interrupt")


@pytest.fixture
def interrupted_run(run, tmp_path):
    """Runs until round 5 has ended, which is after the checkpoints of rounds 2 and 4."""

    def interrupted_run(settings, **given):
        with pytest.raises(Interrupted):
            run(settings, out=tmp_path / "broken", callbacks=[interrupt(5)], **given)
        return tmp_path / "broken"

    return interrupted_run


@pytest.mark.parametrize(("strategy", "stubs"), [("fedasync", 1), ("fedbuff", 2), ("scaffold", 4)])
def test_stubs_that_delay_and_die_give_what_inline_gives(run, tmp_path, monkeypatch, strategy, stubs):
    inline = run(ALL_FEATURES[strategy] | TRACKED).out
    monkeypatch.setenv("FAULTS_FOLDER", str(tmp_path))
    out = run(ALL_FEATURES[strategy] | TRACKED | ON_STUBS | {"runtime.stubs": stubs}).out
    assert outcome(out) == outcome(inline)
    assert sum(text.startswith("trying client") for text in said(out, "WARNING")) == 1

    # The attempt that died left its points in the metrics file, and none on a curve.
    assert "before dying" in (out / "metrics.jsonl").read_text()
    assert curves(out) == curves(inline)

    processes = defaultdict(set)
    for record in logged(out, "INFO"):
        if record["message"].startswith("trained"):
            processes[record["fields"]["client"]].add(record["pid"])
    assert max(map(len, processes.values())) > 1
    used = [row["client"] for row in table(out, "clients") if row["outcome"] == "used"]
    for client in set(used):
        assert curves(out)[f"client-{client}", "visits"] == [(n, n) for n in range(1, used.count(client) + 1)]


KILLED_TWICE = """
    import safetensors.torch
    from pbbackend.federation import Config, Federation, _rounds

    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    def in_round_4(finish=_rounds.Rounds._finish):
        def finish_and_die(self, task, completion, totals):
            task = finish(self, task, completion, totals)
            if totals.round == 4 and totals.reports == 2:
                die()
            return task
        _rounds.Rounds._finish = finish_and_die
        Federation(Config.load("run.json"), out="out").run()

    def while_saving_round_6(save=safetensors.torch.save_file):
        def save_half(tensors, path, metadata):
            save(tensors, path, metadata)
            if "round-000006" in str(path):
                os.truncate(path, os.path.getsize(path) // 2)
                die()
        safetensors.torch.save_file = save_half
        to_the_end()

    def to_the_end():
        Federation(Config.load("out/config.json", ["runtime.executor=inline"]), out="out", resume=True).run()

    globals()[sys.argv[1]]()
"""


@pytest.mark.parametrize("strategy", ["scaffold", "fedbuff"])
def test_a_run_killed_mid_round_and_mid_save_ends_as_an_unbroken_one(run, box, strategy):
    box.isolate()
    write_config(box / "run.json", ALL_FEATURES[strategy] | TRACKED | ON_STUBS)
    for stage, status in ("in_round_4", -signal.SIGKILL), ("while_saving_round_6", -signal.SIGKILL), ("to_the_end", 0):
        box.start(KILLED_TWICE, stage, env=FINDS_PARTS, preloaded="torch").finish(status)

    unbroken, out = run(ALL_FEATURES[strategy] | TRACKED).out, box / "out"
    assert outcome(out) == outcome(unbroken)
    assert [text for text in said(out, "INFO") if "resuming" in text] == [f"resuming after round {n}" for n in (2, 4)]
    times = [row["wall_s"] for row in table(out, "history")]
    assert times == sorted(times)
    assert files(out / "checkpoints") == files(unbroken / "checkpoints")

    found = curves(out)
    assert found == curves(unbroken)
    assert [step for step, _ in found["server", "server/accuracy"]] == [1, 2, 3, 4, 5, 6, 7]
    assert [(step, int(count)) for step, count in found["server", "rounds"]] == [(3, 3), (6, 6)]
    assert all([step for step, _ in curve] == sorted(dict(curve)) for curve in found.values())


def files(folder):
    return sorted(path.relative_to(folder) for path in folder.rglob("*"))


@pytest.mark.parametrize("name", ["fedavgm", "fedyogi", "fedprox", "fedasync"])
def test_a_strategys_state_survives_a_resume(run, interrupted_run, name):
    settings = ALL_FEATURES["scaffold"] | {"strategy.name": name}
    assert outcome(run(settings, out=interrupted_run(settings), resume=True).out) == outcome(run(settings).out)


class RandomStep(Strategy):
    """Draws noise, counts in a defaultdict, and steps through the tensor that it was shown at the start."""

    def start(self, weights, config):
        self.step_with, self.seen, self.scale = lambda step: weights.add_(step), defaultdict(int), torch.rand(())

    def weight(self, update):
        self.seen[update.client_id] += 1
        return self.seen[update.client_id] + torch.rand(()).item()

    def apply(self, weights, mean_delta):
        self.step_with(mean_delta + 0.01 * self.scale * torch.randn_like(weights))


def test_a_strategy_that_draws_at_random_repeats_and_resumes(run, interrupted_run):
    settings = {"clients.total": 30, "train.rounds": 7, "checkpoint.every": 2}
    resumed = run(settings, out=interrupted_run(settings, strategy=RandomStep), resume=True, strategy=RandomStep)
    assert outcome(resumed.out) == outcome(run(settings, strategy=RandomStep).out)
    assert not any("do not hold" in text for text in said(resumed.out, "WARNING"))


def test_a_resume_names_strategy_state_that_it_could_not_bring_back(run):
    class Unsaved(Strategy):
        def start(self, weights, config):
            self.config, self.met = config, iter(range(9))

    out = run(strategy=Unsaved).out
    run({"train.rounds": 4}, out=out, resume=True, strategy=Unsaved)
    (warning,) = said(out, "WARNING")
    assert warning.startswith("checkpoints do not hold the strategy's met: override state_dict")


def test_runs_on_two_threads_do_not_disturb_each_other(run, tmp_path):
    with concurrent.futures.ThreadPoolExecutor() as threads:
        results = list(threads.map(lambda name: run(ALL_FEATURES["fedadam"], out=tmp_path / name), "ab"))
    assert {result.weights_sha256 for result in results} == {run(ALL_FEATURES["fedadam"]).weights_sha256}


@pytest.mark.parametrize("strategy", ["scaffold", "fedbuff"])
def test_a_finished_run_can_be_given_more_rounds(run, strategy):
    out = run(ALL_FEATURES[strategy] | {"train.rounds": 3}).out
    assert outcome(run(ALL_FEATURES[strategy], out=out, resume=True).out) == outcome(run(ALL_FEATURES[strategy]).out)


@pytest.mark.parametrize("damaged", [[4], [2, 4]])
def test_a_damaged_checkpoint_is_set_aside_for_an_earlier_one(run, interrupted_run, damaged):
    out = interrupted_run(ALL_FEATURES["scaffold"])
    for round in damaged:
        path = out / "checkpoints" / f"round-{round:06d}.safetensors"
        path.write_bytes(path.read_bytes()[:-100])
    assert outcome(run(ALL_FEATURES["scaffold"], out=out, resume=True).out) == outcome(
        run(ALL_FEATURES["scaffold"]).out
    )
    assert sum("is damaged, and is set aside" in text for text in said(out, "WARNING")) == len(damaged)


@pytest.mark.parametrize(
    ("settings", "given", "message"),
    [
        ({"train.lr": 0.2}, {}, "train.lr was 0.1, and is now 0.2"),
        ({"seed": 5}, {}, "seed was 1, and is now 5"),
        ({"train.rounds": 2}, {}, "train.rounds was 3, and is now 2"),
        ({}, {"strategy": RandomStep}, r'Federation\(strategy=\) was null, and is now "RandomStep"'),
        ({}, {"data": [(torch.ones(1, 8, 8), label % 10) for label in range(200)]}, "the data was"),
    ],
)
def test_a_changed_setting_is_refused_by_key_and_harms_nothing(run, settings, given, message):
    out = run().out
    before = outcome(out), (out / "config.json").read_text()
    with pytest.raises(ConfigError, match=f"cannot resume .*: {message}"):
        run(settings, out=out, resume=True, **given)
    assert (outcome(out), (out / "config.json").read_text()) == before


def test_a_resume_that_cannot_go_ahead_keeps_the_model(run):
    result = run()
    (result.out / "history.csv").write_text("round\n")
    with pytest.raises(RunError, match=r"history\.csv is shorter than it was at the checkpoint"):
        run(out=result.out, resume=True)
    assert result.load_weights()


def test_a_folder_of_another_format_is_refused(run):
    out = run().out
    identity = out / "checkpoints" / "identity.json"
    identity.write_text(json.dumps(json.loads(identity.read_text()) | {"format": 3}))
    with pytest.raises(RunError, match="has format 3, but this pbbackend reads formats 1 to 2"):
        run(out=out, resume=True)


def test_a_resume_starts_a_run_that_has_not_begun(run, tmp_path):
    first = run(out=tmp_path / "jobs" / "first", resume=True)
    assert outcome(first.out) == outcome(run().out)
    assert "resuming" not in (first.out / "run.log").read_text()


def test_a_resume_leaves_a_run_without_its_checkpoints_alone(run, tmp_path):
    (tmp_path / "history.csv").write_text("mine")
    with pytest.raises(RunError, match="holds no run to resume"):
        run(out=tmp_path, resume=True)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("history.csv", "mine")]
