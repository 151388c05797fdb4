"""pbbackend.testing and its pytest plugin, as users' tests meet them."""

import logging
import os
import sys
import time

import numpy as np
import pytest

import pbbackend as pb
from pbbackend.ipc import Arena, Ring, Segment
from pbbackend.testing import RingEcho, StubEcho, capture_logs, kill_writer, no_leaked_segments
from support import manual
from support.pools import WORKER

log = pb.get_logger("app")


def test_reading_the_log_waits_for_every_kind_of_record(tmp_path, box, request):
    with pb.StubPool(WORKER, stubs=1, args={"folder": tmp_path}, preload=[]) as older:  # With a hub of its own.
        captured = request.getfixturevalue("pb_log")
        for number in range(30):
            older.call("evaluate", f"log.info('stub'), os.write(1, b'descriptor {number}')")
            logging.getLogger("library").info("here")
            assert sorted(captured.messages) == [f"descriptor {number}", "here", "stub"]
            log.info("on its way")
            captured.clear()
    captured.set_level("DEBUG", "library")
    box.run("logging.getLogger('library').debug('child'); log.debug('hidden')")
    assert captured.text.endswith(" child\n")
    assert len(captured.records) == 1


def test_a_capture_leaves_logging_and_the_environment_as_they_were():
    def state():
        return dict(os.environ), logging.root.level, list(logging.root.handlers), logging.Logger.info

    before = state()
    with capture_logs(redact=["hunter2"]) as captured:
        captured.set_level("DEBUG")
        logging.debug("say hunter2")
    assert state() == before
    assert [message.startswith("say ") and "hunter2" not in message for message in captured.messages] == [True]


@pytest.mark.parametrize("make", [lambda: RingEcho(256), StubEcho], ids=["ring", "stub"])
def test_values_and_records_come_back_as_copies(make, pb_no_leaks):
    values = [
        None,
        b"",
        {"a": (1, {2.5}), 3: "\ud800"},
        1 << 80,
        pb.Record("f.py", 1, 20, "x" * 5000, fields={"k": [1]}),
    ]
    array = np.arange(3000, dtype=np.float16).reshape(3, -1).T
    with make() as echo:
        with pytest.raises(TypeError, match="cannot send a builtins"):
            echo([object()])
        assert [echo(value) for value in values] == values
        (back,) = echo([array])
    assert (back.dtype, np.array_equal(back, array), np.shares_memory(back, array)) == (array.dtype, True, False)


def test_a_ring_echo_refuses_an_arena_and_tells_of_its_childs_end(monkeypatch):
    with RingEcho() as echo, Arena() as arena, pytest.raises(TypeError, match="cannot carry an arena"):
        echo(arena)
    monkeypatch.setattr(pb.Record, "from_bytes", lambda _: 1 / 0)
    with RingEcho() as echo, pytest.raises(pb.IpcError, match=r"(?s)exit code 1.*ZeroDivisionError"):
        echo(pb.Record("f.py", 1, 20, "x"))


@pytest.mark.parametrize("mid_write", [False, True])
def test_a_writer_dies_at_the_chosen_point(pb_log, mid_write):
    for count in 0, 1, 3000:
        pid = kill_writer(lambda number: log.info("%d", number), after=count, mid_write=mid_write)
        assert [(record.pid, record.message) for record in pb_log.records] == [(pid, str(i)) for i in range(count)]
        pb_log.clear()
    assert pb_log.hub.stats().damaged == 0


def test_a_writer_that_does_not_die_as_asked_is_an_error():
    with pytest.raises(pb.Error, match=r"(?s)ended by itself.*ZeroDivisionError"):
        kill_writer(lambda number: 1 / (1 - number), after=2)
    with pytest.raises(pb.Error, match=r"write\(2\) returned without a record"):
        kill_writer(lambda _: None, after=2, mid_write=True)
    with pytest.raises(pb.Error, match="still running"):
        kill_writer(lambda _: time.sleep(600), after=1, timeout_s=0.01)


def test_leaks_are_those_of_the_block_and_its_children_and_nobody_elses(box):
    other = box.start("from pbbackend.ipc import Ring\ninput()\nring = Ring()\nsay(ring.name)\ninput()")
    with Ring(64), no_leaked_segments():
        other.tell()
        assert (box.shm / other.hear()).exists()
        cycle = [Segment(1)]
        cycle.append(cycle)
        del cycle
    other.tell()
    other.finish()

    def leak():
        with no_leaked_segments():
            kept.append(Segment(1))
            kill_writer(lambda _: kept.append(Ring(64)), after=1)

    kept = []
    with pytest.raises(AssertionError) as raised:
        leak()
    with kept[0]:
        found = dict(line.strip().split(": ") for line in str(raised.value).splitlines()[1:])
        assert found.pop(kept[0].name) == "still open"
    assert [(why, (box.shm / name).exists()) for name, why in found.items()] == [("its owner died", False)]


def test_the_manuals_tests_pass_and_the_plugin_does_nothing_until_it_is_used(box):
    (box / "worker.py").write_text(manual.find("embedding: class Scaler").text)
    (box / "test_a.py").write_text("import sys\ndef test_unused():\n    assert 'pbbackend' not in sys.modules")
    (box / "test_z.py").write_text("def test_fails(pb_log):\n    import logging\n    logging.info('a clue')\n    1 / 0")
    blocks = [manual.find(f"testing: {words}").text for words in ("pb.StubPool", "through_ring", "kill_writer")]
    (box / "examples.txt").write_text("\n".join(blocks))
    (box / "test_b.py").write_text(
        "import pathlib, pytest, re\nsource = pathlib.Path('examples.txt').read_text()\n"
        "@pytest.mark.parametrize('name', re.findall(r'def (test_\\w+)', source))\n"
        "def test_example(name, request):\n"
        "    exec(source, names := {})\n"
        "    code = names[name].__code__\n"
        "    names[name](*map(request.getfixturevalue, code.co_varnames[: code.co_argcount]))\n"
    )
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": str(manual.ROOT), "PYTEST_ADDOPTS": ""}
    said = (
        box.command(sys.executable, "-m", "pytest", "-p", "pytest_pbbackend", "-W", "error", env=env).finish(1).stdout
    )
    assert "1 failed, 4 passed" in said, said
    assert "a clue" in said.partition("Captured pb_log")[2]
