import runpy
from pathlib import Path

import pytest

from pbbackend.config import Config

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.toml")), ids=lambda path: path.name)
def test_an_example_config_loads(path):
    Config.load(path, ["data.source=digits"])  # Its own data may not be on this machine.


def test_every_plotted_variant_loads_and_has_its_plot_in_the_docs():
    pytest.importorskip("matplotlib")
    docs = EXAMPLES.with_name("docs")
    experiments = runpy.run_path(str(EXAMPLES / "plot_experiments.py"))["EXPERIMENTS"]
    assert experiments
    for name, experiment in experiments.items():
        for overrides in experiment.variants.values():
            Config.load(EXAMPLES / f"{name}.toml", overrides)
        assert (docs / "images" / f"{name}.png").is_file()
        assert f"(images/{name}.png)" in "".join(page.read_text() for page in docs.glob("*.md"))
