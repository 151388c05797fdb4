"""What a table is read as, however it was saved."""

import gzip
import json
import re
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pytest
from safetensors import safe_open

from pbbackend.data import load
from pbbackend.errors import DataError
from pbbackend.federation import Config, Federation

ROOT = Path(__file__).parents[2]
CLEAN = "Länge,price,label\n" + "".join(
    f"{row}.5,{1000 + 250 * row}.25,{('grün', 'café', 'Weiß')[row % 3]}\n" for row in range(12)
)
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
FORMS = {
    "byte order mark": CLEAN.encode("utf-8-sig"),
    "gzip": gzip.compress(CLEAN.encode()),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.strip(),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " , "),
    "quotes": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN),
    "upper case header": CLEAN.replace("label", " LABEL"),
    "decomposed accent": CLEAN.replace("é", "e\u0301", 1),
    "decimal commas": GERMAN,
    "quoted decimal commas": re.sub(r"(\d+)\.(\d+)", r'"\1,\2"', CLEAN),
    "thousands with points": re.sub(r";(\d)(\d{3})", r";\1.\2", GERMAN),
    "thousands with spaces": re.sub(r";(\d)(\d{3})", ";\\1\u202f\\2", GERMAN),
    "thousands with commas": re.sub(r",(\d)(\d{3}\.25)", r',"\1,\2"', CLEAN),
    "separator hint": "sep=;\n" + GERMAN,
    "empty rows": "\n" + GERMAN.replace("\n", "\n;;\n\n"),
    "empty columns": re.sub(r"(?m)^(.+)$", r",\1,,", CLEAN),
    "title": "Results of 2024, final;;\nYear;2024;\n;;\n" + GERMAN,
    "title as wide as the table": "Red, green, and white\n" + CLEAN,
    "no header": CLEAN.partition("\n")[2],
    "no header and decimal commas": GERMAN.partition("\n")[2],
    "title and no header": "Results\n" + CLEAN.partition("\n")[2],
    "numbers in the header": CLEAN.replace("Länge,price", "400,410"),
    "single spaces": CLEAN.replace(",", " "),
    "aligned with spaces": re.sub(r"([^,\n]+),?", lambda cell: cell[1].rjust(12), CLEAN),
    "spaces and decimal commas": GERMAN.replace(";", " "),
    "doubled tabs": CLEAN.replace(",", "\t").replace("\tgrün", "\t\tgrün"),
    "tabs, some at the end, and thousands with spaces": re.sub(
        r"\t(\d)(\d{3})", r"\t\1 \2", CLEAN.partition("\n")[2].replace(",", "\t").replace("café", "café\t")
    ),
    "numpy.savetxt": "# " + CLEAN.replace(",", " "),
    "title above spaces": "Results of the first three trials\n" + CLEAN.replace(",", " "),
    "R's write.table": "".join(
        f"{row or ''} {line}".lstrip() for row, line in enumerate(CLEAN.replace(",", " ").splitlines(keepends=True))
    ),
    "quotes after spaces": re.sub(r",(\D+)\n", r', "\1"\n', CLEAN),
    "separators after some rows": CLEAN.replace("café\n", "café,,\n"),
    "a line of spaces": CLEAN.replace("café\n", "café\n  \n"),
    "the end mark of DOS": CLEAN + "\x1a",
    "units": CLEAN.replace("label\n", "label\nmm,EUR,\n"),
    "totals": CLEAN + "72,28503,Total\n",
    "totals with no word": CLEAN + "72,28503,\n",
    "a note below": CLEAN + ",,\nSource: our own,,\n",
    "row names": "".join(f"{row or ''},{line}" for row, line in enumerate(CLEAN.splitlines(keepends=True))),
}


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "mes données.CSV"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load(str(path), **options)

    return read


def samples(data):
    """Every row as the file had it, sorted."""
    mean, deviation = data.x_scaling
    x = np.concatenate([data.train_x, data.test_x]).astype(float) * deviation + mean
    y = np.concatenate([data.train_y, data.test_y]).tolist()
    labels = [data.class_names[number] for number in y] if data.class_names else y
    return sorted((*row, label) for row, label in zip(x.round(2).tolist(), labels, strict=True))


def train(tmp_path, *overrides):
    config = Config.load(ROOT / "examples/pumps.toml", ["runtime.executor=inline", "train.rounds=10", *overrides])
    return Federation(config, out=tmp_path / "run").run()


def test_values_are_those_of_the_file_and_standardized_by_the_training_part(read):
    data = read(CLEAN, test_share=0.25)
    assert samples(data) == [(row + 0.5, 1000.25 + 250 * row, ("grün", "café", "Weiß")[row % 3]) for row in range(12)]
    assert (data.class_names, sorted(data.test_y)) == (("café", "grün", "Weiß"), [0, 1, 2])
    np.testing.assert_allclose([data.train_x.mean(axis=0), data.train_x.std(axis=0)], [[0, 0], [1, 1]], atol=1e-6)
    assert samples(load(data)) == samples(data)


@pytest.mark.parametrize("form", FORMS)
def test_file_reads_the_same_however_it_was_saved(read, form):
    data, clean = read(FORMS[form]), read(CLEAN)
    assert data.class_names == clean.class_names
    for name in ("train_x", "train_y", "test_x", "test_y"):
        np.testing.assert_array_equal(getattr(data, name), getattr(clean, name), strict=True)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32", "cp1252", "cp850", "UTF-8-SIG"])
@pytest.mark.parametrize("text", [GERMAN, FORMS["aligned with spaces"]], ids=["regular", "aligned"])
def test_other_encodings_are_read_when_they_are_named(read, text, encoding):
    assert samples(read(text.encode(encoding), encoding=encoding)) == samples(read(CLEAN))


def test_every_format_gives_the_same_numbers(tmp_path):
    colours = ["red", "blue", "", "red", "blue"]
    rows = [
        f"{at % 3},{at * 1.125 if at % 7 else ''},{colours[at % 5]},{at % 4 > 0},{'ny'[at % 2]}" for at in range(60)
    ]
    (tmp_path / "a.csv").write_text("\n".join(["site,size,colour,fits,label", *rows]))
    frame, clean = pd.read_csv(tmp_path / "a.csv"), load(tmp_path / "a.csv", client="site")
    assert clean.feature_names == ("size", "fits", "size=", "colour=blue", "colour=red", "colour=")
    frame.to_parquet(tmp_path / "a.parquet")
    frame.set_axis(frame.index.to_numpy()[::-1] ** 2).to_parquet(tmp_path / "index.parquet")
    frame.to_feather(tmp_path / "a.feather")
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    frame.to_excel(tmp_path / "a.xlsx", startrow=2, startcol=1)
    files = [tmp_path / name for name in ("a.parquet", "index.parquet", "a.feather", "a.jsonl", "a.xlsx")]
    typed = frame.astype({"colour": "category", "site": str, "size": "Float32"})
    for source in *files, frame, typed, frame.set_index("site"), pa.Table.from_pandas(frame), lambda: frame:
        data = load(source, client="site")
        for name in "feature_names", "class_names", "owner_names", "train_x", "train_y", "test_x", "owners":
            np.testing.assert_array_equal(getattr(data, name), getattr(clean, name), err_msg=f"{name} of {source}")


def test_a_run_with_no_table_imports_no_table_library(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.eye(9), y=np.arange(9) % 2)
    code = "import sys, pbbackend.federation._data_info, pbbackend.data as d; d.load('digits'); d.load('a.npz'); "
    code += "print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert {"pbbackend.data.columns", "pyarrow", "openpyxl", "pandas"} & set(loaded.stdout.split()) == {
        "pbbackend.data.columns"
    }


def test_a_long_table_has_the_values_of_its_file_in_every_part(tmp_path):
    rng = np.random.default_rng(0)
    rows = np.arange(70_000)
    frame = pd.DataFrame({"row": rows, "note": [f"n{row}" for row in rows], "kind": rng.choice(list("abc"), len(rows))})
    frame = frame.assign(size=np.where(rows % 11, rows % 13, np.nan), label=np.where(rows % 1000, rows % 2, np.nan))
    pyarrow.csv.write_csv(pa.Table.from_pandas(frame), tmp_path / "a.csv")
    data = load(tmp_path / "a.csv", numbers="row", validation_share=0.1)
    x = np.concatenate([data.train_x, data.test_x, data.val_x]).astype(float) * data.x_scaling[1] + data.x_scaling[0]
    found = frame.loc[x[:, 0].round().astype(int)]
    assert sorted(found.row) == list(frame.row[frame.label.notna()])
    expected = [
        found["size"].fillna(data.columns.numbers[1].fill),
        found["size"].isna(),
        *(found.kind == k for k in "abc"),
    ]
    np.testing.assert_allclose(x[:, 1:], np.column_stack(expected), atol=1e-5)
    assert np.array_equal(np.concatenate([data.train_y, data.test_y, data.val_y]), found.label)


def test_held_out_rows_follow_the_seed(read):
    first, again, other = (read(CLEAN, seed=seed).test_x.tolist() for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("header", "options", "first"),
    [
        ("a,b,c", {}, (1, 2, 3)),
        ("a,Label,c", {}, (1, 3, 2)),
        ("a,label,c", {"label": "A"}, (2, 3, 1)),
        ("0,1,2\n1.5,2,3", {}, (1, 2, 3)),
        ("0,1,2", {}, (0, 1, 2)),
        ("", {"label": 1}, (2, 3, 1)),
        ("a,b,c", {"ignore": "c"}, (1, 2)),
        ("a,b,client", {}, (1, 2)),
        ("a,b,c", {"client": 1}, (2, 3)),
    ],
)
def test_label_is_the_chosen_column_or_the_one_named_label_or_the_last(read, header, options, first):
    assert samples(read(f"{header}\n" + "1,2,3\n4,5,6\n" * 2, **options))[0] == first


@pytest.mark.parametrize(
    ("labels", "classes", "names"),
    [
        (["1", "3.0"], 4, None),
        (["1", "-1"], 2, ("-1", "1")),
        (["2024", "2023"], 2, ("2023", "2024")),
        (["TRUE", "FALSE"], 2, ("FALSE", "TRUE")),
        (["a", "A", "10", "9"], 4, ("9", "10", "A", "a")),
        (["target", "other"], 2, ("other", "target")),
    ],
)
def test_labels_become_classes(read, labels, classes, names):
    data = read("".join(f"{row},{label}\n" for row, label in enumerate(labels * 3)))
    assert (data.classes, data.class_names, len(data.train_y) + len(data.test_y)) == (classes, names, 3 * len(labels))


@pytest.mark.parametrize("step", [0.5, 1000])
def test_fractions_and_whole_numbers_that_do_not_repeat_become_targets(read, step):
    data = read("".join(f"{row},{row * step}\n" for row in range(30)))
    mean, deviation = data.y_scaling
    assert data.classes == 0
    targets = np.sort(np.concatenate([data.train_y, data.test_y])) * deviation + mean
    np.testing.assert_allclose(targets / step, np.arange(30), atol=1e-4)


@pytest.mark.parametrize(
    ("content", "first"),
    [
        ("1.234;a\n2000,5;b", 1234),
        ("1,25;a\n2,345;b", 1.25),
        ("1.254;a\n7.5;b", 1.25),
        ("1.254,a\n7,b", 1.25),
        ("\u22121e1,a\nTRUE,b", -10),
        ("1e-1,a\n1,b", 0.1),
    ],
)
def test_number_is_read_with_the_decimal_mark_of_its_file(read, content, first):
    assert samples(read(f"{content}\n" * 2))[0] == (first, "a")


def test_client_column_gives_each_training_row_its_owner(read):
    data = read(
        "site,x,y\n" + "".join(f"{site},{site},{row % 2}\n" for row in range(4) for site in (10, 9, 2)), client=1
    )
    mean, deviation = data.x_scaling
    assert np.array([2, 9, 10])[data.owners].tolist() == (data.train_x * deviation + mean).round()[:, 0].tolist()


def test_pixels_become_images_and_their_text_is_never_held_whole(tmp_path):
    pixels = np.random.default_rng(0).integers(100, 256, (10, 784))
    text = "".join(f"{label},{','.join(map(str, row))}\n" for label, row in enumerate(pixels.tolist()))
    (tmp_path / "a.csv").write_text(text * 100)
    tracemalloc.start()
    try:
        data = load(tmp_path / "a.csv", label=1)
        assert tracemalloc.get_traced_memory()[1] < 25e6  # Its cells would take 47 MB.
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(data.train_x, pixels[data.train_y].reshape(800, 1, 28, 28).astype("u1"), strict=True)
    assert (data.scale, data.x_scaling) == (255, None)


def test_example_of_the_manual_trains_well(tmp_path):
    assert train(tmp_path).accuracy > 0.9
    assert json.loads((tmp_path / "run/config.json").read_text())["data"]["label"] == "condition"

    def facts(name):
        with safe_open(tmp_path / "run" / name, "np") as file:
            return json.loads(file.metadata()["pbbackend"])

    assert facts("model.safetensors")["feature_names"] == ["temperature_c", "vibration_mm_s", "speed_rpm"]
    assert facts("labels.safetensors")["client_names"] == ["east", "north", "south", "west"]
    assert (
        f"classes are {', '.join(facts('model.safetensors')['class_names'])}" in (tmp_path / "run/run.log").read_text()
    )


def test_a_rare_class_with_a_name_of_its_own_is_kept(read):
    names = read("a,label\n" + "1,male\n2,type 1\n" * 30 + "3,female\n4,type 12").class_names
    assert names == ("female", "male", "type 1", "type 12")


def test_quantity_asks_for_its_loss_and_then_trains_whatever_its_units(tmp_path):
    overrides = ["data.label=speed_rpm", 'data.ignore=[1, "condition"]']
    with pytest.raises(DataError, match=r'pumps\.csv: its labels are quantities: .* set train\.loss = "mse"'):
        train(tmp_path, *overrides)
    assert train(tmp_path, *overrides, "train.loss=mse").loss < 0.5
