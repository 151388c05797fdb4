"""A user's data sets: when they are read, whose they stay, and the values that reach the model."""

import collections
import dataclasses
import functools
import random
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import Dataset, Subset, TensorDataset

from pbbackend._runfolder import settings
from pbbackend._util import portable, seeds
from pbbackend.config import Config
from pbbackend.data import load
from pbbackend.data.sources import load_for
from pbbackend.errors import ConfigError, DataError
from pbbackend.federation.strategies import FedAdam
from pbbackend.training import Client, CounterCallback, Event
from support.federation import ON_STUBS, column, outcome, said, small_config

THREE = {"clients.total": 3, "data.size": None, "train.rounds": 1}
PAIRS = TensorDataset(torch.ones(12, 2), torch.arange(12) % 2)


class Noisy(Dataset):
    """A sample has its row, and a draw from each kind of generator."""

    def __init__(self, rows):
        self.rows, self.reads, self.transforms = rows, 0, [{"own": np.random.default_rng()}]

    def __len__(self):
        return self.rows

    def __getitem__(self, row):
        self.reads += 1
        draws = random.random(), np.random.rand(), float(torch.rand(())), self.transforms[0]["own"].random()
        return torch.tensor([row, *draws]), row % 2


def watching(seen):
    """A Client that notes its inputs, by round and client."""

    class Watching(Client):
        def run(self):
            seen[self.round, self.client_id] = self.trainset[:][0], self.testset[:][0] if self.testset else None
            super().run()

    return Watching


def marked(mark, rows=6):
    return TensorDataset(torch.full((rows, 2), float(mark)), torch.arange(rows) % 2)


def test_only_the_samples_in_use_are_read(run):
    huge = Noisy(10**5)
    assert run(data=(huge, Noisy(4)), model=lambda: nn.Linear(5, 2)).finished
    assert 3 * 3 * 20 <= huge.reads < 3 * 3 * 20 + 20


def test_transforms_draw_anew_at_each_read_and_the_same_in_a_resumed_run(run):
    whole, resumed = {}, {}
    given = {"model": lambda: nn.Linear(5, 2)}
    run(THREE | {"train.rounds": 2}, data=Noisy(30), client=watching(whole), **given)
    out = run(THREE, data=Noisy(30), client=watching({}), **given).out
    run(THREE | {"train.rounds": 2}, data=Noisy(30), client=watching(resumed), out=out, resume=True, **given)
    first, second = whole[1, 0][0], whole[2, 0][0]
    assert (first == second).all(0).tolist() == [True, False, False, False, False]
    assert torch.equal(resumed[2, 0][0], second)
    with pytest.raises(ConfigError, match="the data was"):
        run(
            THREE | {"train.rounds": 3},
            data=Subset(Noisy(31), range(1, 31)),
            out=out,
            resume=True,
            client=watching({}),
            **given,
        )


@pytest.mark.parametrize("listed", ["no", "rightly", "wrongly"])
def test_a_partition_by_label_finds_the_labels_of_a_lazy_set(run, listed):
    seen, data = {}, Noisy(200)
    data.targets = {"no": None, "rightly": np.arange(200) % 2, "wrongly": np.arange(200) // 100}[listed]
    shards = THREE | {
        "clients.total": 2,
        "clients.per_round": 2,
        "data.partition": "shard",
        "data.shards_per_client": 1,
    }
    run(shards | {"data.size": 10}, data=Subset(data, range(199, -1, -1)), client=watching(seen))
    assert sorted((train[:, 0] % 2).unique().tolist() for train, _ in seen.values()) == [[0], [1]]
    assert (data.reads < 200) == (listed == "rightly")


@pytest.mark.parametrize("collate", [None, torch.utils.data.default_collate])
def test_each_client_keeps_its_own_training_and_test_sets(run, collate):
    seen = {}
    data = {name: marked(ord(name)) for name in "abc"}, {name: marked(-ord(name), 2) for name in "cab"}
    out = run(THREE | {"clients.do_test": True}, data=data, client=watching(seen), collate=collate).out
    found = {client: [part[:, 0].tolist() for part in parts] for (_, client), parts in seen.items()}
    assert found == {client: [[97 + client] * 6, [-97 - client] * 2] for client in range(3)}
    saved = Config.load(out / "config.json").data
    assert (saved.partition, "default_collate" in str(saved.collate)) == ("natural", collate is not None)


def test_sets_that_do_not_fit_the_clients_are_refused(run):
    sites = [marked(site) for site in range(3)]
    with pytest.raises(DataError, match=r'set clients.total = 3, or data.partition = "iid"'):
        run(data=sites)
    with pytest.raises(DataError, match="not for the same clients"):
        run(THREE | {"clients.do_test": True}, data=(sites, sites[:2]))


def test_a_file_whose_clients_the_config_does_not_fit_is_pooled_with_a_warning(run, tmp_path):
    np.savez(tmp_path / "a.npz", x=np.zeros((30, 2)), y=np.arange(30) % 2, clients=np.arange(30) % 3)
    assert ["pooled" in text for text in said(run(data=tmp_path / "a.npz").out, "WARNING")] == [True]


BYTES = TensorDataset(torch.full((30, 2), 200, dtype=torch.uint8), torch.arange(30) % 2)


@pytest.mark.parametrize("data", [BYTES, type("Lazy", (Subset,), {})(BYTES, range(30))])
@pytest.mark.parametrize(
    ("model", "scale", "expected"),
    [
        (lambda: nn.Linear(2, 2), None, torch.tensor(200.0)),
        (lambda: nn.EmbeddingBag(256, 2), None, torch.tensor(200)),
        (lambda: nn.Linear(2, 2), 100.0, torch.tensor(2.0)),
        (None, None, torch.tensor(200.0) / 255),
    ],
)
def test_bytes_are_divided_only_on_request_or_for_a_built_in_model(run, data, model, scale, expected):
    seen = {}
    run(THREE | {"data.scale": scale}, data=data, model=model, client=watching(seen))
    torch.testing.assert_close(seen[1, 0][0][0, 0], expected, rtol=0, atol=0)


@pytest.mark.parametrize("labels", [[0, 1, -100], [[0, -1], [1, 1], [1, -1]]])
def test_labels_that_mark_padding_are_kept(run, labels):
    y = torch.tensor(labels * 10)
    data = TensorDataset(torch.ones(30, 2, *y.shape[1:]), y)
    loss = nn.CrossEntropyLoss(ignore_index=int(y.min()))
    assert np.array_equal(load((data, data)).train_y, y)
    assert run(THREE, data=data, model=lambda: nn.Linear(2, 2), loss=loss).loss > 0


def test_a_scale_that_would_have_no_effect_is_refused(run):
    with pytest.raises(ConfigError, match=r"data\.scale is set"):
        run({"data.scale": 2.0}, data=marked(1))


def test_a_run_of_the_first_release_goes_on_pooling_and_dividing(run):
    sites, model = [Subset(BYTES, range(start, start + 10)) for start in (0, 10, 20)], lambda: nn.Linear(2, 2)
    as_released = THREE | {"data.partition": "iid", "data.scale": 255.0}
    out = run(as_released, data=sites, model=model).out
    stored = settings.read_identity(out)
    newer = {settings.MODEL_KEY, "data.scale", "model.unfrozen"}
    settings.write_identity(out, {key: stored[key] for key in stored.keys() - newer})
    for rounds in 2, 3:
        resumed = run(THREE | {"train.rounds": rounds}, data=sites, model=model, out=out, resume=True)
    assert resumed.weights_sha256 == run(as_released | {"train.rounds": 3}, data=sites, model=model).weights_sha256


class Locked(Noisy):
    def __init__(self, is_random):
        super().__init__(10)
        self.lock, self.is_random = threading.Lock(), is_random

    def __getitem__(self, row):
        return super().__getitem__(row) if self.is_random else (torch.tensor([row]), 0)


def test_a_set_that_cannot_be_pickled_is_made_anew_or_read_once_if_that_changes_nothing():
    def in_stub(source):
        return portable.restore(load_for(small_config(), source).for_stubs()).part("train")

    remade = in_stub(lambda: Locked(is_random=True))
    with seeds.preserved():
        assert not torch.equal(remade[0][0], remade[0][0])
    copied = in_stub(Locked(is_random=False))
    assert len({int(copied[row][0]) for row in range(8)}) == len(copied) == 8
    with pytest.raises(DataError, match=r"`lock` of Locked.*Give a function"):
        in_stub(Locked(is_random=True))


def test_a_mapped_file_goes_to_stubs_by_its_name(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(400_000.0).reshape(-1, 4))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    views = [mapped, np.asarray(mapped)[90_000:10:-3, 1]]
    described = portable.describe(views)
    assert (len(described.pickled) < 2000, described.arrays) == (True, [])
    assert all(map(np.array_equal, portable.restore(described), views))


def test_load_reads_a_lazy_set_into_arrays():
    assert load(Noisy(10)).train_x.shape == (8, 5)


@pytest.mark.parametrize("engine", ["auto", "reference"])
def test_the_global_models_scores_have_their_spread_over_the_clients_test_sets(run, engine):
    draw = torch.Generator().manual_seed(0)
    sets = [TensorDataset(torch.randn(rows, 4, generator=draw), torch.arange(rows) % 3) for rows in (5, 9, 16)]
    settings = THREE | {"clients.per_round": 1, "runtime.engine": engine}
    data = dict(zip("abc", sets, strict=True)), dict(zip("cab", (sets[2], *sets[:2]), strict=True))
    result = run(settings, data=data, model=lambda: nn.Linear(4, 3))
    scored = [(result.load_model()(x).detach(), y) for x, y in (each.tensors for each in sets)]
    expected = {
        "accuracy": [float((output.argmax(1) == y).double().mean()) for output, y in scored],
        "loss": [float(nn.functional.cross_entropy(output, y)) for output, y in scored],
    }
    for name, values in expected.items():
        assert getattr(result, name) == pytest.approx(np.average(values, weights=[5, 9, 16]))
        found = [result.metrics[f"{name}_{end}"] for end in ("std", "min", "max")]
        assert found == pytest.approx([np.std(values), min(values), max(values)], abs=1e-6)
    assert result.evaluate()["loss_std"] == result.metrics["loss_std"]


class Itemwise(Subset):
    """Read lazily, since it is a class of the user's."""


@pytest.mark.parametrize("form", ["arrays", "fused", "lazy", "dicts", "npz"])
def test_a_double_model_gets_float64_unrounded(run, tmp_path, form):
    x = 1 + 1e-12 * torch.arange(12.0, dtype=torch.float64)[:, None]  # All are 1 as float32.
    pairs = TensorDataset(x, y := 2 + (x - 1) * 3)
    np.savez(npz := tmp_path / "data.npz", train_x=x, train_y=y, test_x=x, test_y=y)
    dicts = [{"input": one.numpy(), "y": other.numpy()} for one, other in pairs]
    data = {"lazy": (Itemwise(pairs, range(12)),) * 2, "dicts": (dicts, dicts), "npz": npz}.get(form, (pairs, pairs))

    def model():
        layer = nn.Linear(1, 1, bias=False).double()
        nn.init.constant_(layer.weight, 2)
        return layer

    def look(context):
        context.model(context.batch["input"] if form == "dicts" else context.batch[0])

    settings = THREE | {"train.loss": "mse", "runtime.engine": "auto" if form == "fused" else "reference"}
    result = run(settings, data=data, model=model, callbacks=[CounterCallback(Event.ON_ROUND_END, look, "look")])
    assert any("the fused engine trains" in line for line in said(result.out, "INFO")) == (form == "fused")
    weight = 2 - 0.1 * float((2 * x * (2 * x - y)).mean())
    assert float(result.load_weights()["weight"]) - 2 == pytest.approx(weight - 2, rel=1e-2, abs=0)
    loss = pytest.approx(float(((weight * x - y) ** 2).mean()), rel=1e-2, abs=0)
    assert (result.loss, result.evaluate(data=data)["loss"]) == (loss, loss)


def test_a_float32_model_has_the_same_bits_from_float64_arrays(run):
    x, y = torch.randn(12, 2, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).unbind(1)
    for engine in "auto", "reference":
        settings = THREE | {"train.loss": "mse", "train.batch_size": 1, "runtime.engine": engine}
        wide, narrow = (
            run(settings, data=TensorDataset(x.to(dtype), y.to(dtype)), model=lambda: nn.Linear(3, 3)).out
            for dtype in (torch.float64, torch.float32)
        )
        assert (wide / "model.safetensors").read_bytes() == (narrow / "model.safetensors").read_bytes()


def test_no_tensor_passes_through_collate_or_the_clients_class(run):
    @dataclasses.dataclass(slots=True)
    class Mixer:
        total: torch.Tensor
        previous: object = None

    mixer, bank, last, batches = Mixer(torch.zeros(1)), {"x": []}, None, 0

    def collate(samples, *, kept):
        nonlocal last, batches
        x, y = torch.utils.data.default_collate(samples)
        mixer.previous, last, batches = x, x, batches + 1
        mixer.total += 1
        bank["x"].append(x)
        kept.append(x)
        return x, y

    wrapped = functools.partial(collate, kept=collections.deque(maxlen=2))

    class Base(Client):
        total, teacher, heads = np.zeros(1), nn.Linear(1, 1), [None] * 100

    class Leaking(Base):
        previous, has_previous, by_name, rows = None, False, collections.defaultdict(dict), list(range(1000))

        def train(self, reg=None):
            kind = type(self)
            assert (mixer.previous, mixer.total, bank, last, batches) == (None, 0, {"x": []}, None, 0)
            assert (kind.previous, kind.has_previous, kind.by_name, kind.heads) == (None, False, {}, [None] * 100)
            assert (kind.total, kind.teacher.bias.item(), len(wrapped.keywords["kept"])) == (0, bias, 0)
            assert not hasattr(kind, "added")
            super().train()
            kind.previous, kind.has_previous, kind.added = self.model.weight.clone(), True, [torch.ones(1)]
            kind.by_name["weight"][self.client_id] = kind.heads[self.client_id] = kind.previous
            Base.total += 1
            Base.teacher.bias.data += 1

    bias = Base.teacher.bias.item()
    gets_a_batch = CounterCallback(Event.ON_ROUND_END, lambda context: None, "look")
    given = {"model": lambda: nn.Linear(2, 2), "callbacks": [gets_a_batch]}
    out = run(THREE | {"train.rounds": 2}, data=PAIRS, collate=wrapped, client=Leaking, **given).out
    assert column(out, "clients", "outcome") == ["used"] * 6
    told = [text.partition(" is put back after each task")[0] for text in said(out, "WARNING")]
    assert {"Leaking.by_name", "Base.heads", "collate.bank", "Mixer.previous"} <= set(told)
    assert len(told) == len(set(told))
    assert (mixer.previous, last, Leaking.previous, Leaking.by_name) == (None, None, None, {})


def test_a_stub_puts_back_numbers_too_but_not_the_runs_model_or_a_librarys_cache(run):
    net = nn.Linear(2, 2)

    class Collate:
        """Like Hugging Face's collators, it holds the model, and a library's object that fills a cache."""

        def __init__(self):
            self.model, self.batches, self.library = net, 0, torch.utils.data.SequentialSampler([])

        def __call__(self, samples):
            self.batches += 1
            self.library.data_source.append(self.batches)
            return torch.utils.data.default_collate(samples)

    class Counting(Client):
        tasks = 0

        def train(self, reg=None):
            assert (Counting.tasks, inner.batches, sizes) == (0, 0, {})
            assert inner.library.data_source
            Counting.tasks += 1
            super().train()

    def collate(samples):
        sizes[len(samples)] = True
        return inner(samples)

    inner, sizes, settings = Collate(), {}, THREE | {"train.rounds": 2}
    given = {"data": PAIRS, "model": lambda: net}
    result = run(settings | ON_STUBS | {"runtime.stubs": 1}, collate=collate, client=Counting, **given)
    assert outcome(result.out) == outcome(run(settings, collate=torch.utils.data.default_collate, **given).out)


def test_inline_clients_notes_stay_and_so_does_what_the_server_changes(run):
    class Experiment:
        def __init__(self):
            self.sizes, self.strategy = [], FedAdam()

        def collate(self, samples):
            self.sizes.append(len(samples))
            return torch.utils.data.default_collate(samples)

    own, settings, given = Experiment(), THREE | {"train.rounds": 3}, {"data": PAIRS, "model": lambda: nn.Linear(2, 2)}
    result = run(settings, collate=own.collate, strategy=own.strategy, **given)
    plain = run(settings, collate=torch.utils.data.default_collate, strategy=FedAdam(), **given)
    assert (result.weights_sha256, said(result.out, "WARNING")) == (plain.weights_sha256, [])
    assert len(own.sizes) > 9
