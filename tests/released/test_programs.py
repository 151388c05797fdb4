"""The released programs and configs are kept as they were, where tests/docs and tests/serving run them."""

import hashlib
from pathlib import Path

from support import manual

RECORD = Path(__file__).with_name("programs.txt")


def digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


def released(kind):
    """The digest of each released block or file, by its place in the release."""
    lines = [line.split() for line in RECORD.read_text().splitlines() if not line.startswith("#")]
    found = {place: recorded for recorded, its_kind, place in lines if its_kind == kind}
    assert found
    return found


def block_digests(*pages):
    return {digest(block.text.encode()) for block in manual.blocks(*pages)}


def test_every_released_block_is_in_the_manual_or_among_the_dropped_examples():
    """To change a block in the manual, first copy it to dropped_examples.md."""
    kept = block_digests(*manual.FILES)
    assert [place for place, recorded in released("block").items() if recorded not in kept] == []


def test_the_dropped_examples_are_released_blocks_that_the_manual_lacks():
    assert block_digests("dropped") <= set(released("block").values()) - block_digests(*manual.PAGES)


def test_the_released_files_in_examples_are_unchanged():
    files = released("file")
    assert {path: digest((manual.ROOT / path).read_bytes()) for path in files} == files
