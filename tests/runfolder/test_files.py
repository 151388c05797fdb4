"""Each file of a run folder is read back as it was written, and only `_runfolder` knows the names."""

import ast
import json
import shutil
from pathlib import Path

import pytest

from pbbackend._runfolder import names
from pbbackend._runfolder.formats import Damaged
from pbbackend._runfolder.labels import read_labels
from pbbackend._runfolder.model_file import read_model_info, read_weights
from pbbackend._runfolder.settings import read_config, read_identity
from pbbackend._runfolder.status import State, read_status
from pbbackend._runfolder.summary import read_summary
from pbbackend._runfolder.tables import CLIENTS, HISTORY, RoundRow
from pbbackend.errors import RunError
from pbbackend.federation import Federation
from pbbackend.training import CounterCallback, Event
from support.federation import Runs, small_config, table
from support.federation_parts import Number, Raiser

ROOT = Path(__file__).parents[2]
RELEASED = ROOT / "tests" / "released"
THREE = {"clients.total": 3, "clients.per_round": 3}


@pytest.fixture
def run(tmp_path):
    return Runs(tmp_path)


def status(folder):
    damaged = []
    found = read_status(folder, damaged)
    assert damaged == []
    return found


def test_no_other_source_file_spells_a_name():
    known = {name for name in names.WRITTEN_BY_EVERY_RUN if "." in name} | {names.REPORT, "identity.json"}
    sources = [path for top in ("pbbackend", "stub") for path in (ROOT / top).rglob("*.py")]
    spelt = {
        path.relative_to(ROOT).as_posix()
        for path in sources
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Constant) and node.value in known
    }
    assert spelt == {"pbbackend/_runfolder/names.py"}


@pytest.mark.parametrize("is_released", [False, True])
def test_every_reader_gives_what_the_file_holds(run, is_released):
    folder = RELEASED / "format-1" if is_released else run({"clients.dropout": 0.3, "train.eval_every": 2}).out
    for reader, name in (HISTORY, "history"), (CLIENTS, "clients"):
        rows = [dict(zip(reader.columns, row[:-1], strict=True)) | row.metrics for row in reader.read(folder)]
        assert rows == table(folder, name)
    stored = {"metrics": {}, "best_round": None, "epsilon": None} | json.loads((folder / "summary.json").read_text())
    assert vars(read_summary(folder)) | {"format": 1 if is_released else 2} == stored
    assert read_identity(folder)["train.rounds"] == read_config(folder)["train"]["rounds"] == 3
    info, (counts, labels) = read_model_info(folder), read_labels(folder)
    assert (info.input_shape, info.input_dtype, info.scale, info.outputs) == ([1, 8, 8], "uint8", 16.0, 10)
    assert (counts.samples.sum(), labels["kind"]) == (20 * labels["clients"], "classes")
    assert read_weights(folder)["fc3.bias"].shape == (10,)


@pytest.mark.parametrize(
    ("name", "read"),
    [
        (names.CONFIG, read_config),
        (names.IDENTITY, read_identity),
        (names.SUMMARY, read_summary),
        (names.LABELS, read_labels),
        (names.MODEL, read_model_info),
        (names.MODEL, read_weights),
    ],
)
@pytest.mark.parametrize("content", [b"", b"[]", b"\xff{"])
def test_a_damaged_file_is_named(tmp_path, name, read, content):
    (tmp_path / names.CHECKPOINTS).mkdir()
    (tmp_path / name).write_bytes(content)
    with pytest.raises(Damaged, match=f"{tmp_path / name} is damaged: ."):
        read(tmp_path)


def test_a_table_gains_columns_and_is_cut_back_to_what_it_was_at_any_length(tmp_path):
    metrics = [{}, {"f1": 0.5}, {"größe": 2.0, "f1": 1.0}, {}, {"late": -1.0}]
    rows = [RoundRow(round, 0.5, 1.5, None, 2.0, None, 1, 0, 1, each) for round, each in enumerate(metrics, 1)]
    path, writer, earlier = tmp_path / names.HISTORY, HISTORY.writer(tmp_path, keep_bytes=None), []
    for row in rows:
        earlier.append((writer.sync(), path.read_bytes()))
        writer.extend([row])
    writer.close()
    whole = path.read_bytes()
    assert list(HISTORY.read(tmp_path)) == rows
    for done, (length, content) in enumerate(earlier):
        writer = HISTORY.writer(tmp_path, keep_bytes=length)
        assert path.read_bytes() == content
        for row in rows[done:]:
            writer.extend([row])
        writer.close()
        assert path.read_bytes() == whole


def test_a_stray_quote_or_a_huge_cell_costs_only_its_own_row(tmp_path):
    heading, *rows = (RELEASED / "format-1" / names.HISTORY).read_text().splitlines(keepends=True)
    (tmp_path / names.HISTORY).write_text("".join([heading, '"', rows[0], "9" * 200_000 + "\n", *rows[1:], "4,1"]))
    assert [row and row.round for row in HISTORY.read(tmp_path)] == [None, None, 2, 3, None]


def test_the_status_follows_a_run_that_is_stopped_and_resumed(run, tmp_path):
    def look(context):
        seen.append(status(context.out).state)
        federation.stop()

    seen, stop = [], CounterCallback(Event.ON_ROUND_END, look, "look")
    federation = Federation(small_config(), out=tmp_path / "out", callbacks=[stop])
    out = federation.run().out
    assert status(out) == (State.STOPPED, "was asked to stop")
    run(out=out, resume=True, callbacks=[stop])
    assert seen == [State.RUNNING] * 3
    assert status(out) == (State.FINISHED, "ran every round")
    assert json.loads((out / "status.json").read_text()) == {"format": 2, "state": "finished", "reason": status(out)[1]}


def test_a_failure_is_in_the_status_whatever_the_log_keeps(run, tmp_path):
    with pytest.raises(RunError) as raised:
        run(THREE | {"log.level": "CRITICAL"}, out=tmp_path / "out", model=Number, client=Raiser)
    assert (tmp_path / "out" / "log.jsonl").read_text() == ""
    assert status(tmp_path / "out") == (State.FAILED, str(raised.value))


def test_a_run_that_ends_without_saying_so_is_interrupted(run, tmp_path):
    def interrupt(context):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(out=tmp_path / "out", callbacks=[CounterCallback(Event.ON_ROUND_END, interrupt, "interrupt")])
    assert status(tmp_path / "out").state is State.INTERRUPTED


def test_a_released_folder_has_no_status_file_and_gets_its_status_from_its_log(tmp_path):
    assert status(RELEASED / "format-1") == (State.FINISHED, "ran every round")
    assert status(RELEASED / "killed-format-1" / "fedavg" / "killed").state is State.INTERRUPTED
    failed = status(RELEASED / "failed-format-1")
    assert (failed.state, failed.reason.partition("\n")[0]) == (State.FAILED, "the server's callback gave up")

    # Resumed with a log that keeps no record of it, and then killed.
    resumed = shutil.copytree(RELEASED / "failed-format-1", tmp_path / "resumed")
    *_, last = (line for line in (resumed / "metrics.jsonl").read_text().splitlines() if '"server/' in line)
    with (resumed / "metrics.jsonl").open("a") as file:
        print(json.dumps(json.loads(last) | {"time": "2200-01-01T00:00:00.000000Z", "step": 9}), file=file)
    assert status(resumed).state is State.INTERRUPTED
