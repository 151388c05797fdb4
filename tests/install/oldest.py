"""Prints pip constraints that hold every dependency of the product, extras included, to its lower bound."""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
left_out = "bench", "dev", "flower"
extras = [each for name, extra in project["optional-dependencies"].items() if name not in left_out for each in extra]
for requirement in project["dependencies"] + extras:
    name, has_bound, bound = requirement.partition(",")[0].partition(">=")
    if not has_bound:
        sys.exit(f"{requirement} has no lower bound")
    print(f"{name.partition('[')[0]}=={bound}")
