"""Folders of images, LEAF's JSON, and Hugging Face's folders."""

import io
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from pbbackend.config import Config
from pbbackend.data import _limits, load
from pbbackend.data.sources import load_for
from pbbackend.errors import DataError


@pytest.fixture(autouse=True)
def _work_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def place(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    return Path(name)


def picture(name, value, shape=(4, 6, 3), dtype=np.uint8, **options):
    Image.fromarray(np.full(shape, value, dtype)).save(place(name), **options)


def test_each_folder_is_a_class():
    for number in range(5):
        picture(f"pets/dog/{number}.PNG", (200, 100, 0))
        picture(f"pets/cat/young/{number}.bmp", 50, (4, 6))
    for name in "pets/cat/.DS_Store", "pets/cat/._1.png", "pets/.cache/a.png", "pets/dog/notes.txt":
        place(name).write_text("x")
    data = load("pets")
    assert (data.class_names, data.train_x.shape, data.scale) == (("cat", "dog"), (8, 3, 4, 6), 255)
    assert np.array_equal(data.train_x[:, :, 0, 0], np.array([[50, 50, 50], [200, 100, 0]])[data.train_y])
    assert data.notes[-1] == "left out: dog/notes.txt (not images)"


def test_folders_of_parts_are_kept_and_grey_stays_grey():
    for name in "train/a/1", "train/b/1", "val/a/1", "Test/b/1", "Test/b/2":
        picture(f"set/{name}.png", 0x8000, (4, 4), np.uint16)
    data = load("set")
    assert (data.train_y.tolist(), data.val_y.tolist(), data.test_y.tolist()) == ([0, 1], [0], [1, 1])
    assert np.array_equal(data.train_x, np.full((2, 1, 4, 4), 128))
    assert load("set/train", test="set/Test").test_y.tolist() == [1, 1]
    picture("set/Test/c/1.png", 0, (4, 4))
    with pytest.raises(DataError, match='the test part has the class "c"'):
        load("set")


def test_images_of_other_sizes_ask_for_one_and_photos_are_turned_upright(monkeypatch):
    turned = Image.Exif()
    turned[0x0112] = 6
    picture("set/a/1.jpg", 0, (200, 100, 3), exif=turned)
    picture("set/b/1.png", 0, (100, 200, 3))
    assert load("set").train_x.shape == (1, 3, 100, 200)
    picture("set/b/2.png", 0, (9, 9, 3))
    place("set/users.json").write_text('{"users": [{"name": "ann"}]}')
    with pytest.raises(DataError, match=r"2\.png: it is 9x9 pixels, but .* set data\.image_size = \[32, 64\]"):
        load("set")
    assert load("set", image_size=[32, 64]).train_x.shape == (2, 3, 32, 64)
    Path("set/b/2.png").write_bytes(Path("set/b/1.png").read_bytes()[:70])
    with pytest.raises(DataError, match=r"2\.png: cannot read the image"):
        load("set")
    monkeypatch.setattr(_limits, "ARRAY_BYTES", 1000)
    with pytest.raises(DataError, match=r"180,000 bytes.*image_size = \[5, 10\]"):  # Before any is decoded.
        load("set")
    picture("set/b/2.png", 0, (9, 9, 3))
    assert load("set", image_size=[5, 10]).train_x.shape == (2, 3, 5, 10)


def leaf(name, users, /, **changes):
    content = {"users": list(users), "num_samples": [len(y) for _, y in users.values()]}
    content["user_data"] = {user: {"x": x, "y": y} for user, (x, y) in users.items()}
    place(name).write_text(json.dumps(content | changes))


def test_leaf_gives_each_user_its_training_and_test_samples():
    leaf("data/train/all_data_1_train_9.json", {"f2": ([[0.5] * 64], [2.0])})
    leaf("data/train/all_data_0_train_9.json", {"f1": ([[1] * 64, [0] * 64], [0, 1]), "empty": ([], [])})
    leaf("data/test/all_data_0_test_9.json", {"f2": ([[0.25] * 64], [1]), "f1": ([[0.75] * 64], [0])})
    leaf("data/all_data/all_data_0.json", {})
    picture("data/raw_data/by_class/4a/1.png", 0)
    data = load_for(Config.from_dict({"data": {"source": "data"}, "model": {"name": "cnn"}}), has_own_model=False)
    assert (data.owner_names, data.owners.tolist(), data.test_owners.tolist()) == (("f1", "f2"), [0, 0, 1], [0, 1])
    assert (data.train_x.shape, data.train_y.tolist(), data.classes) == ((3, 1, 8, 8), [0, 1, 2], 3)
    assert data.test_x[:, 0, 0, 0].tolist() == [0.75, 0.25]


def test_celeba_s_names_are_read_as_images():
    for number in range(4):
        picture(f"data/raw/img_align_celeba/{number}.png", 10 * number)
    leaf("data/train/a.json", {"9": (["2.png"], [1.0]), "10": (["1.png", "0.png"], [0.0, 1.0])})
    leaf("data/test/a.json", {"9": (["3.png"], [0.0])})
    data = load_for(Config.from_dict({"data": {"source": "data", "image_size": [2, 2]}}))
    assert (data.train_x[:, 0, 0, 0].tolist(), data.train_y.tolist(), data.classes) == ([10, 0, 20], [0, 1, 1], 2)
    assert (data.test_x.tolist(), data.scale, data.owners.tolist()) == ([[[[30] * 2] * 2] * 3], 255, [0, 0, 1])
    Path("data/raw/img_align_celeba").rename("data/images")
    assert load("data/train/a.json", test="data/test/a.json").test_x.shape == (1, 3, 4, 6)
    Path("data/images/0.png").unlink()
    with pytest.raises(DataError, match=r"0\.png: cannot read the image"):
        load("data")


def test_sent140_gives_the_text_of_each_tweet():
    def tweet(text):
        return ["1467810369", "Mon Apr 06 22:19:45 PDT 2009", "NO_QUERY", "ann", text, "training"]

    leaf("data/train/a.json", {"ann": ([tweet("you &amp; me"), tweet("é" + "a" * 200)], [1, 0])})
    leaf("data/test/a.json", {"ann": ([tweet("")], [1])})
    place("data/raw_data/training.csv").write_text("0,1\n")
    data = load("data")
    assert data.train_x.tolist() == [list(b"you & me".ljust(140, b"\0")), [0, *b"a" * 139]]
    assert (data.train_y.tolist(), data.classes, data.test_x.tolist(), data.warnings) == ([1, 0], 2, [[0] * 140], ())
    assert "embedding" in load_for(Config.from_dict({"data": {"source": "data"}}), has_own_model=False).warnings[0]
    with pytest.raises(DataError, match="image_size is set"):
        load("data", image_size=[2, 2])


def test_leaf_s_text_is_read_as_characters():
    leaf("train.json", {"KING": (["To b", "o be"], ["e", "é"])})
    leaf("test.json", {"KING": (["or n"], ["o"])})
    data = load("train.json", test="test.json")
    assert (data.train_x[0].tolist(), data.train_y.tolist(), data.classes) == (list(b"To b"), [ord("e"), 0], 128)
    assert (data.test_y.tolist(), data.test_owners.tolist()) == ([ord("o")], [0])


@pytest.mark.parametrize(
    ("users", "changes", "message"),
    [
        ({"a": ([[1], [2]], [0])}, {}, 'user "a" has 2 of x and 1 of y'),
        ({"a": ([[1]], [0])}, {"num_samples": [5]}, "num_samples says 5"),
        ({"a": ([[1]], [0])}, {"users": ["a", "b"]}, 'only one has "b"'),
        ({"a": ([[1], [2, 3]], [0, 1])}, {}, "all of one length"),
        ({"a": (["1.jpg", "2.jpg"], [0, 1])}, {}, 'images such as "1.jpg", which is not found'),
        ({"a": ([[["<BOS>", "hi"]]], [{"target_tokens": []}])}, {}, "needs a vocabulary.*own code"),
        ({"a": (["hi", "hello"], [0, 1])}, {}, "needs a vocabulary.*own code"),
        ({"a": ([[1]], [0]), "b": ([[1, 2]], [0])}, {}, 'the samples of user "b" are 2, but those of "a" are 1'),
        ({"a": ([[1], [2]], [0, None])}, {}, "must have a number or a text"),
    ],
)
def test_faults_in_leaf_s_files_are_named(users, changes, message):
    leaf("a.json", users, **changes)
    with pytest.raises(DataError, match=message):
        load("a.json")


def hugging_face(columns):
    features = {"kind": {"names": ["zebra", "ant", "moth"], "_type": "ClassLabel"}}
    return pa.table(columns, metadata={"huggingface": json.dumps({"info": {"features": features}})})


def save_to_disk(folder, table, name="data-00000-of-00001"):
    place(f"{folder}/state.json").write_text("{}")
    with pa.ipc.new_stream(f"{folder}/{name}.arrow", table.schema) as file:
        file.write_table(table)


def test_a_saved_data_set_keeps_its_parts_and_its_class_numbers():
    save_to_disk("set/train", hugging_face({"kind": [1, 0], "legs": [6, 4]}), "data-00000-of-00002")
    save_to_disk("set/train", hugging_face({"kind": [0, -1], "legs": [4, 9]}), "data-00001-of-00002")
    save_to_disk("set/train", hugging_face({"other": [1]}), "cache-1f")
    save_to_disk("set/test", hugging_face({"kind": [2], "legs": [6]}))
    save_to_disk("set/unsupervised", hugging_face({"kind": [-1], "legs": [6]}))
    data = load("set")
    assert (data.class_names, data.train_y.tolist(), data.test_y.tolist()) == (("zebra", "ant", "moth"), [1, 0, 0], [2])
    assert ["no value for the label" in data.warnings[0], "unsupervised" in data.warnings[1]] == [True, True]
    save_to_disk("set/test", hugging_face({"kind": [-1], "legs": [6]}))
    assert "it has no labels" in load("set").warnings[-1]
    assert load("set/train").classes == 3


def test_a_repository_of_parquet_files_may_hold_images_or_lists():
    def png(value):
        Image.fromarray(np.full((4, 4), value, np.uint8)).save(content := io.BytesIO(), "PNG")
        return {"bytes": content.getvalue(), "path": None}

    for part, kinds in {"train": [0, 1, 2], "test": [1]}.items():
        columns = {"image": [png(100 * kind) for kind in kinds], "kind": kinds, "vector": [[k, 0.5] for k in kinds]}
        pq.write_table(hugging_face(columns), place(f"set/data/{part}-00000-of-00001.parquet"))
    with pytest.raises(DataError, match=r'could each be the input; set data\.ignore = \["vector"\]'):
        load("set")
    data = load("set", ignore="vector")
    assert (data.train_x[:, 0, 0, 0].tolist(), data.test_x.shape, data.scale) == ([0, 100, 200], (1, 1, 4, 4), 255)
    assert load("set", ignore="image").test_x.tolist() == [[1, 0.5]]
    pq.write_table(hugging_face(columns), place("set/other/train.parquet"))
    with pytest.raises(DataError, match="it holds several data sets, in data, other; name one"):
        load("set")
