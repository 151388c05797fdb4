"""What a user reads when a setting is wrong."""

from pathlib import Path

import pytest

from pbbackend.config import Config
from pbbackend.errors import ConfigError


def message_for(toml, overrides=()):
    Path("run.toml").write_text(toml)
    with pytest.raises(ConfigError) as caught:
        Config.load("run.toml", overrides)
    return str(caught.value)


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ("seed = -1", "seed is -1, but must be at least 0"),
        ("seed = true", "seed is true, but must be a whole number"),
        ("train.rounds = 3.0", "train.rounds is 3.0, but must be a whole number, written without a point"),
        ("train.lr = true", "train.lr is true, but must be a number"),
        ("train.lr = '0.1'", 'train.lr is "0.1", but must be a number, written like 0.5 and without quotes'),
        ("train.lr = 0", "train.lr is 0, but must be greater than 0"),
        ("train.lr = inf", "train.lr is inf, but must be a finite number"),
        ("train.weight_decay = nan", "train.weight_decay is nan, but must be a finite number"),
        ("train.momentum = 1", "train.momentum is 1, but must be less than 1"),
        ("train = 3", "train is 3, but must be a section of keys"),
        ("clients = 3", "clients is 3, but must be a section of keys"),
        ("model.name = 2", "model.name is 2, but must be text"),
        ("data.source = ''", "data.source is empty"),
        ("runtime.stubs = 0", "runtime.stubs is 0, but must be at least 1"),
        ("clients.total = 0", "clients.total is 0, but must be at least 1"),
        ("clients = {total = 5, per_round = 20}", "clients.per_round is 20, but clients.total is only 5"),
        ("clients.min_reports = 11", "clients.min_reports is 11, but clients.per_round is only 10"),
        ("train = {rounds = 0, epochs = 0}", "train.rounds is 0, but must be at least 1 (and 1 more)"),
        ("'train.lr' = 1", "train.lr is written as one key; put lr inside the section train"),
        ('"a\\nb" = 1', "unknown key a\\nb; the top level has seed, data, model, clients, link, train"),
        ("data = {size = 5, size_range = [1, 9]}", "data.size and data.size_range are both set"),
        ("data.size_range = [9, 1]", "data.size_range is [9, 1], but must be [min, max]"),
        ("data.size_range = 5", "data.size_range is 5, but must be [min, max]"),
        ("model.args = 3", "model.args is 3, but must be a table"),
        ("model.args.day = 2024-01-01", "model.args has day = datetime.date(2024, 1, 1), but can hold only"),
        ("model.args.hidden-size = 1", 'model.args has the key "hidden-size", which cannot be'),
        ("train.callbacks = 'a:B'", 'train.callbacks is "a:B", but must be a list'),
        ("train.callbacks = [1]", "train.callbacks holds 1, but must hold only text"),
        ("clients.callbacks = ['B']", 'clients.callbacks is "B", but must be "file.py:MyCallback"'),
        ("clients = {do_test = true, test_partition = 0}", "clients.do_test is true, but clients.test_partition is 0"),
        ("link.min_speed = 6000", "link.min_speed is 6000, but link.max_speed is only 5000"),
        ("link.min_compute = 5", "only one of link.min_compute and link.max_compute is set"),
        ("tracking.wandb = ''", 'tracking.wandb is "", but must be text that is not empty'),
        ("train = {lr = 1, LR = 2}", 'train.lr is set twice, as "lr" and as "LR"'),
        ("data.ignore = 'id'", 'data.ignore is "id", but must be a list'),
        ("clients.total = 10_000_001", "clients.total is 10000001, but must be at most 10,000,000"),
        ("data.size = 50_000_001", "data.size is 50000001, but must be at most 50,000,000"),
        ("data.size_range = [1, 50_000_001]", "data.size_range is [1, 50000001], but must be [min, max]"),
        ("data = {partition = 'shard', shards_per_client = 500_001}", "clients.total times data.shards_per_client"),
        ("runtime.stubs = 4097", "runtime.stubs is 4097, but must be at most 4,096"),
        ("runtime.threads = 4097", "runtime.threads is 4097, but must be at most 4,096"),
        ("strategy.mu = 0.1", 'strategy.mu is set, but strategy.name is "fedavg", which does not take it'),
        ("strategy.args.k = 1", "strategy.args is for a strategy of your own"),
        ("strategy = {name = 'a:B', mu = 1, args = {mu = 2}}", "strategy.mu and strategy.args.mu are both set"),
        ("strategy.weighting = 'accuracy'", 'strategy.weighting is "accuracy", which needs clients.do_test'),
        ("strategy.name = 'fedbuff'\ntrain.deadline_s = 5", "train.deadline_s is set, but"),
        ("strategy.name = 'scaffold'\ntrain.momentum = 0.9", "train.momentum is 0.9, but"),
        ("strategy.name = 'scaffold'\ntrain.optimizer = 'adam'", 'train.optimizer is "adam", but'),
    ],
)
def test_error_names_file_key_and_cause(toml, message):
    assert message_for(toml).startswith(f"run.toml: {message}")


@pytest.mark.parametrize(
    ("toml", "meant"),
    [
        ("train.epoch = 1", "train.epochs"),
        ("train.LRR = 1", "train.lr"),
        ("clients.per-round = 1", "clients.per_round"),
        ("clients.class_ = 'a:B'", "clients.class"),
        ("[trian]", "train"),
        ("lr = 1", "train.lr"),
        ("[train]\nseed = 1", "seed or data.seed or privacy.seed"),
        ("strategy.name = 'FedAgv'", '"fedavg"'),
        ("log.level = 'warn'", '"WARNING"'),
        ("model.name = 'cnm'", '"cnn"'),
        ("data.source = 'digit'", '"digits"'),
    ],
)
def test_misspelling_gets_the_nearest_name(toml, meant):
    assert message_for(toml).endswith(f"; did you mean {meant}?")


def test_key_like_no_other_gets_the_keys_of_its_section():
    assert "train has rounds, epochs, batch_size, loss" in message_for("train.zigzag = 5")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.lr=fast", 'train.lr is "fast", but must be a number'),
        ("train.lr=.5", 'train.lr is ".5", but must be a number, written like 0.5 and without quotes'),
        ("train.lr", "an override must have the form section.key=value"),
        ("trian.lr=1", "unknown key trian.lr; did you mean train.lr?"),
        ("rounds=1", "unknown key rounds; did you mean train.rounds?"),
        ("train=1", "train is a section; override one of its keys, such as train.rounds"),
        ("clients.per_round=101", "clients.per_round is 101, but clients.total is only 100"),
    ],
)
def test_bad_override_is_named(override, message):
    assert message_for("seed = 1", ["seed=2", override]) == f'run.toml with override "{override}": {message}'


def test_error_in_the_file_is_not_blamed_on_an_override():
    assert message_for("train.lr = -1", ["train.rounds=2"]).startswith("run.toml: train.lr")


def test_override_cannot_set_a_second_key():
    assert "must be a whole number" in message_for("seed = 1", ["seed=2\nother=3"])


def test_single_string_is_not_taken_for_a_list_of_overrides():
    assert "must be a list of strings" in message_for("seed = 1", "seed=2")


def test_from_dict_refuses_what_is_not_a_mapping():
    with pytest.raises(ConfigError, match="must be a mapping"):
        Config.from_dict("run.toml")
