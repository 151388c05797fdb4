import contextlib
import gc
import os
import signal
import socket
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pbbackend as pb
from pbbackend.ipc import Arena
from support.logs import until
from support.pools import WORKER, WORKER_FILE, Rig, descriptors, line_of


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with contextlib.closing(Rig(tmp_path_factory.mktemp("calls"))) as rig:
        yield rig.start(preload=["numpy"])


@pytest.mark.parametrize("size", [0, (32 << 10) - 12, (32 << 10) - 11, (32 << 10) - 4, (32 << 10) - 3, 3 << 20])
def test_values_of_any_size_come_back(shared, size):
    value = os.urandom(size)
    assert shared.call("echo", value) == value


@pytest.mark.parametrize("value", ["\udcff", {1: {(2,): None}}, [1 << 70, 1j, {3}], {"a": [b"", 0.5, True]}])
def test_plain_and_less_plain_data_come_back(shared, value):
    assert repr(shared.call("echo", value)) == repr(value)


def test_arguments_and_keywords_arrive_as_given(shared):
    assert shared.call("arguments", 1, (2,), method="m", self_=None) == ((1, (2,)), {"method": "m", "self_": None})


def test_coroutine_methods_are_run(shared):
    assert shared.call("later", 3) == 3


def test_exception_names_the_workers_line_and_keeps_the_stub(shared):
    pid = shared.call("pid")
    with pytest.raises(pb.StubError, match=r"fail\(\) on stub-0 raised ValueError: outer") as caught:
        shared.call("fail")
    error = caught.value
    assert type(error) is pb.StubError
    assert (error.type_name, error.file, error.line) == ("ValueError", str(WORKER_FILE), line_of("raises"))
    assert "KeyError: 'inner'" in error.traceback
    assert shared.call("pid") == pid


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (["missing"], "AttributeError"),
        (["evaluate", "object()"], "cannot send a builtins.object"),
        (["evaluate", "sys.exit(2)"], "SystemExit"),
    ],
)
def test_failed_call_leaves_the_next_answer_its_own(shared, call, words):
    with pytest.raises(pb.StubError, match=words):
        shared.call(*call)
    assert shared.call("echo", 1) == 1
    assert shared.health().stubs[0].restarts == 0


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (["nope"], r"AttributeError: Worker has no method 'nope'\. It has arguments, .*\becho, "),
        (["folder"], "Worker has no method 'folder'"),
        (["pid", 1], "TypeError: Worker.pid.. takes 1 positional argument but 2 were given$"),
        (["evaluate", "object()"], "its result: cannot send a builtins.object"),
    ],
    ids=["name", "attribute", "arguments", "result"],
)
def test_wrong_call_is_reported_in_one_line_with_no_file_of_ours(shared, call, words):
    with pytest.raises(pb.StubError, match=words) as caught:
        shared.call(*call)
    error = caught.value
    assert (error.file, error.line, error.traceback, getattr(error, "__notes__", None)) == ("", 0, "", None)
    assert not any(word in str(error) for word in (".py", "initialize", "\n"))


def test_what_cannot_be_sent_is_refused_in_the_caller(shared):
    for make in shared.call, shared.submit:
        with pytest.raises(TypeError, match="cannot send a builtins"):
            make("echo", object())
        for timeout_s in float("nan"), "1":
            with pytest.raises(ValueError, match="timeout_s"):
                make("echo", timeout_s=timeout_s)


def test_child_forked_by_the_worker_does_not_answer(shared):
    assert [shared.call("fork_and_return"), shared.call("echo", 1)] == ["parent", 1]


def test_arrays_are_kept_on_both_sides_after_reuse_growth_and_close(rig):
    pool = rig.start()
    sizes = [100, 10_000, 10_000, 1 << 20, 10_000]
    kept = [pool.call("note", np.full(size, index))[-1] for index, size in enumerate(sizes)]
    kept[0] += 0
    kept_in_the_stub = pool.call("evaluate", "self.notes")
    pool.close()
    gc.collect()
    for arrays in kept, kept_in_the_stub:
        assert all(np.array_equal(arrays[index], np.full(size, index)) for index, size in enumerate(sizes))


def test_changing_an_argument_in_the_stub_does_not_reach_the_caller(shared):
    array = np.zeros(4)
    shared.call("evaluate", "array.fill(1)", array=array)
    assert not array.any()


@pytest.mark.parametrize("method", ["echo", "fail"])
def test_finished_future_lets_go_of_its_arguments(shared, method):
    array = np.zeros(4)
    alive = weakref.ref(array)
    future = shared.submit(method, array)
    del array
    gc.disable()
    try:
        future.exception()
        until(lambda: alive() is None)
    finally:
        gc.enable()


def test_arena_is_shared_and_not_copied(shared):
    with Arena() as arena:
        arena.put({"weights": np.arange(3)})
        assert shared.call("evaluate", "arena.get()['weights'].tolist()", arena=arena) == [0, 1, 2]
        shared.call("evaluate", "arena.put('from the stub')", arena=arena)
        assert arena.get() == "from the stub"


def test_arena_made_by_a_stub_outlives_it(pool):
    arena = pool.call("evaluate", "[arena := pb.ipc.Arena(), arena.put(7)][0]")
    pool.close()
    assert arena.get() == 7


def test_arena_in_args_reaches_a_replacement(rig):
    with Arena() as arena:
        pool = rig.start(args={"folder": rig.folder, "arena": arena})
        with pytest.raises(pb.StubDied):
            pool.call("end", "exit")
        arena.put("later")
        assert pool.call("evaluate", "self.args['arena'].get()") == "later"


def test_arenas_leave_no_descriptor_on_either_side(shared):
    pid = shared.call("pid")
    gc.collect()
    before = descriptors(), descriptors(pid)
    for _ in range(50):
        with Arena() as arena:
            shared.call("echo", [arena, np.ones(2)])
    shared.call("echo")
    assert (descriptors(), descriptors(pid)) == before


def test_closed_arena_fails_only_its_own_call(shared):
    with Arena() as arena:
        pass
    with pytest.raises(pb.IpcError, match="closed"):
        shared.call("echo", arena)
    assert isinstance(shared.submit("echo", arena).exception(), pb.IpcError)
    assert shared.call("echo", 1) == 1


def test_too_many_arenas_fail_only_their_own_call(shared):
    with Arena() as arena, pytest.raises(ValueError, match="the limit is 200"):
        shared.call("echo", [arena] * 201)
    assert shared.call("echo", 1) == 1


def test_threads_each_get_their_own_answers(rig):
    pool = rig.start(stubs=3)

    def ask(thread):
        for index in range(150):
            value = [thread, index, "x" * (index * 400)]
            assert (pool.call("echo", value) if index % 2 else pool.submit("echo", value).result()) == value

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(ask, range(8)))


def test_small_calls_start_no_thread_however_many_stubs_are_busy(rig):
    pool = rig.start(stubs=3)
    before = set(threading.enumerate())
    futures = [rig.occupy(pool, f"held{index}") for index in range(3)]
    futures.append(pool.submit("echo", "queued", timeout_s=600))
    for index in range(3):
        rig.release(f"held{index}")
    assert [future.result() for future in futures] == ["held0", "held1", "held2", "queued"]
    assert set(threading.enumerate()) <= before


def test_signal_handler_that_raises_between_calls_cannot_shift_the_answers(pool):
    pid = pool.call("raise_on_signal")
    os.kill(pid, signal.SIGUSR1)
    until(lambda: pool.health().stubs[0].restarts == 1)
    assert [pool.call("echo", index) for index in range(3)] == [0, 1, 2]


def test_default_socket_timeouts_do_not_apply(rig, monkeypatch):
    rig.create("impatient.py", "import socket; socket.setdefaulttimeout(1e-6)")
    monkeypatch.syspath_prepend(rig.folder)
    socket.setdefaulttimeout(1e-6)
    try:
        assert rig.start(preload=["impatient"]).call("evaluate", "time.sleep(0.05)") is None
    finally:
        socket.setdefaulttimeout(None)


def test_each_stub_has_its_name_environment_and_random_numbers(rig):
    pool = rig.start(stubs=2, preload=["random", "numpy.random"], env={"COLOUR": "green"})
    source = "[os.environ['PBBACKEND_STUB'], *(sys.modules[m].random() for m in ('random', 'numpy.random'))]"
    first = pool.submit("evaluate", f"self.hold() and {source}")
    rig.announced("held")
    second = pool.call("evaluate", source)
    rig.release()
    assert all(a != b for a, b in zip(first.result(), second, strict=True))
    assert pool.call("evaluate", "os.environ['COLOUR']") == "green"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"stubs": 0}, "stubs is 0"),
        ({"max_queue": -1}, "max_queue is -1"),
        ({"start_timeout_s": 0}, "start_timeout_s is 0"),
        ({"threads": 1.5}, "threads is 1.5"),
        ({"env": {"A": 1}}, "only strings"),
        ({"env": {"PBBACKEND_STUB": "mine"}}, "cannot set PBBACKEND_STUB"),
        ({"hub": "name"}, "must be a LogHub"),
        ({"args": {"lock": object()}}, "cannot send"),
    ],
)
def test_bad_option_is_named(options, words):
    with pytest.raises(pb.Error, match=words):
        pb.StubPool(WORKER, **options)


@pytest.mark.parametrize(("worker", "words"), [("worker.py", "of the form"), ("absent.py:Worker", "there is no file")])
def test_bad_target_is_named(worker, words):
    with pytest.raises(pb.ConfigError, match=words):
        pb.StubPool(worker)


def test_file_named_like_a_library_imports_its_neighbour_and_the_library(rig):
    rig.create("neighbour.py", "VALUE = 5")
    rig.create("json.py", "import json, neighbour\nclass W:\n  def get(self): return json.dumps(neighbour.VALUE)")
    assert rig.start(worker=f"{rig.folder}/json.py:W").call("get") == "5"


def test_worker_can_be_named_by_its_module(rig):
    assert rig.start(worker="support.pool_workers:Worker").call("echo", 1) == 1


def test_pythonpath_in_env_comes_before_the_hosts_path(rig, monkeypatch):
    for name in "given", "hosts":
        (rig.folder / name).mkdir()
        rig.create(f"{name}/plugin.py", f"class Worker:\n    def where(self): return {name!r}")
    monkeypatch.syspath_prepend(rig.folder / "hosts")
    assert rig.start(worker="plugin:Worker", env={"PYTHONPATH": f"/absent:{rig.folder}/given"}).call("where") == "given"


@pytest.mark.parametrize(
    ("options", "at_preload", "in_stub"),
    [
        ({"env": {"OMP_NUM_THREADS": "3"}}, "333", "333"),
        ({"env": {"OPENBLAS_NUM_THREADS": "3"}, "threads": 2}, "131", "232"),
    ],
)
def test_thread_variables_in_env_are_used(rig, monkeypatch, options, at_preload, in_stub):
    read = "''.join(os.environ[f'{name}_NUM_THREADS'] for name in ('OMP', 'OPENBLAS', 'MKL'))"
    rig.create("early.py", f"import os; seen = {read}")
    monkeypatch.syspath_prepend(rig.folder)
    pool = rig.start(preload=["early"], **options)
    assert pool.call("evaluate", f"sys.modules['early'].seen, {read}") == (at_preload, in_stub)
