import os
import stat
import subprocess
import sys

import pytest

import pbbackend as pb
from pbbackend._core import native
from pbbackend.ipc import Condition, IpcError, Lock, Ring, Segment, shm
from support import ipc

KINDS = pytest.mark.parametrize("make", [lambda: Segment(8), Lock, Condition, Ring], ids=lambda make: make.__name__)


def test_bytes_are_shared_with_a_child(start):
    with Segment(5000) as segment:
        assert segment.buffer == bytes(5000)
        segment.buffer[:4] = b"ping"
        assert start(ipc.swap_bytes, segment, b"pong").result() == b"ping"
        assert segment.buffer[:4] == b"pong"
        assert ipc.path_of(segment).exists(), "only its maker removes the name"


def test_view_outlives_the_segment():
    with Segment(4) as segment:
        view = segment.buffer
    segment.close()
    with pytest.raises(IpcError, match="is closed"):
        _ = segment.buffer
    del segment
    view[:] = b"kept"
    assert view == b"kept"


@KINDS
def test_name_is_private_and_is_removed_when_its_creator_closes(make):
    shared = make()
    path, kind = ipc.path_of(shared), type(shared)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    kind.open(shared.name).close()
    assert path.exists()
    del shared
    with pytest.raises(IpcError, match="does not exist"):
        kind.open(path.name)


@KINDS
def test_no_descriptor_or_mapping_is_left(make):
    before = len(os.listdir("/proc/self/fd"))
    shared = make()
    name = shared.name
    type(shared).open(name)
    del shared
    assert len(os.listdir("/proc/self/fd")) <= before
    with open("/proc/self/maps") as maps:
        assert name not in maps.read()


def test_names_are_removed_at_exit():
    script = "from pbbackend.ipc import *; kept = Segment(1), Lock(), Ring(); kept[1].acquire()\n"
    script += "print(*(each.name for each in kept))"
    names = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout.split()
    assert len(names) == 3
    assert not set(names) & set(shm.names())


@KINDS
def test_other_layout_version_is_refused_with_both_named(make):
    shared = make()
    ipc.overwrite(shared, 12, (77).to_bytes(4, "little"))
    with pytest.raises(IpcError, match=rf"layout version 77, .* reads version {native.LAYOUT_VERSION}\b"):
        type(shared).open(shared.name)


@KINDS
def test_overwritten_header_is_refused(make):
    shared = make()
    ipc.overwrite(shared, 0, b"junk")
    with pytest.raises(IpcError, match="is damaged"):
        type(shared).open(shared.name)


def test_other_kind_is_refused():
    with Segment(4096) as segment, pytest.raises(IpcError, match="is not a lock"):
        Lock.open(segment.name)


@pytest.mark.parametrize("name", ["", "other", "pbbackend-segment-0123456789abcdef/..", None])
def test_foreign_name_is_refused(name):
    with pytest.raises(IpcError, match="is not the name of a pbbackend segment"):
        Segment.open(name)


@pytest.mark.parametrize("size", [0, -1, 1.5, "8", None, 1 << 70])
def test_bad_size_is_refused(size):
    with pytest.raises(pb.Error, match="size_bytes is"):
        Segment(size)


def test_too_little_room_is_an_error_with_figures(monkeypatch):
    def no_room(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", no_room)
    with pytest.raises(IpcError, match=r"/dev/shm is too small: 1,128 bytes are needed and [\d,]+ are free"):
        Segment(1000)


def test_import_loads_neither_torch_nor_numpy():
    script = "import sys; from pbbackend.ipc import Arena; arena = Arena(); arena.put({'a': (1, 2)}); arena.get()\n"
    script += "assert not {'torch', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
