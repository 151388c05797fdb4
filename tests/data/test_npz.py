"""Data in .npz files."""

import io
import tracemalloc
import zipfile

import numpy as np
import pytest

from pbbackend._runfolder.model_file import ModelInfo
from pbbackend.config import Config
from pbbackend.data import _limits, load
from pbbackend.data.sources import load_as_trained, load_for
from pbbackend.errors import DataError

X = np.arange(300, dtype=np.float64).reshape(100, 3)
Y = np.arange(100, dtype=np.uint8) % 5


@pytest.fixture
def save(tmp_path):
    def save(**arrays):
        np.savez_compressed(tmp_path / "set.npz", **arrays)
        return tmp_path / "set.npz"

    return save


@pytest.mark.parametrize(
    "names", ["train_x train_y test_x test_y", "x_train y_train x_test y_test", "X_train y_train X_test y_test"]
)
def test_both_parts_are_read_under_their_usual_names(save, names):
    data = load(
        str(save(**dict(zip(names.split(), (np.asfortranarray(X), Y[:, None], X[:2], Y[:2] + 5), strict=True))))
    )
    assert np.array_equal(data.train_x, X)
    assert np.array_equal(data.train_y, Y)
    assert data.train_x.flags.c_contiguous
    assert (len(data.test_x), data.classes, data.owners) == (2, 7, None)


@pytest.mark.parametrize(
    ("given", "stored", "scale"),
    [("uint8", "uint8", 1), (">f8", "float32", 1), ("int16", "int64", 1), ("bool", "float32", 1)],
)
def test_inputs_are_bytes_floats_or_token_ids(save, given, stored, scale):
    data = load(save(x=Y.astype(given), y=Y))
    assert (data.train_x.dtype, data.test_x.dtype, data.scale, data.train_y.dtype) == (stored, stored, scale, np.int64)


def for_run(path, *overrides, **use):
    return load_for(Config.from_dict({"data": {"source": str(path)}}, overrides), **{"has_own_model": False} | use)


def test_medmnist_keeps_its_three_parts_and_gets_a_channel_for_the_cnn(save):
    images = np.arange(100 * 64, dtype=np.uint8).reshape(100, 8, 8)
    parts = {"train": slice(60), "val": slice(60, 70), "test": slice(70, 100)}
    arrays = {f"{part}_images": images[rows] for part, rows in parts.items()}
    data = for_run(
        save(**arrays, **{f"{part}_labels": Y[rows, None] for part, rows in parts.items()}), "model.name=cnn"
    )
    assert np.array_equal(np.concatenate([data.train_x, data.val_x, data.test_x]), images[:, None])
    assert (len(data.val_y), data.test_y.tolist()) == (10, Y[70:].tolist())


@pytest.mark.parametrize("dtype", ["uint8", "int64", "int16"])
def test_channels_go_first_and_wide_pixels_become_bytes(save, dtype):
    images = np.random.default_rng(0).integers(0, 256, (100, 8, 9, 3)).astype(dtype)
    path = save(x_train=images, y_train=Y, x_test=images[:5], y_test=Y[:5])
    data = for_run(path)
    np.testing.assert_array_equal(data.train_x, images.transpose(0, 3, 1, 2).astype("u1"), strict=True)
    assert "channels moved first" in data.notes[-1]
    assert for_run(path, "data.channels_last=false").train_x.shape == images.shape
    assert for_run(path, has_own_model=True).train_x.dtype == ("uint8" if dtype == "uint8" else "int64")
    assert for_run(path, "data.scale=255", has_own_model=True).train_x.dtype == "uint8"
    info = ModelInfo(input_shape=(3, 8, 9), input_dtype="uint8", scale=255, outputs=5)
    np.testing.assert_array_equal(load_as_trained(path, info, Config())[0], data.test_x, strict=True)


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        (Y % 2 * 1.0, None),
        ((Y % 2 * 1.0)[:, None], None),
        (Y % 2 == 1, None),
        (np.eye(2)[Y % 2], None),
        (Y.astype(int) % 2 * 2 - 1, ("-1", "1")),
        (np.array(["no", "yes"])[Y % 2], ("no", "yes")),
    ],
)
def test_labels_of_any_type_become_classes_and_counts_become_floats(save, labels, names):
    data = for_run(save(x_train=X.astype("i2"), y_train=labels, x_test=X[:4].astype("i2"), y_test=labels[:4]))
    np.testing.assert_array_equal(data.train_y, (Y % 2).astype(np.int64), strict=True)
    np.testing.assert_array_equal(data.train_x, X.astype(np.float32), strict=True)
    assert (data.classes, data.class_names) == (2, names)


def test_whole_floats_stay_floats_for_any_other_loss_and_fractions_ask_for_one(save):
    path = save(x=X, y=Y * 1.0)
    assert for_run(path, "train.loss=mse").classes == for_run(path, has_own_loss=True).classes == 0
    with pytest.raises(DataError, match=r'set train\.loss = "mse"'):
        for_run(save(x=X, y=Y * 0.5))


def test_a_test_file_is_numbered_as_the_training_file_is(save, tmp_path):
    np.savez(tmp_path / "test.npz", x_test=X[:2], y_test=["c", "b"])
    data = load(save(x=X, y=np.array(list("abcde"))[Y]), test=tmp_path / "test.npz")
    assert (len(data.train_y), data.test_y.tolist()) == (100, [2, 1])


def test_float_targets_have_no_classes(save):
    data = load(save(x=X, y=X[:, :1]))
    assert (data.train_y.dtype, data.train_y.shape, data.classes) == (np.float32, (80, 1), 0)


def test_held_out_part_is_stratified_and_follows_the_seed(save):
    path = save(x=X, y=Y)
    data, again, other = (load(path, seed=seed, test_share=0.3) for seed in (1, 1, 2))
    assert np.abs(np.bincount(data.test_y) - 6).max() <= 1
    assert len(data.test_y) == 30
    assert sorted([*data.train_x[:, 0], *data.test_x[:, 0]]) == list(X[:, 0])
    assert np.array_equal(data.test_x[:, 0] // 3 % 5, data.test_y)
    assert np.array_equal(data.test_x, again.test_x)
    assert not np.array_equal(data.test_x, other.test_x)


def test_validation_rows_come_from_the_training_part_and_leave_the_test_rows_alone(save):
    path = save(x=X, y=Y, clients=np.arange(100) // 50)
    data, plain = load(path, validation_share=0.25), load(path)
    assert np.array_equal(data.test_x, plain.test_x)
    assert sorted([*data.train_x[:, 0], *data.val_x[:, 0]]) == list(plain.train_x[:, 0])
    assert (len(data.val_y), plain.val_y) == (20, None)
    assert np.array_equal(data.val_owners, data.val_x[:, 0] // 150)
    assert np.array_equal(load(data).val_x, data.val_x)


def test_owners_are_numbered_and_each_keeps_a_row(save):
    names = np.array([f"writer {min(row, 40):02}" for row in range(100)])
    data = load(save(x=X, y=Y, clients=names), test_share=0.9)
    assert np.array_equal(data.owners, np.arange(41))
    assert np.array_equal(np.minimum(data.train_x[:, 0] // 3, 40), data.owners)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"pictures": X}, "it holds pictures, but needs train_x"),
        ({"x": X}, "it holds x, but no y"),
        ({"x": X, "y": Y, "x_test": X}, "it holds x_test, but no y_test"),
        ({"x": X, "y": Y[:9]}, "100 rows, but its y has 9"),
        ({"x": X[:0], "y": Y[:0]}, "holds no samples"),
        ({"x": X[:1], "y": Y[:1]}, "only one sample"),
        ({"x": X.astype(str), "y": Y}, "x holds text"),
        ({"x": X, "y": Y.astype(int) - 1}, "label is -1"),
        ({"x": X, "y": np.where(Y == 3, np.nan, 0)}, "NaN or infinity, first in row 3"),
        ({"x": X, "y": Y.astype(int) * 10**12}, "the limit is 1,000,000 classes"),
        ({"x": X.astype(object), "y": Y}, "pickled objects"),
        ({"x": X, "y": Y, "clients": Y[:9]}, "100 training rows, but"),
        ({"x": X, "y": Y, "test_x": X[:, :2], "test_y": Y}, "is 3 of float32, but a test x is 2 of float32"),
    ],
)
def test_unusable_content_is_named(save, arrays, message):
    with pytest.raises(DataError, match=rf"set\.npz: .*{message}"):
        load(save(**arrays))


def test_header_that_claims_a_terabyte_allocates_nothing(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "|u1", "fortran_order": False, "shape": (10**12,)})
    with zipfile.ZipFile(tmp_path / "set.npz", "w") as archive:
        for name in ("x.npy", "y.npy"):
            archive.writestr(name, header.getvalue() + b"abc")
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match=r"declares 1,000,000,000,000 bytes .* only 3 follow"):
            load(tmp_path / "set.npz")
        assert tracemalloc.get_traced_memory()[1] < 2e6
    finally:
        tracemalloc.stop()


def test_array_that_would_unpack_past_the_limit_is_not_read(save, monkeypatch):
    path = save(x=np.zeros((4, 10**6), dtype=np.int8), y=Y[:4])
    monkeypatch.setattr(_limits, "ARRAY_BYTES", 10**7)
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match=r"x would take 32,000,000 bytes .* the limit is 10,000,000"):
            load(path)
        assert tracemalloc.get_traced_memory()[1] < 1e6
    finally:
        tracemalloc.stop()


def test_compression_that_cannot_be_unpacked_by_pieces_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "set.npz", "w", zipfile.ZIP_BZIP2) as archive:
        for name in ("x.npy", "y.npy"):
            archive.writestr(name, b"")
    with pytest.raises(DataError, match="x is compressed as numpy never does"):
        load(tmp_path / "set.npz")


def test_damage_anywhere_is_refused_or_harmless(save):
    path = save(x=X[:10], y=Y[:10])
    whole, expected = path.read_bytes(), load(path).train_x
    for place in range(len(whole)):
        path.write_bytes(whole[:place])
        with pytest.raises(DataError):
            load(path)
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0xFF]) + whole[place + 1 :])
        try:
            found = load(path).train_x
        except DataError:
            continue
        assert np.array_equal(found, expected)
