"""Defaults, types, overrides and the round trip."""

import json
import pickle
import subprocess
import sys
from pathlib import Path
from types import MappingProxyType

import pytest
from hypothesis import given
from hypothesis import strategies as st

import pbbackend
from pbbackend.config import Config
from pbbackend.config._schema import keys_of
from pbbackend.errors import ConfigError

KEYS = list(keys_of(Config))


def test_empty_config_holds_the_defaults():
    assert Config.from_dict({}) == Config()


@pytest.mark.parametrize(
    ("clients", "per_round", "min_reports"),
    [
        ({}, 10, 5),
        ({"total": 1}, 1, 1),
        ({"total": 3}, 3, 2),
        ({"per_round": 25}, 25, 13),
        ({"min_reports": 10}, 10, 10),
    ],
)
def test_client_counts_follow_from_those_given(clients, per_round, min_reports):
    resolved = Config.from_dict({"clients": clients}).clients
    assert (resolved.per_round, resolved.min_reports) == (per_round, min_reports)


def test_derived_counts_follow_an_override():
    assert Config.from_dict({"clients": {"total": 50}}, ["clients.total=4"]).clients.min_reports == 2


def test_a_list_of_texts_is_read_without_the_quotes_that_a_shell_removes():
    overrides = ["data.ignore=[id, first name,3]", "data.missing=[n.a.,-999]", "model.local=[head.*]"]
    config = Config.from_dict({}, [*overrides, 'data.numbers=["a,b"]'])
    assert (config.data.ignore, config.data.missing) == (("id", "first name", "3"), ("n.a.", "-999"))
    assert (config.model.local, config.data.numbers) == (("head.*",), ("a,b",))


def test_an_int_is_accepted_for_a_float():
    assert repr(Config.from_dict({"train": {"lr": 1}}).train.lr) == "1.0"


def test_log_level_is_read_in_any_case():
    assert Config.from_dict({"log": {"level": "Warning"}}).log.level == "WARNING"


def test_config_is_frozen():
    config = Config()
    with pytest.raises(ValueError, match="frozen"):
        config.seed = 2
    with pytest.raises(ValueError, match="frozen"):
        config.train.lr = 2.0


def test_arguments_are_set_one_by_one_and_cannot_change():
    config = Config.from_dict({"model": {"args": {"sizes": [1, 2]}}}, ["model.args.width=3", "model.args.act=relu"])
    config.model.args["sizes"].append(3)
    assert dict(**config.model.args) == {"sizes": [1, 2], "width": 3, "act": "relu"}
    assert {Config.from_dict(json.loads(json.dumps(config.to_dict()))), pickle.loads(pickle.dumps(config))} == {config}


def test_strategy_gets_only_the_options_that_are_set():
    assert Config().strategy.options() == {}
    own = Config.from_dict({"strategy": {"name": "pkg:Own", "mu": 0, "args": {"k": 2}}})
    assert own.strategy.options() == {"mu": 0.0, "k": 2}


def test_empty_override_unsets_a_key():
    config = Config.from_dict({"data": {"size": 5}}, ["data.size=", "data.size_range=[2, 9]"])
    assert (config.data.size, config.data.size_range) == (None, (2, 9))


def test_any_mapping_is_read_and_left_unchanged():
    train = {"lr": 0.5}
    config = Config.from_dict(MappingProxyType({"train": MappingProxyType(train)}), ["train.rounds=2"])
    assert (config.train.lr, config.train.rounds, train) == (0.5, 2, {"lr": 0.5})


def test_a_section_of_another_config_can_be_reused():
    clients = Config.from_dict({"clients": {"class": "a.b:C"}}).clients
    reused = Config.from_dict({"clients": clients}, ["clients.total=20"]).clients
    assert (reused.class_, reused.total) == ("a.b:C", 20)


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("train.lr=1e-3", 0.001),
        (" train.rounds = 1_000 ", 1000),
        ("model.name=2nn", "2nn"),
        ('model.name="cnn"', "cnn"),
        ("model.name='cnn'", "cnn"),
        ("clients.class=pkg.mod:MyClient", "pkg.mod:MyClient"),
        ("runtime.stubs=3", 3),
    ],
)
def test_override_is_read_as_toml_or_else_as_text(override, expected):
    section, key = override.partition("=")[0].strip().split(".")
    assert Config.from_dict({}, [override]).to_dict()[section][key] == expected


@pytest.mark.parametrize("name", ["123", "1e3", "true", "2024-01-01", "a=b", "7 # x"])
def test_text_key_keeps_text_that_looks_like_something_else(tmp_path, name):
    (tmp_path / name).mkdir()
    assert Config.from_dict({}, [f"data.source={name}"]).data.source == str(tmp_path / name)


def test_last_override_wins_even_over_a_bad_value():
    assert Config.from_dict({"seed": "x"}, ["seed=2", "seed=3"]).seed == 3


def test_config_survives_a_round_trip_through_another_folder(tmp_path):
    Path("net.py").touch()
    Path("out").mkdir()
    config = Config.from_dict({}, ["data.source=out", "model.name=net.py:Net", "clients.class=a:B", "train.lr=1e-7"])
    Path("out/config.json").write_text(json.dumps(config.to_dict()))
    assert Config.load("out/config.json") == Config.from_dict(config.to_dict()) == config
    assert pickle.loads(pickle.dumps(config)) == config


@given(
    key=st.sampled_from(KEYS) | st.text(),
    value=st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary(),
        lambda inner: st.lists(inner) | st.dictionaries(st.text() | st.integers(), inner),
        max_leaves=4,
    ),
    overrides=st.lists(st.text() | st.builds("{}={}".format, st.sampled_from(KEYS), st.text()), max_size=1),
)
def test_any_input_gives_a_config_or_a_one_line_error(key, value, overrides):
    for name in reversed(key.split(".")):
        value = {name: value}
    try:
        config = Config.from_dict(value, overrides)
    except ConfigError as error:
        lines = str(error).splitlines()
    else:
        assert Config.from_dict(config.to_dict()) == config
        return
    assert len(lines) == 1


def test_import_loads_neither_torch_nor_numpy():
    code = "import sys, pbbackend.config; assert not {'torch', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(pbbackend.__file__).parents[1])
