"""What pbbackend report takes, refuses and writes."""

import errno
import json
import os
import re
import shutil
import sys

import pytest

import pbbackend as pb
from pbbackend.cli._report import report as command


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_command_writes_into_the_run_without_torch_and_ignores_a_matplotlibrc(box, folder, report):
    expected = report(folder).path.read_bytes()
    (box / "matplotlibrc").write_text("text.usetex: True\naxes.facecolor: red\n")
    source = """
        from pbbackend.cli import main
        try:
            main()
        finally:
            say("torch" in sys.modules)
    """
    done = box.run(source, "report", folder.name)
    assert done.stdout == f"Wrote {folder.name}/report.html\nfalse\n"
    assert (folder / "report.html").read_bytes() == expected


def test_runs_of_one_name_are_told_apart_and_one_given_twice_counts_once(bare, report, tmp_path, monkeypatch):
    first, second = (shutil.copytree(bare, tmp_path / name / "seed" / "run") for name in "ab")
    page = report(first, second, bare, first / ".." / "run")
    assert page.texts("runs", ".//h3") == ["a/seed/run", "b/seed/run", "copy"]
    monkeypatch.chdir(tmp_path)
    command([first, second, bare])
    assert (tmp_path / "report.html").read_bytes() == page.path.read_bytes()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent", "cannot read the run folder .*absent: No such file"),
        ("copy/run.log", "cannot read the run folder .*: Not a directory"),
        ("other", "other holds no run: give the --out"),
        (".", r"holds no run: the runs in it are .*/\*"),
    ],
)
def test_a_folder_that_is_no_run_is_refused(bare, report, tmp_path, name, message):
    (tmp_path / "other" / "checkpoints").mkdir(parents=True)
    (tmp_path / "other" / "config.json").write_text("{}")
    with pytest.raises(pb.DataError, match=message):
        report(bare, tmp_path / name)
    assert not (tmp_path / "page.html").exists()


@pytest.mark.parametrize("name", ["summary.json", "checkpoints/identity.json", "metrics.jsonl", "labels.safetensors"])
def test_a_newer_format_is_refused(folder, report, name):
    (folder / name).write_bytes(re.sub(rb'(format\\?": ?)[12]', rb"\g<1>3", (folder / name).read_bytes()))
    with pytest.raises(pb.Error, match=f"{name} has format 3, .* upgrade it"):
        report(folder)


@pytest.mark.parametrize(
    "name", ["copy/run.log", "copy/history.csv", "copy/checkpoints/identity.json", "twin/log.jsonl", "link.html"]
)
def test_no_file_of_any_run_is_overwritten(bare, report, tmp_path, name):
    shutil.copytree(bare, tmp_path / "twin")
    (tmp_path / "link.html").symlink_to(bare / "summary.json")
    before = contents(tmp_path)
    with pytest.raises(pb.Error, match="in the run folder"):
        report(bare, out=tmp_path / name)
    assert contents(tmp_path) == before
    assert json.loads((bare / "summary.json").read_text())["finished"]


@pytest.mark.parametrize(
    ("name", "message"), [("absent/a.html", "No such file"), ("copy", "not a regular"), ("pipe", "not a regular")]
)
def test_an_output_that_cannot_be_a_file_is_refused(bare, report, tmp_path, name, message):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(pb.Error, match=f"cannot write .*{name}: .*{message}"):
        report(bare, out=tmp_path / name)


def test_a_full_disk_leaves_the_earlier_page(bare, report, tmp_path, monkeypatch):
    def fail(fd):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (tmp_path / "page.html").write_text("earlier")
    before = contents(tmp_path)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(pb.Error, match="No space left"):
        report(bare)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("module", ["jinja2", "matplotlib"])
def test_a_missing_extra_gives_the_install_command(report, tmp_path, monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(pb.ConfigError, match=r"pip install .*\[report\]"):
        report(tmp_path)
