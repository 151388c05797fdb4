"""Unchanged Flower clients, with the real flwr. Flower's own aggregation gives the expected values."""

import contextlib
import importlib.util
import json
import os
import signal
from collections import Counter

import numpy as np
import pytest
import torch

if importlib.util.find_spec("flwr") is None and "CI" not in os.environ:
    pytest.skip("the flower extra is not installed", allow_module_level=True)
os.environ |= {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}

from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server.strategy.aggregate import aggregate, aggregate_krum, aggregate_median, weighted_loss_avg

from pbbackend import get_logger
from pbbackend.errors import ConfigError, RunError
from pbbackend.federation import Config, Federation, Strategy
from pbbackend.federation.strategies import FedProx, Scaffold
from pbbackend.training import CounterCallback, Event
from support import flower_clients as theirs
from support.federation import ON_STUBS, column, logged, outcome, said, table

THEIRS = "support.flower_clients"
TORCH = {"flower.run_config.local-epochs": 2, "flower.fit_config.lr": 0.1}


@pytest.fixture
def run(tmp_path):
    def run(settings=(), *, out=None, **given):
        settings = {"clients.total": 3, "train.rounds": 2, "runtime.executor": "inline", **dict(settings)}
        config = Config.from_dict({}, [f"{key}={json.dumps(value)}" for key, value in settings.items()])
        return Federation(config, out=out or tmp_path / str(len(os.listdir(tmp_path))), **given).run()

    return run


def same_net():
    torch.manual_seed(0)
    return theirs.Net()


def by_flower(clients, arrays, configs, combine=aggregate):
    """The arrays after a round for each config, and each client's evaluation of them."""
    for config in configs:
        arrays = combine([each().fit([array.copy() for array in arrays], config)[:2] for each in clients])
    return arrays, [each().evaluate(arrays, {}) for each in clients]


def torch_clients(total):
    return [lambda number=number: theirs.TorchClient(number, total, 2) for number in range(total)]


def assert_close(result, names, arrays):
    weights = result.load_weights()
    assert sorted(weights) == sorted(names)
    for name, array in zip(names, arrays, strict=True):
        np.testing.assert_allclose(weights[name], array, rtol=1e-4, atol=1e-6, err_msg=name)


class Adding(NumPyClient):
    """Client n adds n + 1."""

    def __init__(self, cid):
        self.number = int(cid)

    def get_parameters(self, config):
        return [np.zeros(2, np.float32)]

    def fit(self, parameters, config):
        return [parameters[0] + self.number + 1], 1, {}


def test_each_form_of_the_quickstart_gives_flowers_weights_and_scores(run):
    rates = [{"lr": 0.1}, {"lr": 0.05}]
    arrays, scores = by_flower(torch_clients(3), theirs.get_weights(same_net()), rates)
    loss = weighted_loss_avg([(count, loss) for loss, count, _ in scores])
    accuracy = weighted_loss_avg([(count, metrics["accuracy"]) for _, count, metrics in scores])
    epochs, halving = {"flower.run_config.local-epochs": 2}, {"on_fit_config_fn": lambda round: rates[round - 1]}

    def older(cid: str):
        return theirs.TorchClient(int(cid), 3, 2)

    results = [
        run(epochs | {"flower.evaluate_config.scale": 3}, flower=theirs.app, model=same_net, **halving),
        run(epochs | {"flower.client": f"{THEIRS}:client_fn"}, model=same_net, **halving),
        run(flower=older, model=same_net, **halving),
        run(TORCH, flower=theirs.message_app, model=same_net),
        run(TORCH, flower=theirs.message_app, model=lambda: same_net().state_dict()),
    ]
    for result in results:
        assert_close(result, list(same_net().state_dict()), arrays)
        assert (result.loss, result.accuracy) == pytest.approx((loss, accuracy), rel=1e-4)
        assert result.metrics["loss_max"] == pytest.approx(max(loss for loss, _, _ in scores), rel=1e-4)
        assert said(result.out, "WARNING") == []
    assert len({result.weights_sha256 for result in results}) == 1
    assert results[0].metrics["scaled"] == pytest.approx(3 * loss, rel=1e-4)
    rows = table(results[0].out, "clients")
    assert {(row["client"], row["samples"]) for row in rows} == {(0, 8), (1, 11), (2, 14)}
    assert [row["lr"] for row in rows] == [0.1] * 3 + [0.05] * 3
    mean = sum(row["loss"] * row["samples"] for row in rows[3:]) / 33
    assert column(results[0].out, "history", "train_loss")[1] == pytest.approx(mean)


@pytest.mark.parametrize(
    ("name", "combine"), [("median", aggregate_median), ("krum", lambda results: aggregate_krum(results, 1, 0))]
)
def test_robust_strategies_agree_with_flowers(run, name, combine):
    class Scattering(Adding):
        def fit(self, parameters, config):
            return [parameters[0] + np.random.default_rng(self.number).normal(size=2)], 1 + self.number, {}

    arrays, _ = by_flower([lambda cid=cid: Scattering(cid) for cid in "012345"], [np.zeros(2)], [{}, {}], combine)
    assert_close(run({"clients.total": 6, "strategy.name": name}, flower=Scattering), ["0"], arrays)


def test_without_a_model_the_arrays_are_the_clients_and_batch_norm_is_not_optimised(run):
    class WithParameters(theirs.TorchClient):
        def get_parameters(self, config):
            return theirs.get_weights(same_net())

    settings, seen = TORCH | {"strategy.name": "fedadam", "strategy.server_lr": 5.0}, []
    look = CounterCallback(Event.ON_ROUND_END, lambda context: seen.append(context.model.state_dict()), "look")
    nameless = run(settings, flower=lambda cid: WithParameters(int(cid), 3, 2), callbacks=[look])
    named = run(settings, flower=theirs.app, model=same_net).load_weights()
    assert_close(nameless, list(map(str, range(9))), [named[name] for name in same_net().state_dict()])
    assert list(seen[-1]) == list(map(str, range(9)))
    saved = json.loads((nameless.out / "config.json").read_text())
    assert saved["data"]["source"] == saved["model"]["name"] == "<passed by the Flower clients>"


def test_a_scikit_learn_client_keeps_its_precision(run):
    from sklearn.linear_model import LogisticRegression

    class Logistic(NumPyClient):
        def __init__(self, cid):
            self.x, self.y = (each.double().numpy() for each in theirs.load_data(int(cid), 20)[0])

        def fit(self, parameters, config):
            model = LogisticRegression(warm_start=True, tol=0.05)
            model.coef_, model.intercept_ = parameters
            model.fit(self.x, self.y)
            return [model.coef_, model.intercept_], len(self.y), {}

    first = [np.zeros((1, 4)), np.zeros(1)]
    arrays, _ = by_flower([lambda cid=cid: Logistic(cid) for cid in "012"], first, [{}, {}])
    result = run(flower=Logistic, model=lambda: ndarrays_to_parameters(first))
    np.testing.assert_allclose(result.load_weights()["0"], arrays[0], rtol=1e-10)
    assert (result.loss, result.accuracy, column(result.out, "history", "train_loss")) == (None, None, [None, None])
    assert said(result.out, "WARNING") == ["there are no scores, because the Flower clients do not evaluate"]


def test_local_and_frozen_tensors_stay(run):
    def net():
        (made := same_net())[0].bias.requires_grad_(False)
        return made

    class Freezing(theirs.TorchClient):
        def fit(self, parameters, config):
            self.net = net()
            return super().fit(parameters, config)

    result = run(TORCH | {"model.local": ["BatchNorm*"]}, flower=lambda cid: Freezing(int(cid), 3, 2), model=net)
    own = [[result.load_weights(client=client)[name].numpy() for name in net().state_dict()] for client in range(3)]
    scores = [make().evaluate(arrays, {}) for make, arrays in zip(torch_clients(3), own, strict=True)]
    assert result.loss == pytest.approx(weighted_loss_avg([(count, loss) for loss, count, _ in scores]))
    assert len({arrays[4].tobytes() for arrays in own}) == 3
    assert torch.equal(result.load_weights()["0.bias"], net()[0].bias)


def dying_once_in_fit_and_in_evaluate(marks):
    """A mod. It dies after the client has changed its state."""

    def mod(message, context, call_next):
        reply, kind = call_next(message, context), message.metadata.message_type
        if context.state["counts"]["fits"] == 2:
            with contextlib.suppress(FileExistsError):
                (marks / kind).touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGKILL)
        return reply

    return mod


def test_state_and_bits_are_the_same_on_killed_stubs_and_after_a_resume(run, tmp_path_factory):
    settings = {"clients.total": 6, "clients.per_round": 3, "train.rounds": 4, "flower.fraction_evaluate": 0.5}
    named = settings | {"flower.client": f"{THEIRS}:wandering_app"}
    theirs.shuffled_once.cache_clear()
    whole = run(named)
    marks = tmp_path_factory.mktemp("marks")
    dying = ClientApp(lambda context: theirs.Wanderer(context).to_client(), [dying_once_in_fit_and_in_evaluate(marks)])
    assert outcome(run(settings | ON_STUBS, flower=dying).out) == outcome(whole.out)
    assert sorted(os.listdir(marks)) == ["evaluate", "train"]
    out = run(named | {"train.rounds": 2}).out
    Federation(Config.load(out / "config.json", ["train.rounds=4"]), out=out, resume=True).run()
    assert outcome(out) == outcome(whole.out)

    fits = Counter()
    for row in table(run(named | {"flower.fraction_evaluate": 1}).out, "clients"):
        fits[row["client"]] += 1
        assert (row["fits"], row["evaluations"]) == (fits[row["client"]], row["round"] - 1)

    buffered = named | {"strategy.name": "fedbuff", "strategy.buffer": 2}
    out = run(buffered | {"train.rounds": 2}).out
    assert outcome(run(buffered, out=out, resume=True).out) == outcome(run(buffered).out)


def test_instructions_values_mods_and_nested_settings_arrive(run):
    seen = []

    class Instructing(Strategy):
        def instructions_for(self, client_id, round):
            return {"word": f"for {client_id}"}

        def add(self, update, weight):
            seen.append(update.values["echo"])
            super().add(update, weight)

    class Echoing(Adding):
        def fit(self, parameters, config):
            return parameters, 1, {"echo": f"{config['word']} {config['a.b']}"}

        def evaluate(self, parameters, config):
            get_logger("app").info("scoring")
            return 1.0, self.number, {"accuracy": 50.0 * self.number}

    def mod(message, context, call_next):
        seen.append(context.run_config["model.width"])
        return call_next(message, context)

    settings = {"train.rounds": 1, "flower.fit_config.a.b": 7, "flower.run_config.model.width": "mod"}
    app = ClientApp(lambda context: Echoing(context.node_id).to_client(), mods=[mod])
    result = run(settings, flower=app, strategy=Instructing)
    assert Counter(seen) == {"for 0 7": 1, "for 1 7": 1, "for 2 7": 1, "mod": 2 + 3 + 3}  # Parameters, fits, scores.
    assert (result.accuracy, result.metrics["own_accuracy"]) == (None, pytest.approx(250 / 3))
    fields = [each["fields"] for each in logged(result.out, "INFO") if each["message"] == "scoring"]
    assert fields == [{"client": client, "round": 1} for client in range(3)]


def returning(*arrays):
    return type("Returning", (Adding,), {"fit": lambda self, parameters, config: (list(arrays), 1, {})})


class FailsToEvaluate(Adding):
    def evaluate(self, parameters, config):
        raise ValueError("no test set")


@pytest.mark.parametrize(
    ("settings", "given", "words"),
    [
        ({"strategy.name": "fedprox"}, {}, '"fedprox", whose term in the gradients cannot reach'),
        ({"strategy.name": "fedasync"}, {}, "set strategy.rho = 0"),
        ({}, {"strategy": Scaffold}, "Scaffold cannot run: its term in the gradients cannot reach"),
        ({}, {"strategy": FedProx(mu=1)}, "FedProx cannot run"),
        ({"train.lr": 0.5}, {}, "train.lr is set, but a Flower client has its own training loop"),
        ({"data.partition": "bias"}, {}, "data.partition is set, but a Flower client loads its own data"),
        ({}, {"data": "digits"}, "data= is set"),
        ({}, {"metrics": [len]}, "metrics= is set"),
        ({"privacy.clip": 1, "privacy.noise_multiplier": 1}, {}, "get_parameters may depend on its data"),
        ({"model.name": "cnn"}, {}, "model.name is set"),
        ({"clients.selection": "high_loss_first"}, {}, "clients.selection needs a loss"),
        ({"train.target_accuracy": 0.5}, {}, 'evaluation gives no "accuracy"'),
        ({"train.patience": 1, "flower.fraction_evaluate": 0}, {}, "no client evaluates"),
        ({"flower.fit_config.lr": 1}, {"on_fit_config_fn": lambda round: {"lr": 2}}, "both set lr"),
        ({"flower.fit_config.lr": 1}, {"flower": None}, "there is no Flower client"),
        ({}, {"flower": None, "client": Adding}, "Flower's go in flower="),
        ({}, {"flower": Adding(0)}, "which all clients would share"),
        ({}, {"flower": theirs.TorchClient}, r"takes \(partition, partitions, epochs\)"),
        ({}, {"flower": NumPyClient, "model": lambda: [np.zeros(1)]}, "neither a fit method"),
        (TORCH, {"flower": theirs.app}, "has no get_parameters"),
        ({}, {"model": theirs.Net}, "has 1 arrays, but the model has 9"),
        ({}, {"model": lambda: [np.zeros(3)]}, r"array 0 has shape \(2,\)"),
    ],
)
def test_what_cannot_work_is_refused_by_name(run, settings, given, words):
    with pytest.raises(ConfigError, match=words):
        run(settings, **{"flower": Adding} | given)


def test_a_bad_reply_names_its_cause(run):
    for client, words in [
        (returning(), "was sent the model's 1 arrays, but returned 0"),
        (returning(np.zeros(3)), r"its 0 has shape \(3,\)"),
        (FailsToEvaluate, "client 0 cannot evaluate in round 1: .*no test set"),
    ]:
        with pytest.raises(RunError, match=words):
            run(flower=client)
    fractions = returning(np.zeros(1), np.full(1, 0.5))
    fractions.get_parameters = lambda self, config: [np.zeros(1), np.zeros(1, int)]
    with pytest.raises(RunError, match="its array 1 has fractions"):
        run(flower=fractions)
