"""Runs that are going, failed, resumed, killed or damaged, and their logs and images."""

import json
import shutil
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from pbbackend._runfolder.status import State, Status, write_status
from pbbackend.errors import RunError
from pbbackend.report._problems import read_problems
from pbbackend.tracking import TBWriter
from pbbackend.training import Callback, Client
from support import federation_parts
from support.federation import PARTS, column, line_with


def test_a_failed_run_says_why_and_where(run, report, tmp_path):
    raising = {"model.name": f"{PARTS}:Number", "clients.class": f"{PARTS}:Raiser", "clients.total": 3}
    with pytest.raises(RunError) as raised:
        run(raising, out=tmp_path / "failed")
    page = report(tmp_path / "failed")
    assert page.states == ["failed"]
    assert page.texts("runs", ".//pre") == [str(raised.value)]
    error, _ = page.texts("problems", ".//li")
    line = line_with(federation_parts.__file__, "the effect")
    assert error.startswith(f"ERROR federation_parts.py:{line} 3 times rounds 1 to 2 clients ")
    assert "KeyError: 'cause'" in error
    assert "failed (3)" in page.texts("timeline", ".//li")


@pytest.mark.parametrize("level", ["INFO", "WARNING"])
def test_a_resumed_run_has_each_round_once_and_no_image_of_a_failed_attempt(run, report, tmp_path, level):
    out, seen = tmp_path / "resumed", []

    class Painter(Client):
        def train(self, reg=None):
            is_doomed = self.round == 4 and not seen
            TBWriter().add_image("paint", np.full((1, 2, 2), 255 if is_doomed else self.round, np.uint8), self.round)
            if is_doomed:
                raise ValueError("doomed")
            super().train(reg)

    settings = {"clients.total": 1, "clients.per_round": 1, "train.rounds": 4, "checkpoint.every": 2}
    with pytest.raises(RunError):
        run(settings | {"log.level": level}, out=out, client=Painter)
    seen.append("failure")
    run(settings | {"log.level": level}, out=out, client=Painter, resume=True)
    write_status(out, Status(State.RUNNING))  # As if it were killed at the very end.
    page = report(out)
    assert page.states == ["interrupted"]
    assert page.charts("Test loss by round")[0].curve(0)[0] == pytest.approx([1, 2, 3, 4], abs=1e-4)
    assert [image.getpixel((0, 0)) for image in page.images()] == [(round,) * 3 for round in (1, 2, 3, 4)]


def test_a_run_that_is_going_shows_its_rounds_so_far(run, report):
    pages = []

    class Watcher(Callback):
        def on_round_start(self, context):
            if context.round == 3:
                pages.append(report(context.out))

    out = run(callbacks=[Watcher()]).out
    assert pages[0].states == ["running"]
    losses = column(out, "history", "loss")[:2]
    assert pages[0].charts("Test loss by round")[0].curve(0)[1] == pytest.approx(losses, abs=1e-4)


def test_a_run_killed_before_it_wrote_anything_stands_beside_others(bare, report, tmp_path):
    early = tmp_path / "early"
    (early / "checkpoints").mkdir(parents=True)
    for name in "run.log", "log.jsonl", "metrics.jsonl", "history.csv", "clients.csv":
        (early / name).touch()
    page = report(early, bare)
    assert page.states == ["interrupted", "finished"]
    assert "no round was completed" in page.texts("runs", "article")[0]
    assert page.rows("differences") == []
    assert "No label mix is recorded" in page.text("labels")


def test_a_torn_end_of_every_file_costs_only_that_end(folder, report):
    losses = column(folder, "history", "loss")
    for path in folder.rglob("*.*"):
        if path.is_file():
            path.write_bytes(path.read_bytes()[: -20 if path.suffix == ".png" else -3])
    page = report(folder)
    assert page.charts("Test loss by round")[0].curve(0)[1] == pytest.approx(losses[:-1], abs=1e-4)
    assert "Tasks11" in page.text("timeline")
    names = "history.csv clients.csv log.jsonl summary.json status.json config.json labels.safetensors"
    assert [name for name in names.split() if name not in page.text("runs")] == []


@pytest.mark.parametrize("way", ["link", "linked folder", "relative", "absolute"])
def test_an_image_outside_the_run_folder_is_not_read(bare, report, tmp_path, way):
    (inside,) = (bare / "metrics.files").iterdir()
    outside = shutil.copytree(inside.parent, tmp_path / "other.files") / inside.name
    if way == "link":
        inside.unlink()
        inside.symlink_to(outside)
    elif way == "linked folder":
        shutil.rmtree(inside.parent)
        inside.parent.symlink_to(outside.parent)
    else:
        metrics, there = bare / "metrics.jsonl", "../other.files" if way == "relative" else str(outside.parent)
        metrics.write_text(metrics.read_text().replace("metrics.files", there))
    page = report(bare)
    assert page.images() == []
    assert "Left out" in page.text("runs")


def test_of_many_images_a_few_are_shown_small_with_the_first_and_the_last(bare, report):
    (file,) = (bare / "metrics.files").iterdir()
    Image.new("RGB", (960, 600)).save(file)
    (line,) = (json.loads(text) for text in (bare / "metrics.jsonl").read_text().splitlines() if '"image"' in text)
    (bare / "metrics.jsonl").write_text("".join(json.dumps(line | {"step": step}) + "\n" for step in range(1000)))
    page = report(bare)
    assert [image.size for image in page.images()] == [(480, 300)] * 4
    assert page.texts("images", ".//figcaption")[::3] == ["step 0", "step 999"]
    assert "4 of 1,000 images" in page.text("images")


def test_a_flood_of_warnings_is_counted_and_hides_no_other_problem(bare, report, log_line):
    def letters(number):
        return "".join(chr(ord("a") + int(digit)) for digit in str(number))

    lines = [log_line(f"step {n} is slow", line=1, fields={"round": n, "client": n}) for n in range(1, 2001)]
    lines += [log_line(f"odd {letters(n)}", line=2) for n in range(2000)]
    lines += [log_line("scattered", line=100 + n) for n in range(2000)]
    lines += [log_line("x" * 100_000 + "\n" + "y" * 100_000 + "the end", level="ERROR"), log_line("hi", level="INFO")]
    (bare / "log.jsonl").write_text("".join(lines))
    page = report(bare)
    error, repeated, *others = page.texts("problems", ".//li")
    assert error.startswith("ERROR a.py:7")
    assert error.endswith("the end")
    assert repeated.startswith("WARNING a.py:1 2,000 times rounds 1 to 2,000 clients 1, 2, 3, 4, 5, 6, 7, 8 and others")
    assert [sum(word in text for text in others) for word in ("odd", "scattered")] == [20, 79]
    assert "1 error and 6,000 warnings" in page.text("problems")
    assert "Left out 3,901 records" in page.text("problems")
    assert page.path.stat().st_size < 100_000


def test_a_log_is_read_in_less_memory_than_it_takes(tmp_path, log_line):
    path = tmp_path / "log.jsonl"
    path.write_text("".join(log_line("word " * 400, line=n) for n in range(4000)))
    tracemalloc.start()
    try:
        assert read_problems(path, []).warnings == 4000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 8
    finally:
        tracemalloc.stop()
