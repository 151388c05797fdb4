"""[privacy] against its formulas, and all that it must keep out of the model."""

import json
import logging
import math
import shutil
import sys

import numpy as np
import pytest
import torch
from torch import nn

from pbbackend._runfolder.summary import read_summary
from pbbackend.errors import ConfigError, RunError
from pbbackend.federation import Strategy
from pbbackend.federation.privacy import _draws
from pbbackend.federation.privacy._accountant import Accountant
from pbbackend.federation.strategies import FedAvgM, FedBuff, Median, Scaffold
from pbbackend.training import Callback, Client, CounterCallback, EarlyStopping, Event
from support import manual
from support.federation import FINDS_PARTS, ON_STUBS, PARTS, column, outcome, said, table
from support.federation_parts import BatchNormNet, Number

SECRET = {"privacy.clip": 0.5, "privacy.noise_multiplier": 1.1}
SEEDED = SECRET | {"privacy.seed": 7}
NO_NOISE = SEEDED | {"privacy.noise_multiplier": 0}
TABLE = {"data.source": str(manual.ROOT / "examples/pumps.csv"), "data.label": "condition", "data.ignore": ["site"]}


class Buffered(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(4000))
        self.frozen = nn.Parameter(torch.ones(3), requires_grad=False)
        self.register_buffer("total", torch.zeros(2000))
        self.register_buffer("mask", torch.tensor([0.0, 1.0, -math.inf]))
        self.register_buffer("positions", torch.arange(3))

    def forward(self, x):
        if self.training:
            self.total += x.sum()
        return self.w[:10].expand(len(x), 10)


def change_of(client):
    """Client 0's is shorter than the bound."""
    return np.random.default_rng(client).normal(size=6000) * (0.001, 0.1, 10, 1e30, 1, 1)[client]


class Scripted(Client):
    """Client 4 fails, and client 5 sends NaN."""

    def train(self, reg=None):
        assert self.client_id != 4
        change = torch.from_numpy(change_of(self.client_id)) * (math.nan if self.client_id == 5 else 1)
        self.model.w.data += change[:4000]
        self.model.total += change[4000:]


class Steps(Callback):
    """Keeps each round's change of the global model."""

    def __init__(self):
        super().__init__()
        self._versions = []

    def on_version(self, version, state_dict):
        self._versions.append(np.concatenate([state_dict()[name].numpy() for name in ("w", "total")]))

    def taken(self):
        return np.diff(np.array(self._versions, np.float64), axis=0)


def clipped_means(out, rounds, *, per_round):
    sums = np.zeros((rounds, 6000))
    for row in table(out, "clients"):
        if row["outcome"] == "used":
            change = change_of(row["client"])
            sums[row["round"] - 1] += change * min(1, 0.5 / np.linalg.norm(change))
    return sums / per_round


UNEVEN = {"seed": 2, "data.size": None, "data.size_range": [5, 40], "clients.per_round": 2, "clients.dropout": 0.2}


def test_a_step_is_the_sum_of_clipped_changes_over_the_expected_count_plus_noise(run):
    exact, noisy = Steps(), Steps()
    for settings, steps in (NO_NOISE, exact), (SEEDED, noisy):
        result = run(settings | UNEVEN | {"train.rounds": 20}, model=Buffered, client=Scripted, callbacks=[steps])
    out = result.out
    assert {0, 1, 2} <= set(column(out, "history", "reports"))
    assert any(row["failed"] and not row["reports"] for row in table(out, "history"))
    assert set(column(out, "clients", "outcome")) == {"used", "failed", "dropped"}
    expected = clipped_means(out, 20, per_round=2)
    assert abs(exact.taken() - expected).max() < 1e-6

    noise = (noisy.taken() - expected) / (1.1 * 0.5 / 2)
    for part in noise[:, :4000], noise[:, 4000:]:
        assert abs(part.std(axis=1) - 1).max() < 0.07
    assert abs(noise.mean()) < 0.015
    assert (abs(noise) > 2).mean() == pytest.approx(math.erfc(2**0.5), abs=0.003)
    assert abs(np.corrcoef(noise.reshape(60, 2000)) - np.eye(60)).max() < 0.12
    weights = result.load_weights()
    assert all(torch.equal(weights[name], Buffered().state_dict()[name]) for name in ("frozen", "mask", "positions"))


def test_no_block_of_noise_repeats_and_every_bit_of_the_key_counts():
    vectors = torch.zeros(2, 1 << 17)
    for vector, key in zip(vectors, (bytes(32), bytes(31) + b"\x80"), strict=True):
        _draws.add_noise(vector, key, "1", std=1.0)
    assert abs(np.corrcoef(vectors.view(4, -1)) - np.eye(4)).max() < 0.02


def test_each_client_is_sampled_on_its_own():
    sampled = np.zeros((4000, 8))
    for round, row in enumerate(sampled):
        row[list(_draws.poisson_sample(bytes(32), round, total=8, rate=0.25))] += 1
    assert abs(sampled.mean(axis=0) - 0.25).max() < 0.025
    assert abs(np.corrcoef(sampled.T) - np.eye(8)).max() < 0.06
    assert (sampled.sum(axis=1) == 0).mean() == pytest.approx(0.75**8, abs=0.02)
    many = list(_draws.poisson_sample(bytes(32), 1, total=10**7, rate=1e-4))
    assert 880 < len(set(many)) == len(many) < 1120


def epsilon_by_integration(rate, sigma, rounds, delta):
    """Rényi divergences of the mixture from N(0, sigma²), summed on a grid, and converted as by Balle et al. (2020)."""
    z, step = np.linspace(-12 * sigma, 12 * sigma + 64, 4001, retstep=True)
    log_density = -(z**2) / (2 * sigma**2) - math.log(sigma * math.sqrt(2 * math.pi) / step)
    log_ratio = np.logaddexp(math.log(1 - rate or 1e-300), math.log(rate) + (2 * z - 1) / (2 * sigma**2))
    return min(
        rounds * np.logaddexp.reduce(log_density + order * log_ratio) / (order - 1)
        + math.log(1 - 1 / order)
        - math.log(delta * order) / (order - 1)
        for order in [*np.arange(11, 110) / 10, *range(11, 64)]
    )


@pytest.mark.filterwarnings("error:Optimal order")
@pytest.mark.parametrize("case", [(0.01, 1.1, 1000, 1e-5), (1.0, 4.0, 10, 1e-6), (0.5, 0.3, 5000, 1e-3)])
def test_epsilon_is_the_renyi_bound(case):
    rate, sigma, rounds, delta = case
    found = Accountant(rate=rate, noise_multiplier=sigma, delta=delta).epsilon(rounds)
    assert found == pytest.approx(epsilon_by_integration(*case), rel=1e-4)


def test_the_run_reports_its_epsilon_and_what_really_ran(run):
    def own(context):
        seen.append(context.metrics["epsilon"])
        context.metrics["epsilon"] = 0.1

    seen = []
    result = run(SEEDED, model=Number, callbacks=[CounterCallback(Event.ON_ROUND_END, own, "own")])
    assert seen == pytest.approx([epsilon_by_integration(3 / 6, 1.1, rounds, 1e-5) for rounds in (1, 2, 3)], rel=1e-4)
    assert column(result.out, "history", "epsilon") == seen
    assert column(result.out, "history", "own_epsilon") == [0.1] * 3
    assert json.loads((result.out / "summary.json").read_text())["epsilon"] == result.epsilon == seen[-1]
    assert json.loads((result.out / "config.json").read_text())["strategy"]["weighting"] == "uniform"
    assert any("privacy.seed is set" in message for message in said(result.out, "WARNING"))
    assert read_summary(run(NO_NOISE, model=Number).out).epsilon == math.inf


def test_the_accountant_leaves_logging_alone_and_a_missing_one_is_named(run, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    for name in [name for name in sys.modules if name.partition(".")[0] == "opacus"]:
        monkeypatch.delitem(sys.modules, name)
    Accountant(rate=1, noise_multiplier=1, delta=0.1)
    assert logging.root.handlers == []
    monkeypatch.setitem(sys.modules, "opacus.accountants.analysis.rdp", None)
    with pytest.raises(ConfigError, match=r"pip install '.\[privacy\]'"):
        run(SEEDED, model=Number)


def test_the_key_is_secret_and_a_resume_has_the_same_bits(run, tmp_path):
    settings = SECRET | {"strategy.name": "fedadam", "train.rounds": 6, "checkpoint.every": 3}
    first, second = (run(settings, model=BatchNormNet) for _ in range(2))
    assert first.weights_sha256 != second.weights_sha256
    assert column(first.out, "clients", "client") != column(second.out, "clients", "client")
    path = first.out / "checkpoints/privacy-key.json"
    key = json.loads(path.read_text())["key"]
    assert (len(key), path.stat().st_mode & 0o077) == (64, 0)
    files = {each: each.read_bytes() for each in first.out.rglob("*") if each.is_file()}
    assert [each for each, content in files.items() if key.encode() in content or bytes.fromhex(key) in content] == [
        path
    ]

    copy = shutil.copytree(first.out, tmp_path / "copy")
    (copy / "checkpoints/round-000006.safetensors").unlink()
    assert outcome(run(settings, model=BatchNormNet, out=copy, resume=True).out) == outcome(first.out)
    with pytest.raises(ConfigError, match=r"privacy.noise_multiplier was 1.1"):
        run(settings | {"privacy.noise_multiplier": 2}, model=BatchNormNet, out=copy, resume=True)
    path.write_text(path.read_text().replace(key, key[::-1]))
    with pytest.raises(RunError, match=r"privacy-key.json is damaged"):
        run(settings, model=BatchNormNet, out=first.out, resume=True)
    path.unlink()
    with pytest.raises(RunError, match=r"privacy-key.json, which has the key of its noise, is missing"):
        run(settings, model=BatchNormNet, out=first.out, resume=True)


def test_a_seed_gives_the_same_bits_inline_and_on_two_stubs(run, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", FINDS_PARTS["PYTHONPATH"])
    settings = SEEDED | {"model.name": f"{PARTS}:BatchNormNet", "compression.name": "topk", "clients.dropout": 0.2}
    inline = run(settings)
    assert outcome(run(settings | ON_STUBS).out) == outcome(inline.out)
    assert run(settings | {"privacy.seed": 8}).weights_sha256 != inline.weights_sha256


@pytest.mark.parametrize(
    "compression", [{"compression.name": "topk"}, {"compression.name": "quantize", "compression.bits": 1}]
)
def test_a_compressed_update_is_within_the_bound(run, compression):
    steps, alone = Steps(), {"clients.total": 1, "clients.per_round": 1, "privacy.clip": 0.001}
    run(NO_NOISE | alone | compression, model=Buffered, client=Scripted, callbacks=[steps])
    assert np.linalg.norm(steps.taken(), axis=1) == pytest.approx([0.001] * 3, rel=1e-5)


def test_variances_stay_valid_counts_stay_out_and_spectral_norm_holds(run):
    def net():
        model = BatchNormNet()
        nn.utils.parametrizations.spectral_norm(model[-1])
        return model

    result = run(SEEDED | {"privacy.noise_multiplier": 12}, model=net)
    weights, model = result.load_weights(), net().eval()
    assert (weights["2.running_var"].min(), weights["2.num_batches_tracked"]) == (12 * 0.5 / 3, 0)
    model.load_state_dict(weights)
    assert torch.linalg.matrix_norm(model[-1].weight.detach(), 2) == pytest.approx(1, abs=0.05)
    assert math.isfinite(result.loss)
    assert set(column(result.out, "history", "failed")) == {0}


def test_a_validation_part_does_not_choose_the_model(run):
    result = run(SEEDED | {"privacy.noise_multiplier": 12, "data.validation_share": 0.1}, model=BatchNormNet)
    losses = column(result.out, "history", "val_loss")
    assert result.metrics["val_loss"] == losses[-1] > min(losses)
    assert result.best_round is None


def test_a_table_may_be_encoded_as_for_the_first_weights(run):
    public = run(TABLE | {"train.rounds": 1})
    assert run(SEEDED | TABLE | {"train.rounds": 1, "model.weights": str(public.out)}).epsilon > 0


def test_a_buffer_that_only_a_client_changes_must_be_named(run):
    class Marking(Client):
        def train(self, reg=None):
            self.model.mark += 1e6

    def net():
        model = Number()
        model.register_buffer("mark", torch.zeros(1))
        return model

    everyone = NO_NOISE | {"clients.per_round": 6}
    with pytest.raises(RunError, match=r"by round 2, 12 clients have failed.*it changed mark.*model.unfrozen"):
        run(everyone, model=net, client=Marking)
    with pytest.raises(RunError, match="by round 1, 6 clients have failed and 0 have reported"):
        run(everyone | {"train.rounds": 1}, model=net, client=Marking)
    result = run(everyone | {"model.unfrozen": ["mark"]}, model=net, client=Marking)
    assert result.load_weights()["mark"].item() == pytest.approx(3 * 0.5)


def test_an_own_strategy_gets_only_the_noisy_mean_and_is_left_as_it_was(run):
    class Own(Strategy):
        def apply(self, weights, mean_delta):
            weights += mean_delta

    own = Own()
    results = [
        run(SEEDED | UNEVEN, model=Number, strategy=each) for each in (own, None, FedAvgM(beta=0, weighting="uniform"))
    ]
    assert len({result.weights_sha256 for result in results}) == 1
    assert own.weighting == "samples"


def strategy_with(**attributes):
    return {"strategy": type("Own", (Strategy,), attributes)}


class Counting(Number):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.tensor(0))

    def forward(self, x):
        self.seen += len(x)
        return super().forward(x)


REFUSED = [
    ({"privacy.noise_multiplier": None}, {}, "privacy.clip is set, which needs privacy.noise_multiplier"),
    ({"privacy.clip": None}, {}, "privacy.noise_multiplier is set, which needs privacy.clip"),
    ({"privacy.delta": 1}, {}, "privacy.delta is 1"),
    *(
        ({"strategy.name": name}, {}, f'strategy.name is "{name}", which needs single updates')
        for name in ("scaffold", "median", "trimmed_mean", "krum", "fedasync", "fedbuff")
    ),
    ({"strategy.weighting": "samples"}, {}, 'strategy.weighting is "samples"'),
    ({"clients.selection": "high_loss_first"}, {}, 'clients.selection is "high_loss_first"'),
    ({"train.select_by": "accuracy"}, {}, "train.select_by is set"),
    ({"train.patience": 2}, {}, "train.patience is set"),
    ({"train.target_accuracy": 0.5}, {}, "train.target_accuracy is set"),
    ({}, {"selection": lambda count, candidates: [0]}, "selection= was passed"),
    ({}, {"strategy": Scaffold}, "Scaffold has its own add"),
    ({}, {"strategy": Median}, "Median has its own add"),
    ({}, {"strategy": FedBuff}, "FedBuff is asynchronous"),
    ({}, {"strategy": FedAvgM()}, 'FedAvgM has weighting = "samples"'),
    ({}, strategy_with(weighting="magnitude"), 'weighting = "magnitude"'),
    ({}, strategy_with(buffers_rule="median"), "buffers_rule"),
    ({}, strategy_with(apply=lambda self, *_: setattr(self, "weighting", "samples")), "changed its weighting"),
    *(
        ({}, strategy_with(**{method: lambda *_: {}}), f"its own {method}")
        for method in ("weight", "instructions_for", "choose_clients")
    ),
    ({}, {"callbacks": [EarlyStopping()]}, "early_stopping would stop the run"),
    ({}, {"callbacks": [CounterCallback(Event.ON_ROUND_END, lambda c: c.stop(), "own")]}, "a callback stopped the run"),
    ({}, {"model": Counting}, "seen changes in training and is int64"),
    (TABLE, {}, "the data is standardized"),
]


@pytest.mark.parametrize(("settings", "given", "message"), REFUSED, ids=[case[2] for case in REFUSED])
def test_what_the_guarantee_would_not_cover_is_refused_by_name(run, settings, given, message):
    with pytest.raises(ConfigError, match=message) as raised:
        run(SEEDED | settings, **{"model": Number} | given)
    assert "privacy" in str(raised.value)


def test_a_clients_update_has_the_same_bits_whoever_else_takes_part(run):
    def own_layers(dropout):
        settings = NO_NOISE | {"clients.per_round": 6, "clients.dropout": dropout, "train.rounds": 1, "train.epochs": 3}
        settings |= {"model.local": ["BatchNorm*"], "data.size": None, "data.size_range": [11, 40]}
        result = run(settings, model=BatchNormNet)
        assert any("the fused engine trains the clients one by one" in line for line in said(result.out, "INFO"))
        used = [row["client"] for row in table(result.out, "clients") if row["outcome"] == "used"]
        return {client: result.load_weights(client=client) for client in used}

    everyone, some = own_layers(0.0), own_layers(0.5)
    assert 0 < len(some) < len(everyone)
    for client, weights in some.items():
        local = [name for name in weights if "running" in name]
        assert local
        assert all(torch.equal(weights[name], everyone[client][name]) for name in local)
