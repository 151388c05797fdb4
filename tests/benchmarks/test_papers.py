import json
import sys

import numpy as np
import papers
import pytest
from fedbench import idx
from paperbench.claims import CLAIMS, Score, configs_of, score_of, verdict

from pbbackend.config import Config
from pbbackend.federation import strategies


@pytest.fixture
def data(tmp_path):
    """A class is a bright row."""
    y = (np.arange(2000) % 10).astype(np.uint8)
    x = np.zeros((2000, 28, 28), np.uint8)
    x[np.arange(2000), y] = 255
    idx.write(tmp_path / "data", train=(x, y), test=(x[:20], y[:20]))
    return tmp_path / "data"


def test_each_strategy_has_a_config_and_another_baseline(data):
    assert {name.replace("_", "") for name in CLAIMS} == {name.lower() for name in strategies.__all__}
    for name, claim in CLAIMS.items():
        method, baseline = configs_of(name, [f"data.source={data}"])
        assert (method.strategy.name, baseline.strategy.name) == (name, "fedavg")
        assert method != baseline
        assert (method.train.target_accuracy is None) == (claim.measure == "accuracy")


def test_a_run_chooses_rates_and_prints_each_verdict(data, tmp_path, monkeypatch, capsys):
    flags = f"--data={data} --strategies=median --rounds=1 --seeds=1 --jobs=1 --rates 1e-9 0.3"
    monkeypatch.setattr(sys, "argv", ["papers.py", *flags.split(), f"--json={tmp_path}/out.json"])
    papers.main()
    median = json.loads((tmp_path / "out.json").read_text())["claims"]["median"]
    assert median["method"] == [0.3, [{"value": 1.0, "best_accuracy": 1.0}]]
    rows = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| `")]
    assert len(rows) == 1
    assert "100.0 (lr 0.3)" in rows[0]
    assert "yes, 1 of 1" in rows[0]


def test_scores_and_verdicts():
    config = Config.from_dict({"train": {"rounds": 10, "target_accuracy": 0.5}})
    history = [{"round": str(n), "virtual_s": str(3 * n), "accuracy": str(n / 10)} for n in range(1, 11)]
    found = [score_of(history, config, measure).value for measure in ("accuracy", "round", "virtual_s")]
    assert found == pytest.approx([0.95, 5, 15])
    assert [score_of(history[:4], config, measure) for measure in ("accuracy", "round")] == [Score(None, 0.4)] * 2
    few, many, missed = Score(3, 0.5), Score(9, 0.5), Score(None, 0.1)
    assert verdict([few, many], [many, missed], "round") == "yes, 2 of 2"
    assert verdict([few, few, missed], [many, few, missed], "round") == "no, 1 of 3"
    assert verdict([many, few], [few, missed], "accuracy") == "yes, 2 of 2"
