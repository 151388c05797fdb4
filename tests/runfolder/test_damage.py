"""After damage to any file, a resume ends as an unbroken run or is refused by the file's name. The model is kept."""

import json
import os
import random
import shutil
import sys
from pathlib import Path

import pytest
import torch

from pbbackend.errors import Error, RunError
from pbbackend.federation import Config, Federation, Strategy
from pbbackend.training import CounterCallback, Event
from support.federation import PARTS, Runs, said, write_config

KILLED = Path(__file__).parents[1] / "released" / "killed-format-1"
SMALL = {"model.args": {"hidden": 2}, "clients.total": 3, "clients.per_round": 2, "checkpoint.every": 1}
SMALL |= {"train.eval_every": 9}
CASES = {
    "scaffold": SMALL | {"strategy.name": "scaffold"},
    "fedbuff": SMALL
    | {"strategy.name": "fedbuff", "strategy.buffer": 3, "clients.callbacks": [f"{PARTS}:count_batches"]},
}


@pytest.fixture
def run(tmp_path):
    return Runs(tmp_path)


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    """The settings, a folder with three of their rounds, and the hash after four."""
    run, settings = Runs(tmp_path_factory.mktemp("case")), CASES[request.param]
    return settings, run(settings).out, run(settings | {"train.rounds": 4}).weights_sha256


def flip(path, rng):
    content = bytearray(path.read_bytes())
    content[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
    path.write_bytes(content)


def cut(path, rng):
    os.truncate(path, rng.randrange(path.stat().st_size))


def empty(path, rng):
    path.write_bytes(b"")


def remove(path, rng):
    path.unlink()


def resume(folder, **given):
    return Federation(Config.load(folder / "config.json", ["train.rounds=4"]), out=folder, resume=True, **given)


def test_any_damage_to_any_file_costs_neither_the_bits_nor_the_model(case, tmp_path):
    _, original, unbroken = case
    rng, endings = random.Random(1), set()
    files = sorted(path.relative_to(original) for path in original.rglob("*") if path.is_file())
    assert len(files) >= 16
    for name in files:
        flips = 5 if name.parts[0] in ("checkpoints", "config.json") else 1
        for damage in *[flip] * flips, rng.choice([cut, empty]), remove:
            folder = shutil.copytree(original, tmp_path / "damaged")
            damage(folder / name, rng)
            model = name.name != "model.safetensors" and (folder / "model.safetensors").read_bytes()
            try:
                assert resume(folder).run().weights_sha256 == unbroken, (name, damage)
                endings.add("fell back" if list(folder.glob("checkpoints/*.damaged")) else "resumed")
            except Error as error:
                message = str(error)
                endings.add("refused")
                assert name.name in message, damage
                assert (folder / "model.safetensors").read_bytes() == model
            shutil.rmtree(folder)
    assert endings == {"resumed", "fell back", "refused"}


def test_no_flipped_bit_in_a_checkpoint_or_the_identity_is_read_as_something_else(case, tmp_path):
    from pbbackend._runfolder import state_files
    from pbbackend._runfolder.checkpoints import read_checkpoint
    from pbbackend._runfolder.settings import read_identity

    folder = shutil.copytree(case[1], tmp_path / "copy")
    checkpoint, rng = folder / "checkpoints" / "round-000003.safetensors", random.Random(2)
    readers = {
        checkpoint: lambda: state_files.dumps(read_checkpoint(checkpoint)),
        folder / "checkpoints" / "identity.json": lambda: read_identity(folder),
    }
    for path, read in readers.items():
        content, expected, refusals = path.read_bytes(), read(), []
        for place in range(rng.randrange(3), len(content), 3):
            path.write_bytes(content[:place] + bytes([content[place] ^ 1 << rng.randrange(8)]) + content[place + 1 :])
            try:
                assert read() == expected, place
            except RunError as error:
                refusals.append(str(error))
        assert len(refusals) > 0.9 * len(content) / 3
        assert all(str(path) in text for text in refusals)


def test_a_resume_that_fell_back_and_is_stopped_or_fails_keeps_the_earlier_model(case, tmp_path):
    def fail(context):
        raise ValueError("on purpose")

    folder = shutil.copytree(case[1], tmp_path / "copy")
    model = (folder / "model.safetensors").read_bytes()
    for path in folder.glob("checkpoints/clients/*"):
        empty(path, None)
    with pytest.raises(ValueError, match="on purpose"):
        resume(folder, callbacks=[CounterCallback(Event.ON_ROUND_START, fail, "fail")]).run()
    assert (folder / "model.safetensors").read_bytes() == model
    assert sum("is set aside, because" in text and "/clients/" in text for text in said(folder, "WARNING")) == 2

    federation = resume(folder, callbacks=[CounterCallback(Event.ON_ROUND_END, lambda _: federation.stop(), "stop")])
    assert federation.run().rounds == 1
    assert (folder / "models" / "before-resume-1.safetensors").read_bytes() == model
    assert resume(folder).run().weights_sha256 == case[2]
    assert len(list(folder.glob("models/*"))) == 1


def test_a_state_file_that_changes_during_the_run_ends_it_by_name(run):
    def swap(context):
        first, *others = sorted(context.out.glob("checkpoints/clients/*"))
        for path in others:
            shutil.copy(first, path)

    with pytest.raises(RunError, match=r"clients/\d+\.safetensors is damaged: it does not match its checksum"):
        run(CASES["scaffold"], callbacks=[CounterCallback(Event.ON_ROUND_END, swap, "swap")])


def test_a_released_folder_with_a_cut_state_file_falls_back(tmp_path):
    folder = shutil.copytree(KILLED / "scaffold" / "killed", tmp_path / "run")
    for path in folder.glob("checkpoints/clients/*"):
        os.truncate(path, 100)
    config = Config.load(folder / "config.json", ["runtime.executor=inline"])
    resumed = Federation(config, out=folder, resume=True).run()
    assert "resuming after round 0" in said(folder, "INFO")
    config = Config.load(folder / "config.json", ["runtime.executor=inline"])
    assert config.runtime.engine == "reference"
    assert resumed.weights_sha256 == Federation(config, out=tmp_path / "unbroken").run().weights_sha256


@pytest.mark.parametrize("keep", [1, 3])
def test_state_files_are_kept_exactly_while_a_checkpoint_names_them_also_across_a_resume(run, tmp_path, keep):
    from pbbackend._runfolder.checkpoints import checkpoint_paths, read_checkpoint

    def check(context):
        ledgers = [read_checkpoint(path)["ledger"] for path in checkpoint_paths(context.out)]
        named = {task for ledger in ledgers for task in ledger["state_tasks"].tolist()} - {0}
        assert {int(path.stem) for path in context.out.glob("checkpoints/clients/*")} == named
        counts.append(len(ledgers))

    counts, settings = [], CASES["scaffold"] | {"clients.total": 6, "checkpoint.keep": keep}
    for rounds in 5, 10:
        checking = [CounterCallback(Event.ON_ROUND_START, check, "check")]
        run(settings | {"train.rounds": rounds}, out=tmp_path / "run", resume=rounds == 10, callbacks=checking)
    assert counts == [min(round, keep) for round in range(10)]


def test_a_loss_of_power_at_any_flush_leaves_a_folder_that_resumes_from_its_last_checkpoint(run, tmp_path, monkeypatch):
    """The disk holds only what has been flushed: a file's bytes by its own flush, and its name by its folder's."""
    out, contents, listings, disks, fsync = tmp_path / "run", {}, {}, [], os.fsync

    def on_disk(folder):
        for name, inode in listings.get(folder, {}).items():
            if (folder / name).is_dir():
                yield from on_disk(folder / name)
            else:
                yield (folder / name).relative_to(out), contents.get(inode, b"")

    def flush(fd):
        fsync(fd)
        path = Path(os.readlink(f"/proc/self/fd/{fd}"))
        if path.is_dir():
            listings[path] = {entry.name: entry.inode() for entry in os.scandir(path)}
        else:
            os.link(path, tmp_path / f"held-{len(disks)}")  # So that no later file gets its inode's number.
            contents[path.stat().st_ino] = path.read_bytes()
        disks.append(dict(on_disk(out)))

    with monkeypatch.context() as patched:
        patched.setattr(os, "fsync", flush)
        unbroken = run(CASES["scaffold"], out=out).weights_sha256
    assert disks[-1][Path("model.safetensors")] == (out / "model.safetensors").read_bytes()
    resumed_after = set()
    for number, disk in enumerate(disks):
        if rounds := [int(name.stem[-6:]) for name in disk if name.name.startswith("round-")]:
            folder = tmp_path / f"after-{number}"
            for name, content in disk.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content)
            assert run(CASES["scaffold"], out=folder, resume=True).weights_sha256 == unbroken
            assert f"resuming after round {max(rounds)}" in said(folder, "INFO")
            resumed_after.add(max(rounds))
    assert resumed_after == {1, 2, 3}


def test_a_full_disk_is_named_with_its_file_and_the_run_resumes_once_there_is_room(box, run):
    box.isolate(shm_bytes=8 << 20)
    settings = {"strategy.name": "scaffold", "checkpoint.every": 1, "clients.total": 3}
    write_config(box / "run.json", settings)
    program = box.start(
        """
        from pathlib import Path
        from pbbackend.federation import Config, Federation
        from pbbackend.training import CounterCallback, Event

        def fill(context):
            with open("/dev/shm/filler", "wb", buffering=0) as file:
                file.write(bytes(8 << 20))

        for event, count in (Event.ON_ROUND_START, 2), (Event.ON_ROUND_END, 1):
            callbacks = [CounterCallback(event, fill, f"fill-{count}", count)]
            try:
                Federation(Config.load("run.json"), out="/dev/shm/run", resume=count == 1, callbacks=callbacks).run()
            except pb.RunError as error:
                say(str(error))
            os.remove("/dev/shm/filler")
        say(Federation(Config.load("run.json"), out="/dev/shm/run", resume=True).run().weights_sha256)
    """,
        preloaded="torch",
    )
    for name in "clients/4.safetensors", "round-000002.safetensors":
        message = program.hear()
        assert message.startswith(f"cannot write /dev/shm/run/checkpoints/{name}: ")
        assert message.endswith("The disk is full: free some space, and resume the run")
    assert program.hear() == run(settings).weights_sha256


def test_the_folder_records_the_strategys_real_settings_and_no_password(run):
    class Stepping(Strategy):
        def __init__(self, size=0.25, store="s3://me:plum@host/bucket"):
            self.size, self.store = size, store

    out = run({"strategy.name": "fedprox"}).out
    assert Config.load(out / "config.json").strategy.options() == {"mu": 0.01, "weighting": "samples"}
    out = run(strategy=Stepping()).out
    (start,) = json.loads((out / "environment.json").read_text())["starts"]
    own = {"class": Stepping.__qualname__, "size": 0.25, "store": "s3://me:***@host/bucket"}
    assert start["strategy"] == own | {"weighting": "samples", "proximal": 0.0, "buffer": None}
    assert not [path for path in out.rglob("*") if path.is_file() and b"plum" in path.read_bytes()]
    with_new_password = Stepping(store="s3://me:pear@host/bucket")
    assert resume(out, strategy=with_new_password).run().rounds == 4
    assert with_new_password.store == "s3://me:pear@host/bucket"


def test_the_error_for_arguments_that_the_model_does_not_take_has_no_password(run):
    with pytest.raises(Error, match=r"model\.args is \{'store': 's3://me@host/bucket'\}, which"):
        run({"model.args": {"store": "s3://me:plum@host/bucket"}})


def test_the_folder_records_versions_and_the_cpu_and_a_resume_on_others_says_so(run):
    out = run().out
    stored = json.loads((out / "environment.json").read_text())
    platform = stored["starts"][0]["platform"]
    assert (platform["torch"], platform["python"]) == (torch.__version__, sys.version.split()[0])
    assert platform["cpu"] in Path("/proc/cpuinfo").read_text()
    platform["torch"] = "1.0"
    (out / "environment.json").write_text(json.dumps(stored))
    resume(out).run()
    (warning,) = said(out, "WARNING")
    assert warning.startswith(f"the run had torch 1.0, and now has {torch.__version__}")
    starts = json.loads((out / "environment.json").read_text())["starts"]
    assert [(each["after_round"], each["platform"]["torch"]) for each in starts] == [(0, "1.0"), (3, torch.__version__)]
