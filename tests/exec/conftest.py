import sys
import textwrap

import pytest

from support.logs import records


class Exec:
    """Runs commands under `pbbackend exec --json log.jsonl`. Its Python programs do not import pbbackend."""

    words = sys.executable, "-m", "pbbackend", "exec"

    def __init__(self, box):
        self.box = box

    def write(self, source, name="app.py"):
        (self.box / name).write_text("import logging, os, signal, subprocess, sys\n" + textwrap.dedent(source))
        return name

    def start(self, *command, options=("--json", "log.jsonl"), env=None, **others):
        env = {"PYTHONUNBUFFERED": ""} | (env or {})
        return self.box.command(*self.words, *options, "--", *command, env=env, **others)

    def python(self, source, *arguments, **options):
        return self.start(sys.executable, self.write(source), *arguments, **options)

    def shell(self, script, **options):
        return self.start("sh", "-c", script, sys.executable, **options)

    def logged(self, *keys):
        """With one key a list of its values, and with several a list of tuples."""
        rows = [tuple(record.get(key) for key in keys) for record in records(self.box / "log.jsonl")]
        return [row[0] for row in rows] if len(keys) == 1 else rows

    def line_of(self, text, name="app.py"):
        (number,) = (n for n, line in enumerate((self.box / name).read_text().split("\n"), 1) if text in line)
        return number


@pytest.fixture
def run(box):
    return Exec(box)
