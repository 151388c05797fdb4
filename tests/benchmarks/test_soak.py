import json
import random
import sys

import psutil
import pytest
import soak
from soakbench import checks, faults, processes, shm
from soakbench.causes import Causes
from soakbench.counters import numbered, payload, with_fallbacks
from soakbench.faults import Fault
from soakbench.killer import Kill
from soakbench.load import Reply

import pbbackend as pb

WRITER = "writer-77-ab"
KILLS = [Kill(10.0, "serving stub", (77,))]
DEATH = "stub-0 (pid 77) was killed by SIGKILL"
AT_10_S = "1970-01-01T00:00:10.000000Z"


def log_of(numbers):
    return [f"2026-01-05T09:30:00Z INFO w counters.py:1 numbered {WRITER} {each} {payload(each)}\n" for each in numbers]


def record_problems(lines, *, returned, killed=()):
    return checks.each_once_in_order(numbered(lines), {WRITER: returned}, killed).problems


def test_a_short_soak_passes(box):
    """Without a resume, which would import torch once more."""
    flags = "--minutes", 0.05, "--faults", ",".join(kind for kind in faults.KINDS if kind != "resume")
    done = box.command(sys.executable, soak.__file__, *flags, env={"TMPDIR": str(box.folder)}).finish()
    results = [line.split("|")[2].strip() for line in done.stdout.splitlines() if line.startswith("|")][2:]
    assert results == ["ok"] * 21
    assert done.stderr == ""
    assert not list(box.folder.glob("pbbackend-soak-*"))


@pytest.mark.parametrize(
    ("numbers", "fault"),
    [
        ([0, 2], "numbers 1 to 1 of writer-77-ab are lost"),
        ([0, 1], "3 calls of writer-77-ab returned, but there are 2"),
        ([], "3 calls of writer-77-ab returned, but there are 0"),
        ([0, 1, 1, 2], "number 1 of writer-77-ab is doubled"),
        ([1, 0, 2], "lost or late"),
        ([0, 1, 2, 3, 4], "but there are 5"),
    ],
)
def test_a_lost_doubled_or_late_record_is_found(numbers, fault):
    assert fault in record_problems(log_of(numbers), returned=3, killed={77})[0]


def test_only_a_killed_writer_may_have_a_record_whose_call_did_not_return():
    assert not record_problems(log_of(range(3)), returned=2, killed={77})
    assert record_problems(log_of(range(3)), returned=2)


def test_a_torn_record_is_found_and_a_quoted_one_is_not_counted():
    (line,) = log_of([0])
    assert not record_problems([line, f"    {line}"], returned=1)
    assert record_problems([line[:-2]], returned=1) == [f"number 0 of {WRITER} is damaged"]


def test_a_record_on_standard_error_counts_once_and_needs_a_fault():
    def problems(logged, printed):
        records = with_fallbacks(lambda: log_of(logged), log_of(printed))
        return checks.each_once_in_order(records, {WRITER: 4}, ()).problems

    assert not problems([1, 2], [0, 3])
    assert "doubled" in problems([0, 1, 2], [2, 3])[0]
    assert "lost" in problems([0], [2, 3])[0]
    lines, names = [f"{AT_10_S} INFO w a.py:1 hello", "Traceback (most recent call last):"], Fault("names", 9.0, 9.1)
    assert checks.only_fallbacks_are_printed(lines, Causes([], [names])).problems == [f"no fault explains: {lines[1]}"]
    assert len(checks.only_fallbacks_are_printed(lines, Causes(KILLS)).problems) == 2


def test_a_lost_doubled_or_changed_point_is_found():
    expected = {"a": 1, "b": 2}
    assert not checks.same_points([("b", 2), ("a", 1)], expected).problems
    assert checks.same_points([("a", 1)], expected).problems == ["b is lost"]
    assert checks.same_points([("a", 1), ("b", 2), ("b", 2)], expected).problems == ["b is doubled"]
    assert checks.same_points([("a", 1), ("b", 3)], expected).problems == ["b is 3, but undisturbed it is 2"]
    assert checks.same_points([], {}).problems
    assert checks.every_task(9, 10).problems


def answer(version, digest):
    return Reply(1.0, 0, 200, json.dumps({"version": version, "digest": digest}))


@pytest.mark.parametrize(
    ("replies", "fault"),
    [
        ([answer(1, "old")], "wrong answer"),
        ([answer(1, "new"), answer(0, "old")], "version 0 answered after version 1"),
        ([Reply(11.0, 0, 503, DEATH.replace("77", "78"))], "no fault explains"),
        ([Reply(9.0, 0, 503, DEATH)], "no fault explains"),
        ([Reply(20.0, 0, 503, DEATH), Reply(21.0, 0, 503, DEATH)], "no fault explains"),
        ([Reply(11.0, 0, 500, DEATH)], "no fault explains status 500"),
    ],
)
def test_a_wrong_answer_or_an_error_without_its_kill_is_found(replies, fault):
    good = [answer(0, "old"), Reply(11.0, 0, 503, DEATH)]
    (found,) = checks.right_answers([good, replies], [["old"], ["new"]], Causes(KILLS)).problems
    assert fault in found


@pytest.mark.parametrize(
    "message",
    [
        "the ring of process 77 is damaged",
        "stub-0 (pid 77) was killed by SIGSEGV",
        "stub-0 ended with its fork server, which was killed by SIGKILL",
    ],
)
def test_a_warning_that_no_kill_explains_is_found(message):
    lines = [f"{AT_10_S} ERROR main a.py:1 {DEATH}", f"{AT_10_S} WARNING main a.py:1 {message}"]
    assert checks.every_warning_is_explained(lines, Causes(KILLS)).problems == [f"no fault explains: {lines[1]}"]


def test_a_killed_fork_server_explains_the_end_of_its_stubs():
    line = f"{AT_10_S} ERROR main a.py:1 stub-0 (pid 77) ended with its fork server, which was killed by SIGKILL"
    assert not checks.every_warning_is_explained(
        [line], Causes([Kill(10.0, "training fork server", (76, 77))])
    ).problems


@pytest.mark.parametrize(
    ("fault", "is_explained"),
    [
        (Fault("crash", 9.0, 9.1, (77,)), True),
        (Fault("crash", 9.0, 9.1, (78,)), False),
        (Fault("crash", 11.0, 11.1, (77,)), False),
        (Fault("crash", -9.0, -8.9, (77,)), False),
        (Fault("interrupt", 9.0, 9.1, (77,)), False),
        (Fault("suspend", 9.0, 9.1, (77,)), False),
    ],
)
def test_a_fault_explains_only_its_own_effect_on_its_own_victim_soon_after(fault, is_explained):
    line = f"{AT_10_S} ERROR main a.py:1 stub-0 (pid 77) was killed by SIGSEGV"
    assert (not checks.every_warning_is_explained([line], Causes([], [fault])).problems) == is_explained


def test_versions_may_go_back_only_during_a_resume():
    def problems(fault):
        return checks.right_answers(
            [[answer(1, "new"), answer(0, "old")]], [["old"], ["new"]], Causes([], [fault])
        ).problems

    assert not problems(Fault("resume", 0.5, 2.0))
    assert problems(Fault("resume", 1.5, 2.0))
    assert problems(Fault("suspend", 0.5, 2.0))


def test_a_progress_bar_that_floods_the_log_or_lacks_its_end_is_found():
    lines = [f"{AT_10_S} INFO stub-0 a.py:1 progress ab {step}/20\n" for step in range(1, 21)]
    assert not checks.few_records_a_bar(lines[-2:], bars=1).problems
    assert checks.few_records_a_bar(lines, bars=1).problems == ["bar ab took 20 records"]
    assert checks.few_records_a_bar(lines[:2], bars=1).problems


def test_damage_changes_a_file_in_each_of_four_ways(tmp_path):
    path, content, found = tmp_path / "state", bytes(range(200)), set()
    for seed in range(30):
        path.write_bytes(content)
        faults.damage(path, random.Random(seed))
        assert not path.exists() or path.read_bytes() != content
        found.add({0: "empty", 200: "flipped"}.get(path.stat().st_size, "cut") if path.exists() else "missing")
    assert found == {"flipped", "cut", "empty", "missing"}


@pytest.mark.parametrize("gauge", checks.ALLOWED_GROWTH)
def test_a_leak_is_found_but_not_warming_up_or_a_spike(gauge):
    assert checks.no_growth(gauge, [100 + second / 30 for second in range(1200)]).problems
    assert not checks.no_growth(gauge, [min(second, 250) + 500 * (second % 50 == 0) for second in range(1200)]).problems


def test_the_gauges_see_what_a_process_takes(box):
    program = box.start("""
        say(None)
        input()
        held = b"x" * (32 << 20), os.pipe()
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        say(None)
        input()
    """)
    program.hear()
    before = processes.measure(psutil.Process(program.pid), [])
    program.tell()
    program.hear()
    grown = {
        gauge: value - before[gauge] for gauge, value in processes.measure(psutil.Process(program.pid), []).items()
    }
    for whose in "host's", "tree's":
        assert 31 < grown[f"{whose} PSS, MiB"] < 36
        assert (grown[f"{whose} descriptors"], grown[f"{whose} threads"]) == (2, 1)


def test_in_a_shared_dev_shm_only_the_hosts_own_segments_count(box):
    host, environment = box.start_hub("[]")
    name, segments = environment["PBBACKEND_HUB"], shm.Segments()
    segments.note(host.pid)
    with pb.LogHub([], export=False):
        assert segments.present() == [name, f"{name}.0"]
        host.tell()
        host.finish()
        assert segments.present() == []


def test_the_report_names_each_check_that_failed(capsys):
    verdicts = {
        "weights": checks.same_weights("aa", "bb"),
        "left": checks.nothing_left(["pbbackend-hub-0"]),
        "kills": checks.kills_were_made([*KILLS, Kill(11.0, "writer", (78,))]),
        "fine": checks.same_weights("aa", "aa"),
    }
    assert not soak.report(verdicts)
    assert capsys.readouterr().err.splitlines() == [
        "FAILED weights: the hash is aa, but undisturbed it is bb",
        "FAILED left: pbbackend-hub-0 is left",
        "FAILED kills: no training process was killed",
    ]
