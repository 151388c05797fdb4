"""Files that others move or delete, rotation at size and on a full disk, and two hubs on one file."""

import os
import random
import shutil
import signal
import time

import pytest

import pbbackend as pb
from pbbackend.log._rotated_files import HIGHEST_NUMBER, RENAMED_FILES
from pbbackend.log.reader import LogReader, is_being_written
from support.logs import counts_in_order, generations, messages, until


def numbered_counts(texts):
    return counts_in_order(text for text in texts if not text.startswith("/"))  # Notices start with a path.


def read_back(path):
    return [line.decode().split(" ", 4)[4] for batch in LogReader(path).batches(follow=False) for line in batch]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda path: path.unlink(), "deleted"),
        (lambda path: shutil.rmtree(path.parent), "deleted"),
        (lambda path: path.rename(path.with_name("old")), "moved"),
        (lambda path: (path.rename(path.with_name("old")), path.touch(mode=0o600)), "moved"),
    ],
    ids=["deleted", "folder deleted", "moved", "moved and created"],
)
def test_the_very_next_record_goes_to_a_new_file_with_one_notice(tmp_path, log, change, cause):
    path = tmp_path / "logs/run.log"
    with pb.LogHub([pb.FileSink(path)]) as hub:
        path.chmod(0o600)
        log.info("before")
        hub.flush()
        change(path)
        for text in "one", "two":
            log.info(text)
            assert hub.flush()
        assert is_being_written(path)
    assert messages(path) == [f"{path} was {cause}, and has been opened anew", "one", "two"]
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_deleted_file_that_cannot_be_made_sends_its_records_to_standard_error_until_it_can(box):
    done = box.run("""
        with pb.LogHub([pb.FileSink("run.log")]) as hub:
            os.remove("run.log")
            os.mkdir("run.log")
            for i in range(3):
                log.info("a %d", i)
                assert not hub.flush()
            os.rmdir("run.log")
            log.info("back")
    """)
    notice, *lines = done.stderr.splitlines()
    assert "run.log was deleted" in notice
    assert "Is a directory" in notice
    assert [line[-3:] for line in lines] == ["a 0", "a 1", "a 2"]
    assert messages(box / "run.log")[1:] == ["back"]


def test_a_moved_file_that_cannot_be_made_is_written_where_it_is(tmp_path, log):
    path = tmp_path / "run.log"
    with pb.LogHub([pb.FileSink(path, max_bytes=500)]) as hub:
        path.rename(tmp_path / "old.log")
        path.mkdir()
        for i in range(50):
            log.info("a %d", i)
            assert hub.flush()
    found = messages(tmp_path / "old.log")
    assert numbered_counts(found) == {"a": 50}
    assert len(found) == 51


def test_a_rotation_renames_a_bounded_number_of_files(tmp_path, log, monkeypatch):
    path, renames, replace = tmp_path / "run.log", [], os.replace
    monkeypatch.setattr(os, "replace", lambda *names: (renames.append(names), replace(*names)))
    with pb.LogHub([pb.FileSink(path, max_bytes=1)]):
        for i in range(300):
            log.info("a %d", i)
    assert 300 < len(renames) <= 300 * (RENAMED_FILES + 1)
    assert messages(path) == read_back(path) == [f"a {i}" for i in range(300)]
    for number in range(1, RENAMED_FILES + 1):
        assert (tmp_path / f"run.log.{number}").read_text().endswith(f" a {299 - number}\n")


@pytest.mark.parametrize("missing", [None, 3, RENAMED_FILES + 1, 40])
def test_files_that_were_all_numbered_from_1_keep_their_order(tmp_path, log, missing):
    path, numbers = tmp_path / "run.log", [number for number in range(60, 0, -1) if number != missing]
    for i, number in enumerate(numbers):
        (tmp_path / f"run.log.{number}").write_text(f"time INFO main old.py:1 a {i}\n")
    path.touch()
    assert counts_in_order(read_back(path)) == {"a": len(numbers)}
    for start in 0, 10:
        with pb.LogHub([pb.FileSink(path, max_bytes=1)]):
            for i in range(10):
                log.info("a %d", len(numbers) + start + i)
    assert counts_in_order(messages(path)) == counts_in_order(read_back(path)) == {"a": len(numbers) + 20}
    assert generations(path)[0].name == f"run.log.{HIGHEST_NUMBER}"


def test_a_reader_that_follows_misses_nothing_while_files_get_their_lasting_names(box):
    writer = box.start("""
        with pb.LogHub([pb.FileSink("run.log", max_bytes=1)]):
            say("open")
            for i in range(500):
                log.info("a %d", i)
    """)
    writer.hear()
    reader, found, chance = LogReader(box / "run.log"), [], random.Random(1)
    for batch in reader.batches(follow=True):
        found += [line.decode().split(" ", 4)[4] for line in batch]
        time.sleep(chance.choice([0] * 20 + [0.02]))  # Falls behind, and catches up.
    writer.finish()
    assert counts_in_order(found) == {"a": 500}
    assert not reader.missed_part


@pytest.mark.parametrize("keep", [0, 3])
def test_a_full_disk_costs_no_history_and_sends_the_records_to_standard_error(box, keep):
    box.isolate(shm_bytes=16 << 20)
    (box / "disk").mkdir()
    box.command("mount", "-t", "tmpfs", "-o", "size=256k", "tmpfs", "disk").finish()
    source = """
        import contextlib, pathlib
        def log_and_read(name):
            for i in range(1000):
                log.info("%s %d", name, i)
                if i % 10 == 9:
                    hub.flush()
            return {line for path in pathlib.Path("disk").glob("run.log*") for line in path.read_text().splitlines()}
        with pb.LogHub([pb.FileSink("disk/run.log", max_bytes=4000, keep=int(sys.argv[1]))]) as hub:
            before = log_and_read("a")
            with contextlib.suppress(OSError), open("disk/filler", "wb", buffering=0) as filler:
                while True:
                    filler.write(bytes(4096))
            after = log_and_read("b")
        assert before and before <= after
        print(*after - before, sep="\\n")
    """
    done = box.run(source, keep)
    shown = [line.partition(" b ")[2] for line in (done.stdout + done.stderr).splitlines() if " b " in line]
    assert sorted(map(int, shown)) == list(range(1000))
    assert done.stderr.count("failed, and misses records") == 1


# Runs its own command again when told to, with a fresh environment, as gunicorn does. Each logs until it is stopped.
SERVER = """
    import subprocess
    number, shared = int(os.environ.get("NUMBER", 0)), counters()
    environment = os.environ | {"NUMBER": str(number + 1)}
    with pb.LogHub([pb.FileSink("run.log", max_bytes=100_000, compress="gzip")], ring_bytes=64 << 10):
        say(os.getpid())
        while not shared[10 + number]:
            log.info("%d %d", number, shared[number])
            shared[number] += 1
            if shared[20 + number]:
                shared[20 + number] = 0
                subprocess.Popen([sys.executable, *sys.argv], env=environment)
            if shared[number] % 100 == 0:
                time.sleep(0.0005 if shared[30] else 0.05)
    say("closed")
"""
STOP, START_SUCCESSOR, HURRY = 10, 20, 30


def start_successor(box, first, number):
    box.counters[START_SUCCESSOR + number] = 1
    return first.hear()


def log_more(box, *numbers, count=5000):
    goals = {number: box.counters[number] + count for number in numbers}
    box.counters[HURRY] = 1
    until(lambda: all(box.counters[number] >= goal for number, goal in goals.items()))
    box.counters[HURRY] = 0


def stop(box, first, number):
    box.counters[STOP + number] = 1
    assert first.hear() == "closed"


def test_a_server_shares_its_rotating_file_with_each_successor_and_with_nobody_else(isolated):
    box, path = isolated, isolated / "run.log"
    first = box.start(SERVER)
    first.hear()
    for number in 0, 1:
        start_successor(box, first, number)
        log_more(box, number, number + 1)
        stop(box, first, number)
        log_more(box, number + 1, count=100)
        until(lambda: is_being_written(path))
        assert "already in use by a hub" in box.start("pb.LogHub([pb.FileSink('run.log')]).start()").finish(1).stderr
    stop(box, first, 2)
    assert first.finish().stderr == ""
    assert counts_in_order(messages(path)) == {str(number): box.counters[number] for number in range(3)}
    assert len(generations(path)) > 10
    assert {each.suffix for each in generations(path)[:-1]} == {".gz"}


@pytest.mark.parametrize("victim", [0, 1])
def test_one_of_two_servers_on_a_file_is_killed_and_recovered_while_the_other_goes_on(isolated, victim):
    box, survivor = isolated, 1 - victim
    first = box.start(SERVER)
    pids = [first.hear(), start_successor(box, first, 0)]
    log_more(box, 0, 1)
    os.kill(pids[victim], signal.SIGSTOP)
    log_more(box, survivor)  # More than its ring holds.
    os.kill(pids[victim], signal.SIGKILL)
    log_more(box, survivor, count=100)
    until(lambda: "recovered" in box.recover().stderr)
    stop(box, first, survivor)
    first.finish(None)
    counts = numbered_counts(read_back(box / "run.log"))
    assert counts[str(survivor)] == box.counters[survivor]
    assert counts[str(victim)] - box.counters[victim] in (0, 1)


def test_a_batch_that_a_killed_server_did_not_commit_is_cut_off_before_its_partner_appends(isolated):
    box = isolated
    first = box.start("""
        import resource, subprocess
        with pb.LogHub([pb.FileSink("run.log"), pb.FileSink(f"{os.getpid()}.log")]) as hub:
            if "IS_SUCCESSOR" in os.environ:
                # The kernel ends it at the write to its own file, which follows the one to the shared file.
                os.truncate(f"{os.getpid()}.log", 1 << 20)
                signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
                log.info("successor")
                signal.pause()
            done = subprocess.run([sys.executable, *sys.argv], env=os.environ | {"IS_SUCCESSOR": ""})
            assert done.returncode == -signal.SIGXFSZ
            log.info("first")
    """)
    first.finish()
    box.recover()
    assert messages(box / "run.log") == ["first", "successor"]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_does_not_share_its_parents_file(box, method):
    source = """
        import multiprocessing
        def work():
            pb.LogHub([pb.FileSink("run.log")]).start()
        if __name__ == "__main__":
            with pb.LogHub([pb.FileSink("run.log")]):
                (worker := multiprocessing.get_context(sys.argv[1]).Process(target=work)).start()
                worker.join()
    """
    assert "already in use by a hub" in box.run(source, method).stderr
