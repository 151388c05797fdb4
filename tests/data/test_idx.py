"""IDX folders, whole and damaged."""

import gzip
import struct
import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest

from pbbackend.data import load
from pbbackend.errors import DataError

TRAIN_IMAGES, TRAIN_LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"
TEST_IMAGES, TEST_LABELS = "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"
ARRAYS = {
    TRAIN_IMAGES: np.arange(60, dtype=np.uint8).reshape(5, 3, 4),
    TRAIN_LABELS: np.array([0, 1, 2, 1, 0], dtype=np.uint8),
    TEST_IMAGES: np.arange(232, 256, dtype=np.uint8).reshape(2, 3, 4),
    TEST_LABELS: np.array([255, 0], dtype=np.uint8),
}


def header(*shape, element=8):
    return struct.pack(f">2xBB{len(shape)}I", element, len(shape), *shape)


def encode(array):
    return header(*array.shape) + array.tobytes()


def write_set(folder, *, rename=str, pack=bytes):
    folder.mkdir(exist_ok=True)
    for name, array in ARRAYS.items():
        (folder / rename(name)).write_bytes(pack(encode(array)))


def assert_whole(data):
    np.testing.assert_array_equal(data.train_x, ARRAYS[TRAIN_IMAGES][:, None], strict=True)
    np.testing.assert_array_equal(data.test_x, ARRAYS[TEST_IMAGES][:, None], strict=True)
    np.testing.assert_array_equal(data.train_y, ARRAYS[TRAIN_LABELS].astype(np.int64), strict=True)
    np.testing.assert_array_equal(data.test_y, ARRAYS[TEST_LABELS].astype(np.int64), strict=True)
    assert (data.scale, data.classes) == (255, 256)
    assert data.train_x.flags.writeable


@contextmanager
def allocating_under(limit_bytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit_bytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("subfolder", ["", "raw"])
@pytest.mark.parametrize("separator", ["-idx", ".idx"])
@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_every_layout_reads_the_same(tmp_path, subfolder, separator, suffix, pack):
    write_set(tmp_path / subfolder, rename=lambda name: name.replace("-idx", separator) + suffix, pack=pack)
    assert_whole(load(str(tmp_path)))


def test_names_are_read_in_any_case(tmp_path):
    write_set(tmp_path / "RAW", rename=lambda name: f"{name}.gz".upper(), pack=gzip.compress)
    assert_whole(load(tmp_path))


def test_misspelt_file_is_pointed_out(tmp_path):
    write_set(tmp_path)
    (tmp_path / TEST_LABELS).rename(tmp_path / "test-labels-idx1-ubyte")
    with pytest.raises(DataError, match=f"cannot find {TEST_LABELS} .* the nearest is test-labels-idx1-ubyte"):
        load(tmp_path)


@pytest.mark.parametrize("shape", [(2**20, 2**10, 2**4), (50_000_001, 1, 1)])
def test_file_that_is_as_large_as_it_claims_is_refused_unread_past_the_limits(tmp_path, shape):
    write_set(tmp_path)
    with (tmp_path / TRAIN_IMAGES).open("wb") as file:
        file.write(header(*shape))
        file.truncate(16 + np.prod(shape))
    with allocating_under(1 << 20), pytest.raises(DataError, match=f"{TRAIN_IMAGES}: .* the limit is"):
        load(tmp_path)


def test_gzip_in_several_members_is_read_whole(tmp_path):
    write_set(tmp_path, pack=lambda content: gzip.compress(content[:6]) + gzip.compress(content[6:]))
    assert_whole(load(tmp_path))


def test_folder_with_the_name_of_a_file_is_passed_over(tmp_path):
    write_set(tmp_path, rename="{}.gz".format, pack=gzip.compress)
    (tmp_path / TRAIN_IMAGES).mkdir()
    assert_whole(load(tmp_path))


def test_stray_file_is_not_mixed_into_the_set_in_raw(tmp_path):
    write_set(tmp_path / "raw")
    (tmp_path / TRAIN_LABELS).write_bytes(header(5) + bytes(5))
    assert_whole(load(tmp_path))


def test_missing_folder_is_named_on_one_line(tmp_path):
    with pytest.raises(DataError, match=r"gone\\n: no such folder"):
        load(tmp_path / "gone\n")


def test_missing_file_is_named(tmp_path):
    write_set(tmp_path)
    (tmp_path / TEST_LABELS).unlink()
    with pytest.raises(DataError, match=f"cannot find {TEST_LABELS} "):
        load(tmp_path)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"<html>\n<body>404", "not an IDX file"),
        (header(2, 3, 4) + bytes(23), "truncated or damaged: its header declares 24 bytes"),
        (header(2, 3, 4) + bytes(25), "goes on after the 24 bytes"),
        (header(2, 3, 4, element=0x0D) + bytes(96), "float32, but only uint8"),
        (header(2) + bytes(2), "1-dimensional, but images are 3-dimensional"),
        (header(0, 3, 4), "holds no data"),
        (header(3, 3, 4) + bytes(36), f"3 images, but {TEST_LABELS} holds 2 labels"),
        (header(2, 4, 3) + bytes(24), f"4x3, but those of {TRAIN_IMAGES} are 3x4"),
    ],
)
def test_bad_file_is_named_with_the_cause(tmp_path, pack, content, cause):
    write_set(tmp_path)
    (tmp_path / TEST_IMAGES).write_bytes(pack(content))
    with pytest.raises(DataError, match=f"{TEST_IMAGES}: .*{cause}"):
        load(tmp_path)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_file_cut_at_any_byte_is_refused(tmp_path, pack):
    write_set(tmp_path, pack=pack)
    whole = (tmp_path / TRAIN_IMAGES).read_bytes()
    for length in range(len(whole)):
        (tmp_path / TRAIN_IMAGES).write_bytes(whole[:length])
        with pytest.raises(DataError, match=f"{TRAIN_IMAGES}: truncated"):
            load(tmp_path)


def test_any_altered_byte_of_gzipped_content_is_noticed(tmp_path):
    write_set(tmp_path, pack=gzip.compress)
    whole = (tmp_path / TRAIN_IMAGES).read_bytes()
    for position in range(10, len(whole)):  # The checksum does not cover gzip's own header.
        altered = bytearray(whole)
        altered[position] ^= 0xFF
        (tmp_path / TRAIN_IMAGES).write_bytes(altered)
        with pytest.raises(DataError, match=TRAIN_IMAGES):
            load(tmp_path)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("shape", [(2**20, 2**10, 2**10), (2**32 - 1,) * 3, (50, 1000, 1000)])
def test_size_that_a_header_only_claims_is_not_allocated(tmp_path, pack, shape):
    write_set(tmp_path)
    (tmp_path / TRAIN_IMAGES).write_bytes(pack(header(*shape) + np.random.default_rng(0).bytes(100_000)))
    with allocating_under(2 << 20), pytest.raises(DataError, match="its header declares"):
        load(tmp_path)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_large_set_is_held_once(tmp_path, pack):
    write_set(tmp_path)
    images = np.zeros((5, 2000, 2000), dtype=np.uint8)
    (tmp_path / TRAIN_IMAGES).write_bytes(pack(encode(images)))
    (tmp_path / TEST_IMAGES).write_bytes(pack(encode(images[:2])))
    with allocating_under(1.25 * (images.nbytes + images[:2].nbytes)):
        load(tmp_path)
