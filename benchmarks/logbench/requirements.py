"""Prints what the log's benchmark needs installed: the package's dependencies but torch, and the `bench` extra."""

import tomllib
from pathlib import Path

if __name__ == "__main__":
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    needed = [*project["dependencies"], *project["optional-dependencies"]["bench"]]
    print(*(each for each in needed if not each.startswith("torch")), sep="\n")
