"""New virtual environments outside the checkout, and clean sources to install into them."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]

# With these, a program could find the checkout.
ENVIRONMENT = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "MYPYPATH")}


def run(*command: object, cwd: Path) -> str:
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_sources(target: Path) -> Path:
    """The checkout as it is now, less what was built: a stale SOURCES.txt would hide a gap in MANIFEST.in."""
    built = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "*.so", "build", "dist", "runs")
    return shutil.copytree(ROOT, target, ignore=built)


class Venv:
    def __init__(self, folder: Path, python: str = sys.executable) -> None:
        self.folder = folder
        self.python = folder / "bin" / "python"
        run(python, "-m", "venv", "--without-pip", folder, cwd=folder.parent)
        [self.site_packages] = folder.glob("lib/python*/site-packages")

    def install(self, *arguments: object) -> None:
        run(
            sys.executable, "-m", "pip", "--python", self.python, "install", "--no-compile", *arguments, cwd=self.folder
        )

    def assert_demo_runs(self, cwd: Path) -> None:
        found = run(self.python, "-c", "import pbbackend; print(pbbackend.__file__)", cwd=cwd)
        assert Path(found.strip()).is_relative_to(self.site_packages)
        run(self.folder / "bin" / "pbbackend", "demo", cwd=cwd)
        summary = json.loads((cwd / "runs" / "demo" / "summary.json").read_text())
        assert summary["rounds"] == 30
        assert summary["accuracy"] > 0.9
