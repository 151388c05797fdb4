import os
import random
from multiprocessing import resource_sharer

import numpy as np
import pytest

from pbbackend._core import native
from pbbackend.ipc import Arena, IpcError
from support import ipc

TORCH_DTYPES = "float64 float32 float16 bfloat16 float8_e4m3fn complex64 int64 int32 int16 int8 uint8"
NUMPY_DTYPES = ["f8", "f4", "f2", ">f4", "c16", "i8", "u2", "M8[ns]", "S8", "V8", [("a", "f4"), ("b", ">i2", (2,))]]


def noise():
    """Every 16-bit pattern, and so NaNs with payloads at every width, quiet and signalling."""
    patterns = np.arange(1 << 16, dtype=np.uint16)
    return np.concatenate([patterns, patterns[::-1], np.repeat(patterns[0x7F00:0x8000], 4)]).view(np.uint8)


def shapes_of(flat):
    matrix = flat.reshape(-1, 16)
    return [flat, flat[3], flat[:0], matrix[:, :0], matrix.T, matrix[::3, 1::2], flat[5:], matrix[None, :, None]]


def bits(value):
    import torch

    if isinstance(value, torch.Tensor):
        dense = torch.empty(value.numel(), dtype=value.dtype).view(value.shape).copy_(value.detach())
        return type(value), value.dtype, value.shape, dense.view(-1).view(torch.uint8).numpy().tobytes()
    return type(value), value.dtype, value.shape, value.tobytes()


def echoer(start):
    request, reply = Arena(), Arena()
    child = start(ipc.echo_arena, request, reply)

    def echo(value):
        request.put(value)
        child.send(True)
        child.receive()
        return reply.get()

    return echo


def round_trip(value):
    with Arena() as arena:
        arena.put(value)
        return arena.get()


def test_tensors_and_arrays_come_back_bit_exact_from_a_child_with_256_descriptors(start):
    import torch

    echo = echoer(start)
    raw = torch.from_numpy(noise())
    values = [each for name in TORCH_DTYPES.split() for each in shapes_of(raw.view(getattr(torch, name)))]
    values += [*shapes_of(raw > 100), torch.tensor(1 << 62), torch.arange(3.0).expand(4, 3)]
    values += [each for dtype in NUMPY_DTYPES for each in shapes_of(noise().view(dtype))]
    values += [*shapes_of(noise() > 100), np.array(7), np.array(["text", "é"]), np.arange(6)[::-1]]
    for sent, received in zip(values, echo(values), strict=True):
        assert bits(received) == bits(sent)

    many = {f"layer{number}": torch.full((number % 7,), number) for number in range(5000)}
    received = echo(many)
    assert list(received) == list(many)
    assert all(torch.equal(received[name], tensor) for name, tensor in many.items())

    model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5), torch.nn.BatchNorm1d(5))
    model[1].weight = model[0].weight
    state = echo(model.state_dict())
    assert state["0.weight"] is state["1.weight"]
    assert {name: bits(each) for name, each in state.items()} == {
        name: bits(each) for name, each in model.state_dict().items()
    }


def test_different_views_of_one_memory_are_not_mistaken_for_each_other():
    import torch

    square = torch.arange(4.0).view(2, 2) * (1 + 2j)
    views = [square, square.T, square[0], square[:1], square.conj(), square.view(torch.int64), square.conj().imag]
    views.append(square.imag)
    assert [bits(each) for each in round_trip(views)] == [bits(each) for each in views]


def test_short_lived_tensors_are_not_mistaken_for_each_other():
    import torch

    class Lazy(dict):
        def __iter__(self):
            return iter(self.keys())

        def __getitem__(self, key):
            return torch.empty(0, key)

    received = round_trip([Lazy.fromkeys([width]) for width in range(1, 20)])
    assert [tensor.shape[1] for each in received for tensor in each.values()] == list(range(1, 20))


def test_parameter_arrives_as_a_plain_tensor():
    import torch

    received = round_trip(torch.nn.Parameter(torch.ones(2)) * 2)
    assert (type(received), received.requires_grad, received.tolist()) == (torch.Tensor, False, [2, 2])


@pytest.mark.parametrize("copy", [True, False])
def test_every_block_is_aligned_to_64_bytes(copy):
    import torch

    with Arena() as arena:
        arena.put([(torch.ones(size, dtype=torch.uint8)[1:], np.ones(size, np.uint8)[1:]) for size in range(2, 70)])
        pairs = arena.get() if copy else arena.view()
        assert [(tensor.data_ptr() % 64, array.ctypes.data % 64) for tensor, array in pairs] == [(0, 0)] * 68


def test_values_are_kept_after_reuse_growth_and_close():
    import torch

    with Arena() as arena:
        arena.put((torch.arange(100), np.arange(100), np.arange(2).view("i8,i8")[0]))
        tensor, array, scalar = arena.get()
        for size in 300, 1_000_000:
            arena.put(np.full(size, -1))
    assert tensor.tolist() == array.tolist() == list(range(100))
    assert scalar.item() == (0, 1)


def test_changing_what_was_put_or_got_changes_nothing_in_the_arena():
    import torch

    with Arena() as arena:
        sent = [torch.zeros(3), np.zeros(3)]
        arena.put(sent)
        for each in [*sent, *arena.get()]:
            each += 1
        assert [each.tolist() for each in arena.get()] == [[0, 0, 0]] * 2


def test_other_handle_follows_growth():
    with Arena() as arena, Arena.from_fd(arena.fileno()) as other:
        for size in 1, 100_000, 10, 3_000_000:
            arena.put(np.arange(size))
            assert np.array_equal(other.get(), np.arange(size))


def test_it_can_be_sent_down_a_pipe_to_a_running_child(fork):
    child = fork(ipc.receive_and_get)
    with Arena() as arena:
        arena.put({"a": 1})
        child.send(arena)
        assert child.result() == {"a": 1}
    resource_sharer.stop()


def test_it_can_be_opened_while_another_process_puts(fork):
    with Arena() as arena:
        fork(ipc.put_small_forever, arena).receive()
        for _ in range(20_000):
            Arena.from_fd(arena.fileno()).close()


def is_whole_or_why_not(arena):
    try:
        value = arena.get()
    except IpcError as error:
        return str(error).partition(":")[0]
    return value in ipc.LARGE_VALUES


def test_writer_killed_at_random_leaves_a_whole_value_or_none(fork):
    for _ in range(5):
        with Arena() as arena:
            writer = fork(ipc.put_forever, arena)
            writer.receive()
            writer.kill()
            assert is_whole_or_why_not(arena) in (True, "the arena is empty")


def test_writer_killed_after_copying_its_arrays_leaves_no_value(fork):
    with Arena() as arena:
        arena.put([np.zeros(9), "old"])
        writer = fork(ipc.put_and_pause_after_blocks, arena, [np.ones(9), "new"])
        writer.receive()
        writer.kill()
        with pytest.raises(IpcError, match="the last put did not finish"):
            arena.get()


def test_overwritten_bytes_give_a_value_or_an_ipc_error():
    import torch

    chance = random.Random(1)
    with Arena() as arena:
        arena.put({"t": torch.ones(2, 2), "a": np.zeros(2, "i2,f4"), "rest": ({1}, 1 << 70, 1j, np.int8(1))})
        whole = os.pread(arena.fileno(), 512, 0).rstrip(b"\0")
        refused = 0
        for _ in range(3000):
            os.pwrite(arena.fileno(), whole, 0)
            os.pwrite(arena.fileno(), chance.randbytes(1), chance.randrange(16, len(whole)))
            try:
                arena.get()
            except IpcError:
                refused += 1
    assert 0 < refused < 3000


def test_empty_and_closed_arenas_say_so():
    with Arena() as arena, pytest.raises(IpcError, match="is empty"):
        arena.get()
    arena.close()
    for attempt in arena.get, arena.fileno, lambda: arena.put(1):
        with pytest.raises(IpcError, match="is closed"):
            attempt()


def test_no_descriptor_is_left():
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(20):
        Arena().put(np.zeros(5000))
    assert len(os.listdir("/proc/self/fd")) <= before


def test_it_cannot_be_shrunk_under_a_reader():
    with Arena() as arena, pytest.raises(PermissionError):
        os.ftruncate(arena.fileno(), 0)


def test_other_layout_version_is_refused_with_both_named():
    with Arena() as arena:
        os.pwrite(arena.fileno(), (77).to_bytes(4, "little"), 12)
        with pytest.raises(IpcError, match=rf"version 77, but this pbbackend reads {native.LAYOUT_VERSION}$"):
            Arena.from_fd(arena.fileno())


def test_other_descriptors_are_refused():
    reading, writing = os.pipe()
    with open(__file__) as file, open(reading), open(writing, "w"):
        for fd in file.fileno(), reading, -1:
            with pytest.raises(IpcError, match="is not an arena"):
                Arena.from_fd(fd)
