"""FLSim's JSON configs."""

import json
import struct
from pathlib import Path

import pytest

from pbbackend.config import Config, ConfigWarning
from pbbackend.data import load as load_data
from pbbackend.errors import ConfigError

pytestmark = pytest.mark.filterwarnings("error")

IQUA = {
    "clients": {"total": 40, "per_round": 4, "label_distribution": "normal", "do_test": True, "test_partition": 0.1},
    "data": {
        "loading": "dynamic",
        "partition": {"size": 30, "range": [10, 20]},
        "IID": False,
        "bias": {"primary": 0.7, "secondary": True},
    },
    "federated_learning": {"rounds": 7, "target_accuracy": 0.9, "task": "train", "epochs": 3, "batch_size": 8},
    "model": "MNIST",
    "paths": {"data": "./data"},
    "server": "basic",
}
FORK = {
    **IQUA,
    "clients": {"total": 6, "per_round": 2, "selection": "high_loss_first"},
    "model": {"name": "FashionMNIST", "size": 900},
    "server": "async",
    "async": {"alpha": 0.7, "staleness_func": "hinge"},
    "link_speed": {"min": 10, "max": 20, "std": 0},
}


@pytest.fixture(autouse=True)
def _downloaded_data(tmp_path):
    for name in ("MNIST", "FashionMNIST"):
        (tmp_path / "data" / name).mkdir(parents=True)


def load(values, *overrides, path="flsim.json"):
    Path(path).write_text(json.dumps(values))
    return Config.load(path, iter(overrides))


def test_iqua_dialect_becomes_the_same_run():
    data = {"source": "data/MNIST", "partition": "bias", "size": 30, "loading": "dynamic", "primary": 0.7}
    assert load(IQUA) == Config.from_dict(
        {
            "data": {**data, "secondary": True, "label_distribution": "normal"},
            "model": {"name": "cnn"},
            "clients": {"total": 40, "per_round": 4, "do_test": True, "test_partition": 0.1},
            "link": {"download_share": 0},
            "train": {"rounds": 7, "target_accuracy": 0.9, "epochs": 3, "batch_size": 8, "lr": 0.01, "momentum": 0.9},
        }
    )


def test_fork_dialect_brings_links_and_the_async_server(tmp_path):
    config = load(FORK)
    assert (config.strategy.name, config.strategy.options()) == ("fedasync", {"alpha": 0.7, "staleness": "hinge"})
    assert (config.link.min_speed, config.link.max_speed, config.link.std, config.link.model_kb) == (10, 20, 0, 900)
    assert (config.clients.selection, config.data.source) == ("high_loss_first", f"{tmp_path}/data/FashionMNIST")
    assert load(config.to_dict()) == config


@pytest.mark.parametrize("values", [IQUA, FORK])
def test_keys_and_choices_are_read_in_any_case(values):
    shouted = json.dumps(values).upper().replace("TRUE", "true").replace("FALSE", "false")
    assert load(json.loads(shouted)) == load(values)


@pytest.mark.filterwarnings("default")
def test_config_trains_from_idx_files_to_its_target_accuracy():
    from pbbackend.federation import Federation

    digits = load_data("digits")
    for part, x, y in ("train", digits.train_x, digits.train_y), ("t10k", digits.test_x, digits.test_y):
        for name, array in ("images-idx3", x[:, 0] * 15), ("labels-idx1", y.astype("uint8")):
            header = struct.pack(f">2xBB{array.ndim}I", 8, array.ndim, *array.shape)
            Path(f"data/MNIST/{part}-{name}-ubyte").write_bytes(header + array.tobytes())
    values = {
        **IQUA,
        "clients": {"total": 6, "per_round": 2},
        "data": {"partition": {"size": 200}, "IID": True},
        "federated_learning": {"rounds": 10, "target_accuracy": 0.7, "epochs": 2, "batch_size": 10},
    }
    result = Federation(load(values, "runtime.executor=inline"), out="run").run()
    assert result.accuracy >= 0.7
    assert result.rounds < 10


def test_missing_sections_take_flsims_defaults():
    assert load({"server": "basic", "clients": {"do_test": False, "test_partition": 0.1}}).clients.test_partition == 0.2
    config = load({"server": "async", "clients": {"test_partition": None}, "data": {"partition": 0, "bias": None}})
    assert config.strategy.options() == {"alpha": 0.9, "staleness": "constant"}
    assert (config.data.partition, config.data.size, config.model.name) == ("iid", None, "cnn")


@pytest.mark.parametrize(("server", "weighting"), [("sync", None), ("accavg", "accuracy"), ("magavg", "magnitude")])
def test_synchronous_server_ignores_the_async_section(server, weighting):
    strategy = load({**IQUA, "server": server, "async": FORK["async"]}).strategy
    assert (strategy.name, strategy.weighting, strategy.alpha) == ("fedavg", weighting, None)


def test_iid_wins_over_a_bias_section():
    with pytest.warns(ConfigWarning, match=r"data\.bias \(data\.IID is true\)"):
        assert load({"data": {"IID": True, "bias": {"primary": 0.8}}}).data.partition == "iid"


def test_range_applies_without_a_size_and_shards_need_neither():
    assert load({"data": {"partition": {"size": 0, "range": [3, 5]}}}).data.size_range == (3, 5)
    data = load({"data": {"partition": {"size": 9}, "IID": False, "shard": {"per_client": 3}}}).data
    assert (data.partition, data.shards_per_client, data.size) == ("shard", 3, None)


def test_data_is_found_beside_the_config_and_then_in_the_working_directory(tmp_path):
    Path("configs").mkdir()
    assert load(IQUA, path="configs/a.json").data.source == f"{tmp_path}/data/MNIST"
    Path("configs/data/MNIST").mkdir(parents=True)
    assert load(IQUA, path="configs/a.json").data.source == f"{tmp_path}/configs/data/MNIST"
    assert load({"paths": {"data": "configs"}}).data.source == f"{tmp_path}/configs"


def test_keys_without_effect_are_named_in_one_warning():
    extras = {"network": {"type": "wifi"}, "plot_interval": 5, "paths": {"reports": "r.pkl"}, "clients": {"totl": 3}}
    with pytest.warns(ConfigWarning) as caught:
        load({**FORK, **extras})
    (warning,) = caught
    assert warning.filename == __file__
    for words in ("network (", "plot_interval (", "paths.reports (", "clients.totl (", 'did you mean "total"?'):
        assert words in str(warning.message)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"server": "asink"}, 'server is "asink", but must be one of'),
        ({"server": "asinc"}, 'did you mean "async"'),
        ({"SERVER": "sync"}, "server is set twice"),
        ({"model": "MNSIT"}, 'did you mean "MNIST"'),
        ({"server": {}}, "server is {}"),
        ({"model": "CIFAR-10"}, "override both model.name and data.source"),
        ({"paths": {"data": "nowhere"}}, "paths.data .* no folder .*nowhere; nothing is downloaded"),
        ({"data": {"IID": False}}, "exactly one of .* none is"),
        ({"data": {"bias": {"primary": 0.5}, "shard": {"per_client": 2}}}, "bias and shard are"),
        ({"data": {"IID": "false"}}, "must be true or false"),
        ({"clients": 3}, "clients is 3, but must be a section"),
        ({"federated_learning": {"task": "test"}}, 'task is "test"'),
        ({"federated_learning": {"rounds": -1}}, "federated_learning.rounds is -1"),
        ({"link_speed": {"min": 9, "max": 3}}, "link_speed.min is 9, but link_speed.max is only 3"),
    ],
)
def test_what_would_change_the_result_is_refused_under_flsims_key_names(change, message):
    with pytest.raises(ConfigError, match=f"^flsim.json: .*{message}"):
        load({**IQUA, **change})


@pytest.mark.parametrize("server", ["kmeans", "kcenter", "directed"])
def test_a_server_that_profiles_clients_becomes_the_selection(server):
    assert load({**IQUA, "server": server}) == load(IQUA, f"clients.selection={server}") != load(IQUA)


def test_overrides_can_replace_what_is_not_supported():
    values = {**IQUA, "model": "CIFAR-10", "server": "mine", "paths": {"data": "nowhere"}}
    config = load(values, "model.name=2nn", "data.source=digits", "strategy.name=fedavg", "train.rounds=2")
    assert (config.model.name, config.data.source, config.train.rounds) == ("2nn", "digits", 2)


def test_override_displaces_the_keys_that_it_clashes_with():
    config = load(FORK, "strategy.name=fedbuff", "data.size_range=[1, 2]", "train.optimizer=adam")
    assert (config.strategy.options(), config.data.size, config.train.momentum) == ({}, None, 0)


@pytest.mark.parametrize("values", [{"train": {}, "server": "basic"}, {"model": "cnn"}])
def test_mistake_in_a_config_of_ours_is_not_taken_for_flsim(values):
    with pytest.raises(ConfigError, match=r"unknown key server|must be a section"):
        load(values)
