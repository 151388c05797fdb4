"""The scripts in examples/models learn, in a few rounds and inline."""

import runpy

import pytest

from pbbackend.config import Config
from support import manual


@pytest.mark.parametrize(("name", "rounds", "accuracy"), [("lora", 4, 0.7), ("char_lstm", 2, 0.17), ("resnet", 3, 0.3)])
def test_an_example_beats_guessing(tmp_path, monkeypatch, name, rounds, accuracy):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    example = runpy.run_path(str(manual.ROOT / f"examples/models/{name}.py"))
    config = Config.from_dict(example["CONFIG"].to_dict(), ["runtime.executor=inline", f"train.rounds={rounds}"])
    assert example["run"](config, tmp_path / "run").accuracy > accuracy
