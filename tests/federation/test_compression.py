"""Compression against its formulas, and the bytes that a run counts."""

import numpy as np
import pytest
import torch
from torch import nn

from pbbackend.config import Config
from pbbackend.errors import ConfigError
from pbbackend.federation import Strategy
from pbbackend.training import Client
from support.federation import by_round, column, outcome
from support.federation_parts import BatchNormNet

TWO = {"clients.total": 2, "clients.per_round": 2}
TOP_K = {"compression.name": "topk", "compression.share": 0.01}
PARAMETERS, BUFFER_BYTES = 64 * 16 + 16 + 2 * 16 + 16 * 10 + 10, 2 * 16 * 4 + 8  # Of BatchNormNet.
MODEL_BYTES = 4 * PARAMETERS + BUFFER_BYTES


def linear():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))


def change_of(client, round):
    return np.random.default_rng([client, round]).normal(size=650).astype(np.float32)


class Scripted(Client):
    def train(self, reg=None):
        change = torch.from_numpy(change_of(self.client_id, self.round))
        self.model[1].weight.data += change[:640].view(10, 64)
        self.model[1].bias.data += change[640:]


def received(run, settings):
    class Listening(Strategy):
        def add(self, update, weight):
            super().add(update, weight)
            deltas[update.client_id].append(update.delta.numpy())

    deltas = {0: [], 1: []}
    run(TWO | settings, model=linear, client=Scripted, strategy=Listening)
    return deltas


def test_top_k_sends_the_largest_and_carries_the_rest_to_the_clients_next_task(run):
    for client, deltas in received(run, TOP_K | {"compression.share": 0.1}).items():
        assert len(deltas) == 3
        error = np.zeros(650)
        for round, delta in enumerate(deltas, 1):
            error += change_of(client, round)
            expected = np.where(abs(error) >= np.sort(abs(error))[-65], error, 0)
            assert delta == pytest.approx(expected, abs=1e-5)
            error -= expected


def test_quantization_rounds_to_a_neighbouring_level_of_each_tensor_without_bias(run):
    remainders, went_up = [], []
    for client, deltas in received(run, {"compression.name": "quantize", "compression.bits": 2}).items():
        for round, delta in enumerate(deltas, 1):
            for true, sent in zip(np.split(change_of(client, round), [640]), np.split(delta, [640]), strict=True):
                exact, level = (3 * (each - true.min()) / np.ptp(true) for each in (true, sent))
                assert level == pytest.approx(level.round(), abs=1e-4)
                assert (abs(level - exact) < 1).all()
                remainders += list(exact % 1)
                went_up += list(level > exact + 1e-4)
    remainders, went_up = np.array(remainders), np.array(went_up)
    for half in remainders < 0.5, remainders >= 0.5:
        assert went_up[half].mean() == pytest.approx(remainders[half].mean(), abs=0.04)


@pytest.mark.parametrize(
    ("settings", "up"),
    [
        ({}, MODEL_BYTES),
        (TOP_K, 12 * (4 + 4) + BUFFER_BYTES),
        ({"compression.name": "quantize", "compression.bits": 4}, PARAMETERS // 2 + 6 * 2 * 4 + BUFFER_BYTES),
    ],
)
def test_the_bytes_go_into_the_history_and_into_virtual_time(run, settings, up):
    out = run(TWO | settings | {"link.min_speed": 1.0, "link.max_speed": 1.0}, model=BatchNormNet).out
    assert column(out, "history", "bytes_up") == [2 * up] * 3
    assert column(out, "history", "bytes_down") == [2 * MODEL_BYTES] * 3
    assert column(out, "history", "virtual_s")[0] == pytest.approx((up + MODEL_BYTES) / 1000)


def test_a_strategys_own_tensors_are_counted_and_a_drop_out_only_downloads(run):
    out = run({"strategy.name": "scaffold", "clients.dropout": 0.4}, model=BatchNormNet).out
    used = [sum(row["outcome"] == "used" for row in rows) for rows in by_round(out)]
    assert 0 < sum(used) < 9
    assert column(out, "history", "bytes_up") == [count * (MODEL_BYTES + 4 * PARAMETERS) for count in used]
    assert column(out, "history", "bytes_down") == [3 * (MODEL_BYTES + 4 * PARAMETERS)] * 3


@pytest.mark.parametrize("name", ["topk", "quantize"])
def test_a_compressed_run_resumes_exactly(run, name):
    settings = {"compression.name": name, "strategy.name": "fedbuff", "strategy.buffer": 2}
    out = run(settings | {"train.rounds": 2}, model=linear).out
    resumed, whole = (run(settings | {"train.rounds": 4}, model=linear, out=each, resume=True) for each in (out, None))
    assert outcome(resumed.out) == outcome(whole.out)


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"share": 0.1}, 'compression.share is set, but only compression.name = "topk" uses it'),
        ({"name": "topk", "bits": 4}, 'compression.bits is set, but only compression.name = "quantize" uses it'),
        ({"name": "topk", "share": 0}, "compression.share is 0"),
        ({"name": "quantize", "bits": 17}, "compression.bits is 17"),
    ],
)
def test_a_setting_that_would_have_no_effect_or_no_meaning_is_refused(section, message):
    with pytest.raises(ConfigError, match=message):
        Config.from_dict({"compression": section})
