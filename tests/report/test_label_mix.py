"""labels.safetensors, as a run writes it."""

import json
from collections import Counter

import numpy as np
import pytest
import safetensors

from pbbackend.data.split import Split
from pbbackend.training import Client


def saved(out):
    with safetensors.safe_open(out / "labels.safetensors", "numpy") as file:
        rows = zip(*(file.get_tensor(name).tolist() for name in ("client", "label", "samples")), strict=True)
        return json.loads(file.metadata()["pbbackend"]), list(rows)


@pytest.mark.parametrize(
    "settings",
    [
        {"data.partition": "shard", "data.size": None},
        {"data.partition": "dirichlet", "data.size": 400},  # The data set runs out after three clients.
        {"data.partition": "bias", "data.secondary": True, "data.loading": "dynamic"},
    ],
)
def test_it_has_the_labels_that_clients_are_given(run, settings):
    given = Counter()

    class Counting(Client):
        def train(self, reg=None):
            given.update((self.client_id, label) for label in self.trainset[:][1].tolist())

    info, rows = saved(run(settings | {"clients.per_round": 6, "train.rounds": 1}, client=Counting).out)
    assert rows == sorted((*pair, count) for pair, count in given.items())
    dynamic = "data.loading" in settings
    assert info == {"format": 2, "clients": 6, "dynamic": dynamic, "kind": "classes", "labels": 10, "names": None}


def test_of_a_great_many_clients_only_a_few_draw_their_samples_for_it(run, monkeypatch):
    asked, indices = [], Split.indices
    monkeypatch.setattr(Split, "indices", lambda *arguments: asked.append(1) or indices(*arguments))
    info, rows = saved(run({"clients.total": 100_000, "train.rounds": 1}).out)
    assert {client for client, _, _ in rows} == set(range(1437 // 20 + 200))
    assert info["clients"] == 100_000
    assert len(asked) == 200 + 3


@pytest.mark.parametrize(
    ("targets", "expected", "totals"),
    [
        (np.repeat([-1.5, 2.0], [30, 10]), {"kind": "ranges", "labels": 2, "starts": [-1.5, 2.0]}, [30, 10]),
        (np.arange(40.0), {"kind": "ranges", "labels": 10, "starts": list(range(0, 40, 4))}, [4] * 10),
        (np.ones((40, 2)), {"kind": "none", "labels": 1}, [40]),
    ],
)
def test_real_targets_are_counted_by_range(run, tmp_path, targets, expected, totals):
    x, y = np.ones((40, 3), np.float32), targets.reshape(40, -1).astype(np.float32)
    np.savez(tmp_path / "data.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    settings = {"data.source": str(tmp_path / "data.npz"), "data.size": None, "train.loss": "mse", "train.rounds": 1}
    info, rows = saved(run(settings | {"train.lr": 1e-4}).out)
    assert info == {"format": 2, "clients": 6, "dynamic": False, **expected}
    _, labels, samples = zip(*rows, strict=True)
    assert np.bincount(labels, samples).tolist() == totals


def test_a_csv_s_class_names_are_kept_and_shown(run, report, tmp_path):
    (tmp_path / "pets.csv").write_text("size,label\n" + "1,cat\n2,dog\n" * 20)
    out = run({"data.source": str(tmp_path / "pets.csv"), "train.rounds": 1}).out
    assert saved(out)[0]["names"] == report(out).texts("labels", ".//li") == ["cat", "dog"]


def test_ranges_are_in_the_units_of_the_file_though_its_targets_are_standardized(run, tmp_path):
    (tmp_path / "prices.csv").write_text("size,label\n" + "1,100.5\n2,900.25\n" * 20)
    out = run({"data.source": str(tmp_path / "prices.csv"), "train.rounds": 1, "train.loss": "mse"}).out
    assert saved(out)[0]["starts"] == pytest.approx([100.5, 900.25])
