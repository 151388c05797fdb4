"""Formats, encodings and syntax errors."""

from pathlib import Path

import pytest

from pbbackend.config import Config
from pbbackend.errors import ConfigError

TOML = "# café\nseed = 7\n[train]\nlr = 0.5\n"
JSON = '{\n"seed": 7,\n"train": {"lr": 0.5}\n}\n'


@pytest.mark.parametrize(("name", "text"), [("a.toml", TOML), ("a.json", JSON), ("a", TOML), ("a.txt", JSON)])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_file_reads_the_same_with_a_byte_order_mark_and_any_line_ending(name, text, mark, newline):
    Path(name).write_bytes((mark + text.replace("\n", newline)).encode())
    assert Config.load(name) == Config.from_dict({"seed": 7, "train": {"lr": 0.5}})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.toml", b"seed = 1\n[train\n", r"line 2 is not valid TOML .*: \[train$"),
        ("a.toml", b"seed = 1\nseed = 2", "line 2 is not valid TOML .*: seed = 2$"),
        ("a.toml", b"[model]\nname = 2nn\n", "line 2 .* text needs quotes"),
        ("a.toml", "[model]\nname = \u201ccnn\u201d\n".encode(), "line 2 .* use straight quotes"),
        ("a.toml", b'data.source = "data\\iris.csv"', "line 1 .* / in place of each backslash"),
        ("a.toml", b'data.source = "data\\train.csv"', "does not exist; .* write the path with /"),
        ("a.toml", b"train.lr = 0,5", "line 1 .* decimal point"),
        ("a.toml", b"clients.do_test = True", "line 1 .* true and false in lower case"),
        ("a.toml", b"\xef\xbb\xbfseed = 1\n\xe9\n", "line 2 is not UTF-8"),
        ("a.json", b'{\n"seed": one\n}', 'line 2 is not valid JSON .*: "seed": one$'),
        ("a.toml", "seed =\xa07".encode(), "line 1 .* no-break space"),
        ("a.toml", b"\r\n", "the file is empty"),
        ("a.json", b"", "the file is empty"),
        ("a.json", b'{\n"seed": 1,\n}', "comma"),
        ("a.json", b"// note\n{}", "line 1 .* JSON has no comments"),
        ("a.json", b"[1]", "must hold a JSON object"),
        ("a.json", b'{"seed": 1, "seed": 2}', '"seed" appears twice'),
        ("a.json", b'{"train": {"lr": NaN}}', "train.lr is nan, but must be a finite number"),
        ("a.json", b'{"seed": null}', "seed is null, but must be a whole number"),
        ("a.yaml", b"seed: 1", "YAML is not supported"),
        pytest.param("a.json", b"[" * 200_000, "nested too deeply", id="deep"),
        pytest.param("a.json", b'{"a": ' * 33 + b"1" + b"}" * 33, "the limit is 32 levels", id="33 levels"),
        pytest.param("a.toml", b"a." * 400_000 + b"a = 1", "the limit is 32 levels", id="long key"),
        pytest.param("a.toml", b"seed = 0x" + b"f" * 9000, "beyond the limit of 1e308", id="long number"),
        pytest.param("a.toml", b"#" * (1 << 20) + b"\n", "over 1 MiB", id="a byte too long"),
    ],
)
def test_unreadable_content_is_a_one_line_error_with_file_and_place(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(ConfigError, match=f"^{name}: .*{message}") as caught:
        Config.load(name)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("name", ["données d'été", "Länge (µm) °C €", "długość", "данные"])
def test_text_outside_ascii_is_kept(tmp_path, name):
    Path(f"{name}.csv").touch()
    Path("a.toml").write_text(f'data.source = "{name}.csv"', encoding="utf-8")
    assert Config.load("a.toml").data.source == f"{tmp_path}/{name}.csv"


@pytest.mark.parametrize(
    ("name", "text", "encoding", "line"),
    [
        ("a.toml", 'seed = 7\r\nmodel.args.word = "été"', "cp1252", 2),
        ("a.toml", "seed = 7\r\r# данные", "cp1251", 3),
        ("a.toml", TOML, "utf-16", 1),
        ("a.json", JSON, "utf-16", 1),
        ("a.json", JSON, "utf-16-le", 1),
        ("a.toml", "seed = 7", "utf-16-be", 1),
        ("a.json", JSON, "utf-32", 1),
    ],
)
def test_another_encoding_is_named_as_the_cause(name, text, encoding, line):
    Path(name).write_bytes(text.encode(encoding))
    with pytest.raises(ConfigError, match=f"^{name}: line {line} is not UTF-8: .*encoding; save it as UTF-8$"):
        Config.load(name)


def test_keys_and_choices_are_read_in_any_case_but_arguments_keep_theirs():
    Path("A.TOML").write_text(
        'Seed = 2\n[DATA]\nSource = "Digits"\nPartition = "IID"\n[Model]\nName = "CNN"\nArgs.Act = "ReLU"'
    )
    config = Config.load("a.toml", ["Strategy.Name=FedAvgM", "MODEL.ARGS.Width=3", "Clients.Do_Test=True"])
    model = {"name": "cnn", "args": {"Act": "ReLU", "Width": 3}}
    expected = {"seed": 2, "model": model, "strategy": {"name": "fedavgm"}, "clients": {"do_test": True}}
    assert config == Config.from_dict(expected | {"data": {"partition": "iid"}})


def test_missing_file_is_named():
    with pytest.raises(ConfigError, match=r"^gone\.toml: cannot read the config: No such file"):
        Config.load("gone.toml")


def test_huge_file_is_refused():
    with open("a.toml", "wb") as file:
        file.truncate(1 << 30)
    with pytest.raises(ConfigError, match="too large"):
        Config.load("a.toml")
