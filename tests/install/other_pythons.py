"""Builds the C core for each Python named, in an environment without torch, and runs the suite there."""

import argparse
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from support.installs import ENVIRONMENT, ROOT, Venv, copy_sources


def requirements() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [each for extra in project["optional-dependencies"].values() for each in extra]
    return [each for each in project["dependencies"] + extras if not each.startswith("torch")]


def passes(python: str) -> bool:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        sources, venv = copy_sources(folder / "sources"), Venv(folder / "venv", python)
        (folder / "no-torch.txt").write_text("torch<0\n")  # Whatever asks for it fails, and downloads no gigabytes.
        venv.install("--constraint", folder / "no-torch.txt", *requirements())
        venv.install("--no-deps", "--editable", sources)
        options = ["-p", "support.without_torch", "--numprocesses=2", "--dist=loadfile"]
        return subprocess.run([venv.python, "-m", "pytest", *options], cwd=sources, env=ENVIRONMENT).returncode == 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pythons", nargs="+", metavar="PYTHON")
    if failed := [python for python in parser.parse_args().pythons if not passes(python)]:
        sys.exit(f"failed on {', '.join(failed)}")
