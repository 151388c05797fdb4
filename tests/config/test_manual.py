"""docs/config.md against the code."""

import json
import re
from functools import reduce
from operator import getitem
from pathlib import Path

from pbbackend.config import Config
from pbbackend.config._schema import keys_of

MANUAL = (Path(__file__).parents[2] / "docs" / "config.md").read_text()
TABLE = MANUAL.partition("## Keys")[2].partition("\n## ")[0]
ROWS = re.findall(r"^\| `(.+?)` \| (.+?) \| (.+) \|$", TABLE, re.MULTILINE)


def spelt_default(name):
    default = reduce(getitem, name.split("."), Config.from_dict({}).to_dict())
    return "unset" if default is None else f"`{json.dumps(default)}`"


def test_table_has_every_key_with_its_default():
    expected = [(name, spelt_default(name)) for name, key in keys_of(Config).items() if not key.section]
    assert [(name, default) for name, default, _ in ROWS] == expected


def test_table_has_every_choice():
    for name, _, meaning in ROWS:
        key = keys_of(Config)[name]
        for choice in key.choices + key.builtins:
            assert f'`"{choice}"`' in meaning, name


def test_example_runs():
    Path("run.toml").write_text(re.search(r"```toml\n(.*?)```", MANUAL, re.DOTALL)[1])
    names = {}
    exec(re.search(r"```python\n(.*?)```", MANUAL, re.DOTALL)[1], names)
    assert (names["config"].seed, names["config"].train.lr) == (7, 0.2)
