"""The validation part, the best model, `data.seed` and `model.weights`."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import Dataset, TensorDataset

from pbbackend._runfolder.settings import read_identity, write_identity
from pbbackend.errors import ConfigError
from pbbackend.training import Callback, Client, EarlyStopping
from support.federation import column, outcome, said, table
from support.federation_parts import Adder, BatchNormNet, Number

THREE = {"clients.total": 3, "clients.per_round": 3, "data.size": None, "strategy.weighting": "uniform"}
HELD = THREE | {"data.validation_share": 0.25, "train.rounds": 6}


def distance(output, target):
    """Adders move the weight from 10 by 3 a round, so it is nearest to a target of 16 after round 2."""
    return (output[:, 0] - target.float()).abs().mean()


def aiming(*, validation, test):
    return [TensorDataset(torch.zeros(8, 1), torch.full((8,), validation))] * 3, TensorDataset(
        torch.zeros(4, 1), torch.full((4,), test)
    )


ADDING = {"model": Number, "client": Adder, "loss": distance, "data": aiming(validation=16.0, test=25.0)}


class Crash(Callback):
    def on_round_end(self, context):
        if context.round == 5:
            raise ZeroDivisionError


def test_the_best_model_on_validation_is_saved_with_its_own_test_score(run):
    result = run(HELD, **ADDING)
    assert column(result.out, "history", "val_loss") == [3, 0, 3, 6, 9, 12]
    assert column(result.out, "history", "loss") == [12, 9, 6, 3, 0, 3]
    assert (result.rounds, result.best_round, result.loss, result.metrics["val_loss"]) == (6, 2, 9, 0)
    assert result.load_weights()["w"].item() == 16


@pytest.mark.parametrize(
    ("settings", "callbacks", "rounds", "weight"),
    [
        ({"train.patience": 2, "data.validation_share": None}, [], 4, 16),
        ({}, [EarlyStopping(patience=2)], 4, 16),
        ({"train.patience": 2, "data.validation_share": 0}, [], 7, 31),
    ],
)
def test_stopping_goes_by_the_validation_part_unless_that_is_turned_off(run, settings, callbacks, rounds, weight):
    result = run(HELD | {"train.rounds": 20} | settings, callbacks=callbacks, **ADDING)
    assert (result.rounds, result.load_weights()["w"].item()) == (rounds, weight)
    assert any("flatters" in message for message in said(result.out, "WARNING")) == (weight == 31)


def test_accuracy_can_select_and_the_target_is_met_on_validation(run):
    settings = {"data.validation_share": 0.1, "data.size": 100, "train.rounds": 8, "train.lr": 0.5}
    result = run(settings | {"train.select_by": "accuracy"})
    rows = table(result.out, "history")
    best = max(rows, key=lambda row: row["val_accuracy"])
    assert (result.best_round, result.accuracy) == (best["round"], best["accuracy"])
    reached = run(settings | {"train.target_accuracy": best["val_accuracy"]})
    assert reached.rounds == reached.best_round == best["round"]
    with pytest.raises(ConfigError, match=r"train\.select_by is set, but there is nothing to select on"):
        run({"train.select_by": "accuracy"})


def test_a_callbacks_number_cannot_replace_the_validation_loss(run):
    class Own(Callback):
        def on_round_end(self, context):
            context.metrics["val_loss"] = -context.round

    result = run(HELD, callbacks=[Own()], **ADDING)
    assert (result.best_round, result.metrics["val_loss"], result.metrics["own_val_loss"]) == (2, 0, -2)


class WithOwn(Number):
    def __init__(self):
        super().__init__()
        self.own = nn.Parameter(torch.tensor([100.0]))


class AddsToBoth(Adder):
    def train(self, reg=None):
        super().train()
        self.model.own.data += self.client_id + 1


@pytest.mark.parametrize("every", [1, 3])
def test_the_best_model_and_its_local_tensors_survive_a_crash(run, tmp_path, every):
    settings = HELD | {"model.local": ["own"], "checkpoint.every": every, "checkpoint.keep": 1, "train.patience": 4}
    settings["train.rounds"], parts = 20, ADDING | {"model": WithOwn, "client": AddsToBoth}
    with pytest.raises(ZeroDivisionError):
        run(settings, out=tmp_path / "a", callbacks=[Crash()], **parts)
    result = run(settings, out=tmp_path / "a", resume=True, **parts)
    assert outcome(result.out) == outcome(run(settings, **parts).out)
    assert (result.rounds, result.best_round, result.load_weights()["w"].item()) == (6, 2, 16)
    assert [result.load_weights(client=client)["own"].item() for client in range(3)] == [102, 104, 106]
    assert len(list(result.out.glob("checkpoints/clients/*"))) == 3 + 3


class Numbered(Dataset):
    """Read lazily. A sample's target is its row."""

    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return torch.zeros(1), float(self.rows[index])


def as_arrays(rows):
    return TensorDataset(torch.zeros(len(rows), 1), torch.tensor(rows).float())


def rows_seen(run, settings, data):
    """Those that were trained on, and then each set that was scored."""
    trained, scored = set(), []

    class Looker(Client):
        def train(self, reg=None):
            trained.update(int(y) for _, y in self.trainset)

    def look(output, target):
        scored.append(set(target.int().flatten().tolist()))
        return 0

    settings = THREE | {"train.rounds": 1} | settings
    run(settings, model=WithOwn, client=Looker, loss=distance, data=data, metrics={"look": look})
    return trained, *scored[1:]  # The first is the trial of a few samples.


@pytest.mark.parametrize("kind", [Numbered, as_arrays])
def test_held_out_rows_follow_data_seed_alone_and_no_row_is_in_two_parts(run, kind):
    data, settings = kind(range(75)), {"data.validation_share": 0.2}
    train, test, validation = rows_seen(run, settings, data)
    assert (len(train), len(test), len(validation), len(train | test | validation)) == (48, 15, 12, 75)
    assert rows_seen(run, settings | {"seed": 2}, data) == (train, test, validation)
    assert rows_seen(run, {}, data) == (train | validation, test)
    assert rows_seen(run, settings | {"data.seed": 2}, data)[1] != test


@pytest.mark.parametrize("kind", [Numbered, as_arrays])
def test_each_clients_own_model_is_validated_on_its_own_rows(run, kind):
    data = tuple([kind(range(start + 100 * n, start + 100 * n + 20)) for n in range(3)] for start in (0, 50))
    train, *scored = rows_seen(run, {"data.validation_share": 0.3, "model.local": ["own"]}, data)
    *own, whole = scored[4:]
    assert [{row // 50 for row in rows} for rows in own] == [{0}, {2}, {4}]
    assert (len(whole), len(whole | train)) == (18, 60)


def test_a_run_from_before_data_seed_keeps_its_rows_and_its_rule(run, tmp_path):
    x = np.random.default_rng(0).normal(size=(90, 4))
    np.savez(tmp_path / "a.npz", x=x, y=np.arange(90) % 2)
    settings = THREE | {"seed": 7, "data.source": str(tmp_path / "a.npz"), "train.patience": 3, "train.rounds": 40}
    as_then = settings | {"data.seed": 7, "data.validation_share": 0}
    out = run(as_then | {"train.rounds": 1}).out
    write_identity(
        out, {key: value for key, value in read_identity(out).items() if key not in as_then.keys() - settings}
    )
    for change, message in ({"data.seed": 2}, "rows of seed 7"), ({"data.validation_share": 0.1}, "no validation part"):
        with pytest.raises(ConfigError, match=message):
            run(settings | change, out=out, resume=True)
    run(settings | {"train.rounds": 2}, out=out, resume=True)
    assert run(settings, out=out, resume=True).reason == "loss has not improved for 3 evaluations"
    assert outcome(out) == outcome(run(as_then).out)
    assert json.loads((out / "config.json").read_text())["data"]["seed"] == 7


def test_saved_weights_are_scored_as_round_0_and_trained_on(run, tmp_path):
    first = run(model=BatchNormNet)
    settings = {"seed": 2, "model.weights": str(first.out), "train.rounds": 6, "checkpoint.every": 2}
    tuned = run(settings, model=BatchNormNet)
    start, *rows = table(tuned.out, "history")
    assert (start["round"], start["accuracy"], start["loss"], len(rows)) == (0, first.accuracy, first.loss, 6)

    with pytest.raises(ZeroDivisionError):
        run(settings, model=BatchNormNet, out=tmp_path / "a", callbacks=[Crash()])
    with pytest.raises(ConfigError, match="the first weights was"):
        run(settings | {"model.weights": str(tuned.out)}, model=BatchNormNet, out=tmp_path / "a", resume=True)
    moved = (first.out / "model.safetensors").rename(tmp_path / "moved")
    run(settings | {"model.weights": str(moved)}, model=BatchNormNet, out=tmp_path / "a", resume=True)
    assert outcome(tmp_path / "a") == outcome(tuned.out)


class Parts(WithOwn):
    def __init__(self):
        super().__init__()
        self.tied, self.frozen = self.w, nn.Parameter(torch.zeros(2), requires_grad=False)


def test_frozen_local_and_tied_tensors_are_loaded_and_round_0_can_be_the_best(run, tmp_path):
    saved = {"tied": torch.tensor([16.0]), "own": torch.tensor([5.0]), "frozen": torch.ones(2)}
    save_file(saved, tmp_path / "w")
    settings = HELD | {"model.weights": str(tmp_path / "w"), "model.local": ["own"], "train.patience": 2}
    result = run(settings, **ADDING | {"model": Parts})
    assert (result.rounds, result.best_round) == (2, 0)
    expected = {name: tensor.tolist() for name, tensor in saved.items()} | {"w": [16]}
    assert {name: tensor.tolist() for name, tensor in result.load_weights(client=1).items()} == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"own": None}, "it lacks own"),
        ({"own": torch.ones(3)}, r"its own has shape \[3\], and the model's has shape \[1\]"),
        ({"own": None, "own.old": torch.ones(1)}, r"the model has no own\.old"),
    ],
)
def test_weights_that_do_not_fit_are_refused_unless_named_as_fresh(run, tmp_path, change, message):
    saved = {name: tensor for name, tensor in ({"w": torch.zeros(1)} | change).items() if tensor is not None}
    save_file(saved, tmp_path / "w")
    settings, parts = THREE | {"model.weights": str(tmp_path / "w")}, ADDING | {"model": WithOwn}
    with pytest.raises(ConfigError, match=f"{message}.*model.fresh"):
        run(settings, **parts)
    weights = run(settings | {"model.fresh": ["own"]}, **parts).load_weights()
    assert (weights["w"].item(), weights["own"].item()) == (9, 100)


def test_a_pickle_is_refused_as_weights(run, tmp_path):
    torch.save({}, tmp_path / "w.pt")
    with pytest.raises(ConfigError, match=r"not a safetensors file.*save_file"):
        run({"model.weights": str(tmp_path / "w.pt")})
