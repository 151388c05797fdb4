"""What is committed, installed by its git URL. Unlike the wheel's check, this borrows nothing."""

import pytest

from support.installs import ROOT, Venv


@pytest.mark.timeout(1800)
def test_the_demo_runs(tmp_path):
    venv = Venv(tmp_path / "venv")
    for requirement in "torch", f"git+{ROOT.as_uri()}":
        venv.install("--constraint", ROOT / "constraints.txt", requirement)
    venv.assert_demo_runs(tmp_path)
