"""However the same numbers are packed into samples and outputs, training gives the same weights."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate

from pbbackend.errors import ConfigError, RunError
from pbbackend.training import Callback, Client
from support.federation import REFERENCE

X = torch.randn(24, 4, generator=torch.Generator().manual_seed(0))
Y = X[:, :3].argmax(1)
TINY = {"clients.total": 2, "clients.per_round": 2, "data.size": None, "train.rounds": 1, "train.batch_size": 5}
TINY |= {"data.partition": "natural"}


class Packed(Dataset):
    def __init__(self, pack, samples):
        self.pack, self.samples = pack, samples

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, row):
        return self.pack(*self.samples[row])


def sites(wrap=lambda samples: samples, x=X, y=Y):
    return [wrap(TensorDataset(x[:12], y[:12])), wrap(TensorDataset(x[12:], y[12:]))], wrap(TensorDataset(x, y))


def linear(forward):
    """A model whose `forward` has `self.f`, the same layer in every test."""
    members = {"forward": forward, "f": nn.Linear.forward}
    return lambda: type("Net", (nn.Linear,), members)(4, 3)


def join(a, b):
    return torch.cat([a, b], 1)


def weights(result):
    return {name: tensor.tolist() for name, tensor in result.load_weights().items()}


@pytest.fixture
def plain(run):
    return lambda **data: weights(run(TINY | REFERENCE, data=sites(**data), model=lambda: nn.Linear(4, 3)))


FORMS = {
    "numpy and numbers": (lambda x, y: (x.double().numpy(), int(y)), lambda self, x: self.f(x), {}),
    "one input in a dict": (lambda x, y: {"image": x.tolist(), "label": y}, lambda self, x: self.f(x), {}),
    "keywords": (lambda x, y: {"b": x[2:], "a": x[:2], "y": y}, lambda self, a, b: {"logits": self.f(join(a, b))}, {}),
    "a dict and a target": (lambda x, y: ({"a": x[:2], "b": x[2:]}, y), lambda self, a, b: self.f(join(a, b)), {}),
    "the whole dict": (lambda x, y: {"x": x, "id": "text", "y": y}, lambda self, batch: self.f(batch["x"]), {}),
    "three items": (lambda x, y: (x[:2], x[2:], y), lambda self, a, b: (self.f(join(a, b)), a), {}),
    "torch's collate": (
        lambda x, y: ((x[:2], x[2:]), y),
        lambda self, a, b: self.f(join(a, b)),
        {"collate": default_collate},
    ),
    "own loss in a dict": (
        lambda x, y: {"x": x, "label": y},
        lambda self, x, labels=None: {"loss": cross_entropy(self.f(x), labels), "logits": -self.f(x).detach()},
        {},
    ),
    "own loss in a tuple": (lambda x, y: (x, y), lambda self, x, y: (cross_entropy(self.f(x), y), x), {}),
    "own loss, no targets": (lambda x, y: {"x": x, "k": y}, lambda self, x, k: cross_entropy(self.f(x), k), {}),
    "a given loss wins": (
        lambda x, y: (x, y),
        lambda self, x: {"loss": x.sum(), "logits": self.f(x)},
        {"loss": nn.CrossEntropyLoss()},
    ),
    "dict targets": (
        lambda x, y: (x, {"class": y}),
        lambda self, x: {"head": self.f(x)},
        {"loss": lambda output, target: cross_entropy(output["head"], target["class"])},
    ),
    "tuple targets": (
        lambda x, y: (x, (int(y), 0.5)),
        lambda self, x: (x, self.f(x)),
        {"loss": lambda output, target: cross_entropy(output[1], target[0])},
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_batch_trains_as_plain_arrays_do(run, plain, form):
    pack, forward, given = FORMS[form]
    result = run(TINY, data=sites(lambda each: Packed(pack, each)), model=linear(forward), **given)
    assert weights(result) == plain()
    assert result.accuracy == int((nn.functional.linear(X, **result.load_weights()).argmax(1) == Y).sum()) / len(Y)


def test_ragged_samples_are_padded_by_collate_and_refused_without(run, plain):
    def pad(samples):
        x = pad_sequence([torch.zeros(4), *(x for x, _ in samples)], batch_first=True)[1:]
        return x, torch.stack([y for _, y in samples])

    ragged = sites(lambda each: Packed(lambda x, y: (x[: 2 + y], y), each))
    padded = X * (torch.arange(4) < 2 + Y[:, None])
    assert weights(run(TINY, data=ragged, model=lambda: nn.Linear(4, 3), collate=pad)) == plain(x=padded)
    with pytest.raises(ConfigError, match=r"one sample\[0\] has shape .*collate="):
        run(TINY, data=ragged, model=lambda: nn.Linear(4, 3))


@pytest.mark.parametrize(
    ("pack", "forward", "message"),
    [
        (lambda x, y: {"x": x}, lambda self, x: self.f(x), "the batch has no targets"),
        (lambda x, y: (x, y), lambda self, x: (self.f(x), x.sum()), "returns a tuple with no .logits."),
        (lambda x, y: {"x": x, "extra": x, "y": y}, lambda self, x: self.f(x), "unexpected keyword argument 'extra'"),
    ],
)
def test_what_could_only_be_guessed_or_dropped_is_refused(run, pack, forward, message):
    with pytest.raises(ConfigError, match=message):
        run(TINY, data=sites(lambda each: Packed(pack, each)), model=linear(forward))


def test_a_client_trains_on_a_data_set_of_its_own(run, plain):
    class Flipper(Client):
        def set_data(self, data):
            self.trainset, self.testset = Packed(lambda x, y: (x, 2 - y), data), []

    class Loading(Client):
        def set_data(self, data):
            self.trainset, self.testset = DataLoader(data), []

    assert weights(run(TINY, data=sites(), model=lambda: nn.Linear(4, 3), client=Flipper)) == plain(y=2 - Y)
    with pytest.raises(RunError, match="not a DataLoader"):
        run(TINY, data=sites(), model=lambda: nn.Linear(4, 3), client=Loading)


def test_the_model_trains_on_the_batch_that_a_callback_assigns(run, plain):
    class Double(Callback):
        def on_batch_start(self, context):
            x, y = context.batch
            context.batch = 2 * x, y

    result = run(TINY, data=sites(), model=lambda: nn.Linear(4, 3), client_callbacks=[Double()])
    assert weights(result) == plain(x=2 * X) != plain()
