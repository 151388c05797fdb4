"""A run that a release was killed in resumes to the bits that the release would have ended on."""

import json
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from support.federation import outcome, said

HERE = Path(__file__).parent
STORED = HERE / "killed-format-1"


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    """The folder of all cases, and whether this torch and CPU compute as those did that stored them."""
    folder = shutil.copytree(STORED, tmp_path_factory.mktemp("released") / "cases")
    ended = subprocess.run([sys.executable, HERE / "killed_runs.py", "check", folder], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    is_same = ended.stdout.split()[-1] == json.loads((STORED / "arithmetic.json").read_text())
    if not is_same:
        warnings.warn("this torch or CPU rounds otherwise, so the stored runs are compared to 1e-3", stacklevel=1)
    return folder, is_same


@pytest.mark.timeout(300)
@pytest.mark.parametrize("run", ["killed", "anew"])
@pytest.mark.parametrize("case", sorted(path.parent.name for path in STORED.glob("*/killed")))
def test_it_ends_as_the_release_would_have(checked, case, run):
    folder, has_same_arithmetic = checked
    found, expected = folder / case / run, STORED / case / "unbroken"
    assert ("resuming after round 2" in said(found, "INFO")) == (run == "killed")
    assert not [message for message in said(found, "WARNING") if "checkpoints do not hold" in message]
    if has_same_arithmetic:
        assert outcome(found) == outcome(expected)
        assert (found / "model.safetensors").read_bytes() == (expected / "model.safetensors").read_bytes()
    else:
        weights = load_file(found / "model.safetensors")
        for name, values in load_file(expected / "model.safetensors").items():
            assert weights[name] == pytest.approx(values, abs=1e-3), name
