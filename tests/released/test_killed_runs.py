"""A run that a release was killed in resumes to the bits that the release would have ended on."""

import itertools
import json
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from support.federation import column, outcome, said

HERE = Path(__file__).parent
STORED = HERE / "killed-format-1"
RUNS = [(path.parent.name, run) for path in sorted(STORED.glob("*/killed")) for run in ("killed", "anew")]
CORRECTED = "scaffold-own-client", "anew"


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    """The folder of all cases, and whether this torch and CPU compute as those did that stored them."""
    folder = shutil.copytree(STORED, tmp_path_factory.mktemp("released") / "cases")
    ended = subprocess.run([sys.executable, HERE / "killed_runs.py", "check", folder], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    is_same = ended.stdout.split()[-1] == json.loads((STORED / "arithmetic.json").read_text())
    if not is_same:
        warnings.warn("this torch or CPU rounds otherwise, so the stored runs are compared to 1e-3", stacklevel=1)
    return folder, is_same, is_same or ended.stdout.split()[-2] == "True"


def skip_if_dropout_differs(checked, case):
    if not checked[2] and "released_parts:Net" in (STORED / case / "killed" / "config.json").read_text():
        pytest.skip("this torch draws other masks for dropout, so no run of this model can repeat a stored one")


def without_test_scores(folder):
    """The outcome of a run with clients.do_test, less the columns that the release did not have."""
    found = outcome(folder)
    added = {f"client_{name}{end}" for name in ("accuracy", "test_loss") for end in ("", "_std", "_min", "_max")}
    assert found["summary"].pop("metrics").keys() == added
    for name, columns in ("history", added), ("clients", ["test_loss"]):
        for row, heading in itertools.product(found[name], columns):
            del row[heading]
    return found


@pytest.mark.timeout(300)
@pytest.mark.parametrize(("case", "run"), [each for each in RUNS if each != CORRECTED])
def test_it_ends_as_the_release_would_have(checked, case, run):
    folder, has_same_arithmetic, _ = checked
    found, expected = folder / case / run, STORED / case / "unbroken"
    assert ("resuming after round 2" in said(found, "INFO")) == (run == "killed")
    assert not [message for message in said(found, "WARNING") if "checkpoints do not hold" in message]
    skip_if_dropout_differs(checked, case)
    if has_same_arithmetic:
        ended = (without_test_scores if case == "fedavg" else outcome)(found)
        for row in ended["history"] if run == "anew" else ():
            del row["bytes_up"], row["bytes_down"]
        assert ended == outcome(expected)
        assert (found / "model.safetensors").read_bytes() == (expected / "model.safetensors").read_bytes()
    else:
        weights = load_file(found / "model.safetensors")
        for name, values in load_file(expected / "model.safetensors").items():
            assert weights[name] == pytest.approx(values, abs=1e-3), name


@pytest.mark.timeout(300)
def test_a_new_run_of_scaffold_differs_only_once_a_client_has_changed_its_rate(checked):
    """The release took every step to be at train.lr. These clients halve it in round 2, which shows from round 3."""
    case, run = CORRECTED
    skip_if_dropout_differs(checked, case)
    found, expected = (column(out, "history", "loss") for out in (checked[0] / case / run, STORED / case / "unbroken"))
    assert found[:2] == pytest.approx(expected[:2], abs=1e-4)
    assert found[-1] != pytest.approx(expected[-1], abs=1e-4)
