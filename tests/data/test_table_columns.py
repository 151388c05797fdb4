"""What becomes of each column and row of a real table. The tables are made up, in the shapes of well-known ones."""

import itertools
import json
import random
import re
import tomllib
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from pbbackend._runfolder.model_file import ModelInfo
from pbbackend.config import Config
from pbbackend.data import load
from pbbackend.data.columns import Columns
from pbbackend.data.sources import load_as_first_release, load_as_trained, load_for
from pbbackend.errors import BadValue, DataError
from pbbackend.federation._data_info import _details


@pytest.fixture(autouse=True)
def _work_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table(header, row, rows=120, *, name="a.csv", encoding="utf-8", seed=0):
    """`row` makes a line from its number and a generator."""
    rng = random.Random(seed)
    lines = [*filter(None, [header]), *(row(number, rng) for number in range(rows))]
    Path(name).write_text("\n".join(lines) + "\n", encoding)
    return name


def passenger(number, rng):
    age = "" if number % 5 == 0 else rng.randint(1, 70)
    ticket = rng.choice(["", "", "", "PC ", "A/5 "]) + str(rng.randrange(10**4, 10**6))
    cabin = rng.choice(["", "", f"C{rng.randrange(500)}"])
    sex, port = rng.choice(["male", "female"]), "" if number % 30 == 7 else rng.choice("SCQ")
    name = f'"Name{number}, Mr. ""A"" B"'
    survived = int(sex == "female" and age != "")
    return f"{number + 1},{survived},{rng.randint(1, 3)},{name},{sex},{age},{ticket},{cabin},{port}"


PASSENGERS = "PassengerId,Survived,Pclass,Name,Sex,Age,Ticket,Cabin,Embarked"


def info_of(data):
    info = ModelInfo(input_shape=data.test_x.shape[1:], input_dtype=data.test_x.dtype.name, scale=1, **_details(data))
    return ModelInfo(**json.loads(json.dumps(asdict(info))))


def test_passengers_train_by_default_and_each_column_is_accounted_for():
    data = load(table(PASSENGERS, passenger), label="survived")
    assert data.feature_names == (
        *("Pclass", "Age", "Age=", "Sex=female", "Sex=male"),
        *("Embarked=C", "Embarked=Q", "Embarked=S", "Embarked="),
    )
    assert np.array_equal(data.train_x[:, 3] * (1 - data.train_x[:, 2]), data.train_y)
    assert data.notes == (
        "read a.csv: 120 rows of 9 columns between commas, with a header on line 1",
        "label: Survived, classes from 0 to 1",
        "clients: no column names them",
        "numbers: Pclass, Age (gaps filled)",
        "categories: Sex (female, male), Embarked (C, Q, S, no value)",
    )
    reasons = [
        re.match(r'left out column \d \("(\w+)"\): it is (named like an id|free text)', w) for w in data.warnings
    ]
    assert [match.groups() for match in reasons] == [
        ("PassengerId", "named like an id"),
        *((name, "free text") for name in ("Name", "Ticket", "Cabin")),
    ]


def test_nothing_is_fitted_on_test_or_validation_rows():
    def read(held):
        def row(number, _):
            size, kind = (
                (10**6, "new") if number in held else ("" if number % 9 == 0 else number % 7, "aba"[number % 3])
            )
            return f"{number},{size},{kind},{number % 2}"

        return load(table("row,size,kind,label", row), numbers=["row"], validation_share=0.25)

    plain = read(())
    rows = (np.concatenate([plain.test_x, plain.val_x])[:, 0] * plain.x_scaling[1][0] + plain.x_scaling[0][0]).round()
    held = set(rows.astype(int).tolist())
    data = read(held)
    assert data.columns == plain.columns
    np.testing.assert_array_equal(data.x_scaling, plain.x_scaling)
    np.testing.assert_array_equal(data.train_x, plain.train_x)
    sizes = [number % 7 for number in range(120) if number not in held and number % 9]
    assert data.columns.numbers[1].fill == pytest.approx(np.mean(sizes))
    assert not data.train_x[data.train_x[:, 2] == 1, 1].any()  # A gap is the mean, with a flag.
    assert not data.val_x[:, 3:].any()
    assert 'kind has a value that no training row has, such as "new", in 48 rows' in data.notes[-1]


def test_census_with_no_header_and_a_test_file_whose_labels_end_in_a_point():
    def person(number, rng, end=""):
        work = rng.choice(["Private", "State-gov", "?"])
        return f"{rng.randint(17, 90)}, {work}, {rng.randrange(10**4, 10**6)}, {'>50K' if number % 3 else '<=50K'}{end}"

    table("|1x3 Cross validator", lambda *each: person(*each, "."), 30, name="a.test")
    data = load(table("", person, name="a.data"), test="a.test")
    assert (data.class_names, len(data.train_y), data.train_x.shape[1]) == (("<=50K", ">50K"), 120, 5)
    assert data.test_y.tolist() == [0, 1, 1] * 10
    assert data.warnings == ("the label is taken to be the last, column 4, since data.label is not set",)


def test_a_table_of_letters_with_no_header_keeps_its_first_row():
    data = load(table("", lambda _, rng: ",".join(rng.choice("epx") for _ in range(6))), label=1)
    assert (len(data.train_y) + len(data.test_y), data.train_x.shape[1], data.feature_names) == (120, 15, None)


def test_cars_aligned_with_spaces_have_gaps_and_quoted_names():
    def car(number, rng):
        power = "?" if number % 40 == 3 else f"{rng.uniform(50, 200):.1f}"
        return (
            f'{rng.uniform(9, 40):.1f}   {rng.choice("468")}   {power:10} {rng.randint(1600, 5000)}.\t"make {number}"'
        )

    data = load(table("", car), label=1)
    assert (data.classes, data.notes[-1]) == (0, "numbers: column 2, column 3 (gaps filled), column 4")


def test_a_test_file_is_matched_by_names_and_gives_each_client_its_own_rows():
    table("site,size,kind,label", lambda at, _: f"{'ab'[at % 2]},{at % 5}.5,{'xy'[at % 3 > 0]},{'pq'[at % 4 > 0]}")
    Path("b.csv").write_text("Label;extra;KIND;site;size\nq;1;y;b;2,5\np;2;x;a;NA\n")
    data = load("a.csv", test="b.csv", client="site")
    assert (data.test_x.tolist(), data.test_y.tolist()) == ([[0, 0, 1], [0, 1, 0]], [1, 0])
    assert (len(data.train_y), data.test_owners.tolist()) == (120, [1, 0])
    frames = pd.read_csv("a.csv"), pd.read_csv("b.csv", sep=";", decimal=",")
    assert np.array_equal(load(frames, client="site").test_x, data.test_x)
    for content, message in [
        ("size,knd,label\n1,x,p", 'no column "kind", as the training rows have; did you mean "knd"'),
        ("size,kind,label\n1,x,r", 'line 2, column 3 \\("label"\\) is "r", which is none of the classes p, q'),
        ("size,kind,label\n1,x,p\nbig,x,p", '"big", which is not a number'),
    ]:
        Path("b.csv").write_text(content)
        with pytest.raises(DataError, match=rf"b\.csv: .*{message}"):
            load("a.csv", test="b.csv", client="site")


UNEVEN = np.sort(np.random.default_rng(0).uniform(0, 300, 120)).round(3).tolist()


@pytest.mark.parametrize(
    ("name", "value", "why"),
    [
        *((name, lambda at: at * at, "id") for name in ("id", "CustomerId", "user_id", "ID_kunde", "Unnamed: 0")),
        ("patient_id", lambda at: at // 4, "id"),
        *((name, lambda at: at * 7919 % 10007, "numbers the rows") for name in ("N°", "Nr.", "Row", "userid")),
        ("t", lambda at: at * 7 % 120, "numbers the rows"),
        ("account", lambda at: 9000 + at * 7 % 120 * 3, "no value repeats"),
        ("stamp", lambda at: 1700000000 + at**3 + at, "gives the label away"),
        ("step", lambda at: f"{at / 10:.1f}", "gives the label away"),
        ("step", lambda at: "" if at == 5 else f"{50 - at / 3:.2f}", "gives the label away"),
        ("tick", lambda at: at / 4 + at * 7 % 5 / 50 + 900 * (at // 60), "gives the label away"),
        ("when", lambda at: 1700000000 + UNEVEN[at], "gives the label away"),
        ("when", lambda at: 1700000000000 + 1000 * (at // 3), "gives the label away"),
        ("Timestamp", lambda at: 5000 + UNEVEN[at], "gives the label away"),
        ("time (s)", UNEVEN.__getitem__, "gives the label away"),
        ("outcome_code", lambda at: 7 - at // 60, "copy of the label"),
        ("labelText", lambda at: ("well", "ill")[at // 60], "copy of the label"),
        ("y", lambda at: ("", "1")[at // 60], "copy of the label"),
        ("code", lambda at: f"K-{at:04}", "free text or an id"),
        ("day", lambda at: f"2024-01-{at // 10 + 1:02}", "dates"),
        ("tag", lambda at: f"{at // 10 + 1}.03.2024", "dates"),
        ("remark", lambda at: f"seen again on visit {at}" if at % 20 == 0 else "", "free text"),
        *((name, lambda at: at * 37 % 50, None) for name in ("acid", "NO", "index", "paid")),
        ("income", lambda at: at * 7919 % 10007, None),
        *((name, UNEVEN.__getitem__, None) for name in ("mass", "T", "reaction_time")),
        ("time", lambda at: 7200 + UNEVEN[at], None),
        ("grade", lambda at: at // 7 / 2, None),
        ("step", lambda at: at % 60 / 10, None),
        ("fever", lambda at: int(at > 60), None),
        ("legs", lambda at: at // 30, None),
    ],
)
def test_what_tells_rows_apart_is_no_feature(name, value, why):
    data = load(table(f"{name},size,label", lambda at, rng: f"{value(at)},{rng.random()},{at // 60}"))
    assert data.feature_names == (("size",) if why else (name, "size"))
    assert [f'("{name}")' in warning and why in warning for warning in data.warnings] == [True] * bool(why)


def test_the_setting_in_the_warning_keeps_a_clock_or_a_copy():
    table("step,code,state,size,label", lambda at, rng: f"{at / 8},{at // 40},{'xyz'[at // 40]},{at % 7},{at // 40}")
    keys = {}
    for _ in range(3):
        keys |= tomllib.loads(load("a.csv", **keys).warnings[0].partition("to keep it, set ")[2])["data"]
    data = load("a.csv", **keys)
    assert (data.feature_names, data.warnings) == (("step", "code", "size", "state=x", "state=y", "state=z"), ())
    config = Config.from_dict({"data": {"source": "a.csv", "ignore": ["state"]}})
    assert load_as_first_release(config).feature_names == ("step", "code", "size")
    table("id,code,label", lambda at, _: f"{at},{at % 2},{at % 2}")
    with pytest.raises(DataError, match=r'no column is left .* copy of the label.*data\.numbers = \["code"\]'):
        load("a.csv")


@pytest.mark.parametrize(
    ("header", "values", "labels", "is_copy"),
    [
        ("species_no,species", "10", "ab", True),
        ("state,diagnosis", ("ILL", "WELL"), ("ill", "well"), True),
        ("species,target", "abc", "012", True),
        ("answer_9,outcome", "01", "ny", False),
        ("smokes,ill", ("no", "yes"), ("no", "yes"), False),
        ("colour,fruit", "abc", "xyz", False),
    ],
)
def test_a_column_that_decides_the_label_is_a_copy_only_by_a_further_sign(header, values, labels, is_copy):
    name, label = header.split(",")
    table(f"size,{header}", lambda at, rng: f"{rng.random()},{values[at % len(values)]},{labels[at % len(labels)]}")
    data = load("a.csv", label=label)
    [warning] = data.warnings
    assert (data.feature_names == ("size",)) == is_copy
    assert warning.startswith("left out") if is_copy else warning.endswith(f'set data.ignore = ["{name}"]')


def test_a_measurement_that_agrees_with_the_label_stays():
    rng = np.random.default_rng(0)

    def warnings(label, **columns):
        return load(pd.DataFrame({**columns, "label": label})).warnings

    for rows in 20, 30, 60, 3000:
        draws = {f"m{at}": np.sort(rng.normal(50, 9, rows) if at % 2 else rng.uniform(0, 9, rows)) for at in range(40)}
        assert not warnings(np.arange(rows) * 2 // rows, **draws)
    for label in np.arange(12) // 6, np.arange(900) // 895:
        assert not warnings(label, flag=label, size=rng.random(len(label)))
    assert not warnings(np.arange(12) // 6, dose=np.arange(12) / 10, size=rng.random(12))
    label = np.arange(900) // 450
    assert not warnings(rng.permutation(label), step=np.arange(900) / 10, size=rng.random(900))
    nearly = np.r_[label[:-1], 0]
    assert not warnings(label, flag=nearly, word=np.array(["no", "yes"])[nearly], step=np.r_[1:900, 0] / 10)
    assert not warnings(label, **{f"pixel{at}": 255 * label for at in range(64)})


def test_the_user_may_declare_what_a_column_is():
    table("t,store_id,zip,depth,label", lambda at, _: f"{at},{at % 2},0{at % 3}1,{at % 4 or -999},{at % 2}")
    data = load("a.csv", numbers="t", categories=["store_id", "zip"], missing=[-999])
    assert data.feature_names == ("t", "depth", "depth=", "store_id=0", "store_id=1", "zip=001", "zip=011", "zip=021")
    assert (data.columns.numbers[1].fill, data.warnings) == (pytest.approx(2, abs=0.2), ())
    frame = pd.read_csv("a.csv")[["zip", "label"]].astype({"zip": "category"})
    assert load(frame, label=None).feature_names == ("zip=1", "zip=11", "zip=21")
    bins = pd.cut(np.arange(120) % 7, [-1, 3, 9])
    assert load(frame.assign(zip=bins)).feature_names == ("zip=(-1, 3]", "zip=(3, 9]")
    with pytest.raises(DataError, match="are not single values"):
        load(frame.assign(client=[["a"]] * 120))
    with pytest.raises(DataError, match="give one table, with the label"):
        load((frame[["zip"]], frame["label"]))


@pytest.mark.parametrize(
    ("names", "is_image"), [("answer_{}", False), ("V{}", False), ("pixel{}", True), ("1x{}", True), ("{}", True)]
)
def test_only_columns_named_as_pixels_are_pixels(names, is_image):
    header = ",".join([*map(names.format, range(64)), "label"])
    data = load(table(header, lambda at, rng: ",".join(str(rng.randrange(9)) for _ in range(65)), 30))
    assert data.train_x.shape[1:] == ((1, 8, 8) if is_image else (64,))
    assert data.notes[-1].startswith("pixels: " if is_image else "numbers: ")
    assert load("a.csv", numbers=["1"]).train_x.shape[1:] == (64,)


def test_rows_that_are_no_samples_are_named():
    lines = ["shop,sold,price,label", "-,pieces,EUR,"]
    for shop in "north", "south":
        lines += [f"{shop},{at},{at}.5,{'' if at == 3 else 'ab'[at % 2]}" for at in range(10)]
        lines += [f"{shop} total,45,50,"]
    Path("a.csv").write_text("\n".join([*lines, "Summe,90,100,", "Prices without tax,,,"]))
    data = load("a.csv")
    assert (len(data.train_y) + len(data.test_y), data.feature_names[2:]) == (18, ("shop=north", "shop=south"))
    assert [warning.removeprefix("a.csv: left out line ") for warning in data.warnings] == [
        "2, a row of units or a second header: -, pieces, EUR",
        '26: a note below the table: "Prices without tax"',
        '25: a summary, since it says "Summe"',
        "13 and 1 more: the totals of the rows above",
        "6 and 1 more: no value for the label, in 2 rows of 20",
    ]


def test_units_and_statistics_are_named_in_a_frame_too_and_so_is_a_word_among_few_numbers():
    rows = [[f"P{at}", at % 7, "unknown" if at % 5 == 0 else at % 3, "ab"[at % 2]] for at in range(40)]
    rows = [["code", "cm", "points", "kind"], *rows, ["Max", 1, 1, "a"]]
    header = ["name", "size", "grade", "label"]
    assert len(load(pd.DataFrame(rows[1:], columns=header), test_share=0.01).train_y) == 40
    rows[0][2], rows[-1:] = "", [["Mean", 3, 1, "a"], ["SD", 2, 1, "a"]]
    frame = pd.DataFrame(rows, columns=header).assign(mass=["kg", *(at % 9 for at in range(42))])
    data = load(frame)
    assert (len(data.train_y) + len(data.test_y), data.class_names) == (40, ("a", "b"))
    assert "row 1: a row of units or a second header: cm, kg" in data.warnings[0]
    assert 'has numbers and "unknown", so all are categories' in data.warnings[-1]


@pytest.mark.parametrize("labels", [["none", "mild"], ["+", "-"], ["NA", "EU", "AS"], ["total loss", "partial"]])
def test_labels_that_look_like_gaps_or_totals_are_classes(labels):
    data = load(table("size,label", lambda at, rng: f"{rng.random()},{labels[at % len(labels)]}"))
    assert (set(data.class_names), data.warnings) == (set(labels), ())


def scan(at, rng):
    return f"{rng.randrange(10**6)},{'BM'[at % 2]},{rng.gauss(at % 2, 0.1):.4f},{rng.random():.4f}"


def sized(odd):
    return lambda at, rng: f"{odd.get(at, round(rng.random(), 2))},{rng.random():.2f},{at % 2}"


# The header, a row, and then the label and the start of the inputs of the right model.
ADVISED = {
    "text label first": ("id,diagnosis,radius,symmetry", scan, "diagnosis", ("radius", "symmetry")),
    "number label first": (
        "ill,age,mass",
        lambda at, rng: f"{at % 2},{at % 50},{rng.random()}",
        "ill",
        ("age", "mass"),
    ),
    "label by its name": ("a,Target,b", lambda at, _: f"{at % 7},{at % 2},{at % 3}", "Target", ("a", "b")),
    "id last": ("ill,age,user_id", lambda at, _: f"{at % 2},{at % 50},{at}", "ill", ("age",)),
    "text last": ("ill,age,note", lambda at, _: f"{at % 2},{at % 50},note {at}", "ill", ("age",)),
    "price": ("pool,area,price", lambda at, rng: f"{at % 2},{at % 50},{rng.random()}", "price", ("pool", "area")),
    "quantity": ("age,sex,mass", lambda at, rng: f"{at % 50},{'fm'[at % 2]},{rng.random()}", "mass", ("age", "sex=f")),
    "stray words": ("a,b,label", sized({9: "unknown", 11: "n.d."}), "label", ("a", "b", "a=")),
    "infinity": ("a,b,label", sized({9: "inf"}), "label", ("a", "b", "a=")),
    "open end": ("kids,label", lambda at, _: f"{at % 3 if at % 50 else '3+'},{at % 2}", "label", ("kids=0", "kids=1")),
    "numbers as names": ("400,410,kind", lambda at, _: f"{at % 7},{at % 5},{'ab'[at % 2]}", "kind", ("400", "410")),
    "two labels": ("label,a,Label", lambda at, _: f"{at % 2},{at % 7},{at % 3}", "label", ("a", "Label")),
}


def follow_advice(source, **data):
    """Pastes the first setting of each refusal into the config."""
    config = {"data": {"source": source, **data}}
    for _ in range(4):
        try:
            return load_for(Config.from_dict(config), has_own_model=False)
        except DataError as error:
            message = str(error)
        advice = re.search(r'\w+\.\w+ = ("[^"]*"|\[[^]]*]|\w+)', message)
        assert advice, message
        [(section, values)] = tomllib.loads(advice[0]).items()
        config.setdefault(section, {}).update(values)
    pytest.fail(f"the advice goes round in circles: {config}")


@pytest.mark.parametrize("case", ADVISED)
def test_pasted_advice_leads_to_the_right_model(case):
    header, row, label, inputs = ADVISED[case]
    with pytest.raises(DataError):
        load_for(Config.from_dict({"data": {"source": table(header, row)}}))
    data = follow_advice("a.csv")
    assert (data.columns.name_of(data.columns.label), data.feature_names[: len(inputs)]) == (label, inputs)


def test_pasted_advice_reads_the_file_rightly_and_keeps_what_was_set():
    for values, mean in (["1.500", "2.500"], 2), (["1.500", "500"], 1000):
        table("a;label", lambda at, _, values=values: f"{values[at % 2]};{at % 2}", encoding="utf-16")
        assert follow_advice("a.csv").x_scaling[0].tolist() == [mean]
    table("Maß;label", lambda at, _: f"{at % 7 if at > 1 else ['k.A.', 'leer'][at]};{at % 2}", encoding="cp1252")
    assert follow_advice("a.csv", missing=["leer"]).feature_names == ("Maß", "Maß=")
    with pd.ExcelWriter("a.xlsx") as book:
        pd.DataFrame({"name": ["a"], "meaning": ["size"]}).to_excel(book, sheet_name="Legend", index=False)
        pd.DataFrame({"a": [1.234, 2, 5] * 4, "label": [0, 1] * 6}).to_excel(book, sheet_name="Rows", index=False)
    assert follow_advice("a.xlsx").columns.numbers[0].fill < 5


def test_a_new_file_and_served_rows_are_encoded_as_the_test_part_was():
    table(PASSENGERS, passenger, 40, name="b.csv", seed=1)
    data = load(table(PASSENGERS, passenger), label="Survived", test="b.csv")
    info, frame = info_of(data), pd.read_csv("b.csv")
    for source in "b.csv", frame[["Embarked", "Survived", "Age", "Sex", "Pclass"]]:
        x, y = load_as_trained(source, info, Config())
        np.testing.assert_array_equal(x, data.test_x, strict=True)
        np.testing.assert_array_equal(y, data.test_y, strict=True)
    assert np.array_equal(load_as_trained(frame[:1], info, Config())[0], data.test_x[:1])
    tuned = load_for(Config.from_dict({"data": {"source": "b.csv"}}), trained=info)
    assert sorted(itertools.chain(tuned.train_x.tolist(), tuned.test_x.tolist())) == sorted(data.test_x.tolist())
    assert info_of(tuned) == info

    columns, cells = Columns.from_json(info.columns), pd.read_csv("b.csv", dtype=str, keep_default_na=False)
    for rows in cells, cells.drop(columns="Survived"), cells[["Pclass", "Sex", "Age", "Embarked"]]:
        x = (columns.encode_rows(rows.to_numpy().tolist()) - data.x_scaling[0]) / data.x_scaling[1]
        np.testing.assert_array_equal(x, data.test_x, strict=True)
    with pytest.raises(BadValue, match="the 4 features: Pclass, Sex, Age, Embarked"):
        columns.encode_rows([["1", "male"]])
    with pytest.raises(BadValue, match='Age is "old"'):
        columns.encode_rows([["1", "male", "old", "S"]])


def test_a_model_of_the_first_release_scores_a_new_file():
    data = load(table("a,b,label", lambda at, rng: f"{at % 7},{rng.randrange(99) / 8},{'xy'[at % 2]}"), test="a.csv")
    info = ModelInfo(**asdict(info_of(data)) | {"columns": None})
    x, y = load_as_trained(pd.read_csv("a.csv")[["label", "b", "a"]], info, Config())
    assert (x.tolist(), y.tolist()) == (data.test_x.tolist(), data.test_y.tolist())
