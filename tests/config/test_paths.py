"""Where a path in a config leads."""

import re
from pathlib import Path

import pytest

from pbbackend.config import Config
from pbbackend.errors import ConfigError


@pytest.fixture
def project(tmp_path):
    """A config in a subfolder. What it names exists both there and in the working directory."""
    folder = tmp_path / "project"
    for place in (tmp_path, folder):
        (place / "idx").mkdir(parents=True)
        (place / "code.py").touch()
    (folder / "run.toml").write_text("data.source = 'idx'\nmodel.name = 'code.py:Net'\nclients.class = 'code.py:C'")
    return folder


def paths_of(config):
    return config.data.source, config.model.name, config.clients.class_


def paths_under(folder):
    return f"{folder}/idx", f"{folder}/code.py:Net", f"{folder}/code.py:C"


def test_paths_in_a_file_are_relative_to_it(project):
    assert paths_of(Config.load("project/run.toml")) == paths_under(project)


def test_paths_in_overrides_are_relative_to_the_working_directory(project, tmp_path):
    overrides = ["data.source=idx", "model.name=code.py:Net", "clients.class=code.py:C"]
    assert paths_of(Config.load(project / "run.toml", overrides)) == paths_under(tmp_path)


def test_overridden_path_need_not_exist(project):
    (project / "idx").rmdir()
    assert Config.load(project / "run.toml", ["data.source=digits"]).data.source == "digits"


def test_tilde_is_the_home_folder(project, monkeypatch):
    monkeypatch.setenv("HOME", str(project))
    Path("a.toml").write_text("data.source = '~/idx'\nmodel.name = '~/code.py:Net'\nclients.class = '~/code.py:C'")
    assert paths_of(Config.load("a.toml")) == paths_of(Config.load("~/run.toml")) == paths_under(project)


def test_parent_of_a_linked_folder_is_the_parent_of_its_target(project):
    (project / "configs").mkdir()
    (project / "configs/a.toml").write_text("data.source = '../idx'")
    Path("link").symlink_to(project / "configs")
    assert Config.load("link/a.toml").data.source == f"{project}/idx"


@pytest.mark.parametrize(("source", "is_folder"), [("digits", False), ("./digits", True), (Path("digits"), True)])
def test_folder_called_digits_does_not_hide_the_shipped_set(tmp_path, source, is_folder):
    Path("digits").mkdir()
    expected = f"{tmp_path}/digits" if is_folder else "digits"
    assert Config.from_dict({"data": {"source": source}}).data.source == expected


@pytest.mark.parametrize(
    ("key", "value", "ending"),
    [
        ("data.source", "gone", "gone, which does not exist"),
        ("data.source", "code.py", "code.py, but not a function in it"),
        ("model.name", "gone.py:Net", "gone.py, which does not exist"),
        ("clients.class", "gone.py:C", "gone.py, which does not exist"),
    ],
)
def test_unusable_path_is_named_with_its_key(project, key, value, ending):
    (project / "run.toml").write_text(f"{key} = '{value}'")
    with pytest.raises(ConfigError, match=re.escape(f"project/run.toml: {key} names {project}/{ending}")):
        Config.load("project/run.toml")


@pytest.mark.parametrize("name", ["code.py", "code.py:", ":Net", "Net", "some/code:Net", "code.py:Net()"])
def test_malformed_class_name_gets_the_valid_forms(project, name):
    with pytest.raises(ConfigError, match=r'"file\.py:Net" or "package\.module:Net"'):
        Config.from_dict({"model": {"name": name}})


def test_all_code_and_data_follow_the_file(tmp_path):
    folder = tmp_path / "elsewhere"
    folder.mkdir()
    (folder / "own.py").touch()
    (folder / "set.npz").touch()
    (folder / "run.toml").write_text(
        """
        data.source = "own.py:make"
        clients.callbacks = ["own.py:A", "pkg.mod:B"]
        train = {loss = "own.py:loss", optimizer = "own.py:make", callbacks = ["own.py:A"]}
        strategy.name = "own.py:A"
        """
    )
    config = Config.load(folder / "run.toml")
    assert config.data.source == config.train.optimizer == f"{folder}/own.py:make"
    assert config.clients.callbacks == (*config.train.callbacks, "pkg.mod:B") == (config.strategy.name, "pkg.mod:B")
    assert config.train.loss == f"{folder}/own.py:loss"
    assert Config.from_dict({}, ["data.source=elsewhere/set.npz"]).data.source == f"{folder}/set.npz"
    assert Config.from_dict({}, ["data.source=pkg.mod:make"]).data.source == "pkg.mod:make"


@pytest.mark.parametrize(
    "written", ["mes données/été.csv", "Mes Données\\ÉTÉ.CSV", "mes donne\u0301es/e\u0301te\u0301.csv"]
)
def test_path_is_found_as_windows_and_macos_find_it(tmp_path, written):
    Path("mes données").mkdir()
    Path("mes données/été.csv").touch()
    Path("a.toml").write_text(f"data.source = '{written}'")
    assert Config.load("a.toml").data.source == f"{tmp_path}/mes données/été.csv"


def test_path_that_fits_two_files_is_not_guessed():
    Path("set.csv").touch()
    Path("SET.csv").touch()
    with pytest.raises(ConfigError, match=r"Set\.csv, which does not exist"):
        Config.from_dict({"data": {"source": "Set.csv"}})


@pytest.mark.parametrize(("written", "meant"), [("project/rnu.toml", "run.toml"), ("porject/run.toml", "project")])
def test_misspelt_path_gets_the_nearest_name(project, written, meant):
    with pytest.raises(ConfigError, match=f'does not exist; did you mean "{meant}"'):
        Config.from_dict({"data": {"source": written}})
