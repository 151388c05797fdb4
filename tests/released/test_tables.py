"""A run that the first release began gets the same rows and the same numbers from its file."""

import json
from pathlib import Path

from released.released_tables import digests

from pbbackend.data.sources import load_as_first_release


def test_files_are_read_to_the_bits_of_the_first_release(tmp_path):
    expected = json.loads(Path(__file__).with_name("released_tables.json").read_text())
    assert digests(tmp_path, load_as_first_release, has_encoding=True) == expected
