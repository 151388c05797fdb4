"""One pool for all of these, because its fork server takes seconds to import torch."""

import contextlib
import os
import resource
import signal
import threading

import pytest
import torch

from support.pools import WORKER, Rig, descendants, line_of


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with contextlib.closing(Rig(tmp_path_factory.mktemp("torch"))) as rig:
        yield rig


@pytest.fixture(scope="module")
def pool(rig):
    """Started after this process has run threaded torch, from a thread that then ends."""
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    torch.ones(1 << 20).exp().sum()
    torch.set_num_threads(threads)
    pool = rig.make(preload=None, threads=2)
    thread = threading.Thread(target=pool.start)
    thread.start()
    thread.join()
    return pool


def same_bits(first, second):
    raw = [tensor.contiguous().reshape(-1).view(torch.uint8) for tensor in (first, second)]
    return (first.dtype, first.shape) == (second.dtype, second.shape) and torch.equal(*raw)


def test_stubs_train_with_threads_of_their_own(pool):
    assert pool.call("evaluate", "'torch' in sys.modules")
    losses, threads = pool.call("train")
    assert losses[0] > losses[1] > losses[2]
    assert threads == 2


def test_awkward_tensors_come_back_bit_exact(pool):
    tied = torch.randn(3, 4)
    sent = {
        "0-d": torch.tensor(-(1 << 62) + 1),
        "bool": torch.tensor([True, False]),
        "bf16": torch.randn(5).bfloat16(),
        "fp16": torch.tensor([float("nan"), -0.0, 6e-8], dtype=torch.float16),
        "empty": torch.empty(0, 3),
        "non-contiguous": torch.randn(4, 6).t()[::2],
        "encoder": tied,
        "decoder": tied.detach(),
    }
    got = pool.call("echo", sent)
    pool.call("echo", torch.zeros(1 << 16))
    assert list(got) == list(sent)
    assert [name for name in sent if not same_bits(sent[name], got[name])] == []
    assert got["encoder"].data_ptr() == got["decoder"].data_ptr()


def test_5000_tensors_need_no_more_than_256_descriptors(pool):
    sent = [torch.full((3,), index) for index in range(5000)]
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        for pid in pool.call("pid"), 0:
            resource.prlimit(pid, resource.RLIMIT_NOFILE, (256, limits[1]))
        got = pool.call("echo", sent)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert torch.equal(torch.stack(got), torch.stack(sent))


def test_dataloader_workers_log_as_themselves_and_end_with_their_stub(rig, pool):
    assert pool.call("load") == [[0, 1], [2, 3], [4, 5], [6, 7]]
    pid = pool.call("pid")
    samples = [record for record in rig.logged() if record.logger == "worker"]
    assert sorted(record.message for record in samples) == [f"sample {index}" for index in range(8)]
    assert {record.line for record in samples} == {line_of("sample")}
    assert {record.pid for record in samples} == set(descendants(pid))
    loaders = rig.watch(descendants(pid))
    os.kill(pid, signal.SIGKILL)
    assert loaders.end_within()


def test_replacement_draws_other_random_numbers(pool):
    draws = set()
    for _ in range(2):
        pool.submit("end", "exit").exception()
        draws.add(pool.call("evaluate", "sys.modules['torch'].rand(1, dtype=float).item()"))
    assert len(draws) == 2


def test_first_array_and_first_tensor_import_nothing_on_the_io_loop(box):
    assert (
        box.ask(f"""
        importers = {{}}
        sys.addaudithook(
            lambda event, args: event == "import" and importers.setdefault(args[0], threading.current_thread().name)
        )
        with pb.LogHub([]), pb.StubPool("{WORKER}", stubs=1, args={{"folder": "."}}) as pool:
            for library in "numpy", "torch":
                ones = pool.submit("evaluate", f"dict(a=[(__import__({{library!r}}).ones(2),)])").result()
                assert ones["a"][0][0].tolist() == [1, 1]
        say([importers["numpy"], importers["torch"]])
    """)
        == ["pbbackend-copy"] * 2
    )
