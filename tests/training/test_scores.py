"""The accuracy and the loss that a run reports are those that the user would work out by hand."""

import math
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from pbbackend.errors import BadValue, ConfigError
from pbbackend.training import Client, Samples
from pbbackend.training.batch import Pair
from pbbackend.training.components import Components
from pbbackend.training.evaluator import Score, evaluate
from support.federation import column, said, small_config

_random = torch.Generator().manual_seed(0)
N, C = 30, 4
ROWS, SQUARE, PIXELS = (torch.randn(N, *shape, generator=_random) for shape in [(C,), (C, C), (C, 3, 3)])
CLASSES, TOKENS, MASKS = (torch.randint(C, (N, *shape), generator=_random) for shape in [(), (C,), (3, 3)])
LABELS, WEIGHTS = (TOKENS % 2).float(), torch.tensor([0.1, 1, 2, 5])
PADDED = TOKENS.where(torch.arange(C) < torch.arange(N)[:, None] // 6, -100)  # The first six samples are all padding.
COLUMN, YES = ROWS[:, :1], CLASSES % 2


def scored(output, targets, loss, model=None):
    """In uneven batches and pieces."""
    batches = list(map(Pair, *(each.split([5, 1, 16, 8]) for each in (output, targets))))
    pieces = (list(evaluate(model or nn.Identity(), loss, each)) for each in (batches[:3], batches[3:]))
    return Score.total(Score(*piece) for piece in pieces)


def flat(output, y, **options):
    return F.cross_entropy(output.flatten(0, 1), y.flatten(), **options)


def masked(output, y):
    losses = flat(output, y, reduction="none")
    losses *= y.flatten() != 0
    return losses.sum() / (y != 0).sum()


def focal(output, y):
    miss = (output.sigmoid() - y).abs()
    return (miss**2 * F.binary_cross_entropy_with_logits(output, y, reduction="none")).mean()


def by_hand(output, y):
    return -output.log_softmax(-1).gather(-1, y.unsqueeze(-1)).squeeze(-1)


LAST_AXIS = SQUARE.argmax(-1) == TOKENS
KINDS = {
    "classes": (ROWS, CLASSES, F.cross_entropy, ROWS.argmax(1) == CLASSES),
    "unlabelled rows": (ROWS, PADDED[:, 0], F.cross_entropy, (ROWS.argmax(1) == PADDED[:, 0])[6:]),
    "the loss as an object": (ROWS, PADDED[:, 0], nn.CrossEntropyLoss(), (ROWS.argmax(1) == PADDED[:, 0])[6:]),
    "an ignored class": (ROWS, CLASSES, nn.CrossEntropyLoss(ignore_index=0), (ROWS.argmax(1) == CLASSES)[CLASSES > 0]),
    "class weights": (ROWS, CLASSES, nn.CrossEntropyLoss(WEIGHTS), ROWS.argmax(1) == CLASSES),
    "priors": (ROWS, CLASSES, lambda out, y: F.cross_entropy(out + WEIGHTS, y), ROWS.argmax(1) == CLASSES),
    "distances": (ROWS, CLASSES, lambda out, y: F.cross_entropy(-out, y), ROWS.argmin(1) == CLASSES),
    "one-hot": (ROWS, F.one_hot(CLASSES).float(), F.cross_entropy, ROWS.argmax(1) == CLASSES),
    "classes first": (SQUARE, TOKENS, F.cross_entropy, SQUARE.argmax(1) == TOKENS),
    "classes last": (SQUARE, TOKENS, flat, LAST_AXIS),
    "padding of -100": (SQUARE, PADDED, flat, LAST_AXIS[PADDED != -100]),
    "padding of 0": (SQUARE, TOKENS, lambda out, y: flat(out, y, ignore_index=0), LAST_AXIS[TOKENS != 0]),
    "a mask": (SQUARE, TOKENS, masked, LAST_AXIS[TOKENS != 0]),
    "a loop": (SQUARE, TOKENS, lambda out, y: sum(map(F.cross_entropy, out, y)) / len(y), LAST_AXIS),
    "pixels": (PIXELS, MASKS, nn.NLLLoss(ignore_index=3), (PIXELS.argmax(1) == MASKS)[MASKS != 3]),
    "a logit": (COLUMN, YES, lambda out, y: F.binary_cross_entropy_with_logits(out[:, 0], y.float()), None),
    "a sigmoid": (COLUMN.sigmoid(), YES, lambda out, y: nn.BCELoss()(out[:, 0], y.float()), None),
    "several labels": (ROWS, LABELS, nn.BCEWithLogitsLoss(), (ROWS > 0) == LABELS),
    "a sure focal loss": (ROWS * 30, LABELS, focal, (ROWS > 0) == LABELS),
    "one against all": (
        ROWS,
        CLASSES,
        lambda out, y: F.binary_cross_entropy_with_logits(out, F.one_hot(y, C).float()),
        ROWS.argmax(1) == CLASSES,
    ),
    "by hand": (SQUARE, TOKENS, lambda out, y: by_hand(out, y).mean(), LAST_AXIS),
    "a mask by hand": (SQUARE, TOKENS, lambda out, y: (by_hand(out, y) * (y != 0)).mean(), LAST_AXIS[TOKENS != 0]),
    "a hinge": (COLUMN, YES, lambda out, y: (1 - out[:, 0] * (2 * y - 1)).relu().mean(), None),
    "squares of a sigmoid": (COLUMN.sigmoid(), YES, lambda out, y: (out[:, 0] - y).square().mean(), None),
}


@pytest.mark.parametrize(("output", "targets", "loss", "is_right"), KINDS.values(), ids=KINDS)
def test_pieces_give_the_accuracy_and_the_loss_of_the_whole(output, targets, loss, is_right):
    is_right = (COLUMN[:, 0] > 0) == YES if is_right is None else is_right
    expected = {"accuracy": is_right.double().mean().item(), "loss": loss(output, targets).item()}
    assert scored(output, targets, loss).as_metrics() == pytest.approx(expected, rel=1e-5)
    assert torch.is_grad_enabled()


def test_a_summed_loss_is_reported_for_a_sample():
    loss = nn.CrossEntropyLoss(reduction="sum")
    assert scored(SQUARE, PADDED, loss).loss == pytest.approx(loss(SQUARE, PADDED).item() / N, rel=1e-5)


class Wrapped(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.forward = wrap


@pytest.mark.parametrize("loss", [F.cross_entropy, lambda out, y: by_hand(out, y).mean()])
@pytest.mark.parametrize(("wrap", "key"), [(lambda x: {"hidden": -x, "scores": x}, "scores"), (lambda x: (-x, x), 1)])
def test_the_part_of_an_output_that_the_loss_reads_is_scored(wrap, key, loss):
    score = scored(ROWS, CLASSES, lambda output, y: loss(output[key], y), Wrapped(wrap))
    assert score.accuracy == (ROWS.argmax(1) == CLASSES).sum().item() / N


def test_the_built_in_mse_is_tried_on_the_logits_of_a_dict():
    loss = Components(small_config({"train.loss": "mse"}), {}).loss()
    score = scored(ROWS, CLASSES, loss, Wrapped(lambda x: {"logits": x}))
    assert score.accuracy == (ROWS.argmax(1) == CLASSES).sum().item() / N


def test_a_model_that_shifts_its_own_targets_is_scored_on_the_next_token():
    class Text(NamedTuple):
        x: torch.Tensor
        targets: torch.Tensor
        size: int = N

        def output_of(self, model):
            return {"loss": flat(self.x[:, :-1], self.targets[:, 1:])}

        def loss_of(self, output, loss_fn):
            return output["loss"]

    is_right = (SQUARE[:, :-1].argmax(-1) == PADDED[:, 1:])[PADDED[:, 1:] != -100]
    assert evaluate(nn.Identity(), None, [Text(SQUARE, PADDED)]).accuracy == is_right.double().mean().item()


class OwnLoss(nn.Module):
    def forward(self, x, labels):
        return {"loss": F.cross_entropy(x, labels), "logits": x}


def test_a_compiled_model_with_its_own_loss_is_scored_as_the_plain_one():
    model = OwnLoss()
    model.compile(backend="eager")
    batches = [Pair(ROWS, PADDED[:, 0])]
    found, expected = (evaluate(each, F.cross_entropy, batches).as_metrics() for each in (model, nn.Identity()))
    if torch.__version__ < "2.5":  # Its compiler hides the call, so no accuracy is reported.
        del expected["accuracy"]
    assert found == pytest.approx(expected)


def hardest(output, y):
    return F.cross_entropy(output, y, reduction="none").topk(1).values.mean()


@pytest.mark.parametrize(
    ("output", "targets", "loss", "why"),
    [
        (ROWS, ROWS.flip(0), F.mse_loss, "not classes"),
        (ROWS, ROWS.sigmoid(), F.binary_cross_entropy_with_logits, "not classes"),
        (ROWS[:, 0], CLASSES, lambda out, y: F.l1_loss(out, y.float()), "does not read"),
        (ROWS, CLASSES, lambda out, y: (torch.cdist(out, out) * (y[:, None] == y)).mean(), "does not read"),
        (ROWS, CLASSES, lambda out, y: F.cross_entropy(out, y) + F.cross_entropy(-out, y), "2 classifications"),
        (ROWS, CLASSES, hardest, "fits best"),
    ],
)
def test_an_accuracy_that_would_be_a_guess_is_absent(output, targets, loss, why):
    score = scored(output, targets, loss)
    assert list(score.as_metrics()) == ["loss"]
    assert why in score.why_no_accuracy


@pytest.mark.parametrize(
    "loss", [nn.MSELoss(), F.l1_loss, lambda out, y: ((out - y) ** 2).mean(), lambda out, y: (y * out.exp()).mean()]
)
def test_a_loss_that_would_broadcast_is_refused(loss):
    with pytest.raises(BadValue, match=r"would broadcast to \(5, 5\)"):
        scored(COLUMN, ROWS[:, 1], loss)


def test_ranking_pairs_is_not_taken_for_a_broadcast():
    def ranking(output, y):
        return ((output[:, None] - output) * (y - y[:, None])).relu().mean()

    assert scored(ROWS[:, 0], ROWS[:, 1], ranking).loss > 0


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return x * self.scale


def trained(x, y, loss, lr):
    client = Client(0)
    client.config = small_config({"train.lr": lr, "train.batch_size": 4})
    client.set_data(Samples(x, y))
    client.configure(Scaled())
    client.loss_fn = loss
    torch.manual_seed(1)
    client.train()
    return client


@pytest.mark.parametrize("kind", ["unlabelled rows", "class weights", "padding of -100", "a mask"])
def test_training_reports_the_loss_of_the_whole_and_takes_the_steps_of_a_plain_loop(kind):
    x, y, loss, _ = KINDS[kind]
    assert trained(x, y, loss, 1e-12).loss == pytest.approx(loss(x, y).item(), rel=1e-5)
    model = Scaled()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(1)
    for rows in torch.randperm(N).split(4):
        optimizer.zero_grad()
        loss(model(x[rows]), y[rows]).backward()
        optimizer.step()
    assert trained(x, y, loss, 0.1).model.scale.item() == model.scale.item() != 1


def test_a_batch_of_only_padding_does_not_spoil_the_training_loss():
    y = torch.full((N,), -100).index_fill(0, torch.tensor([3]), 1)
    assert trained(ROWS, y, F.cross_entropy, 1e-12).loss == pytest.approx(F.cross_entropy(ROWS, y).item())
    assert math.isnan(trained(ROWS, y.clamp(max=-100), F.cross_entropy, 0.1).loss)


SMALL = {"clients.total": 2, "clients.per_round": 2, "data.size": None, "train.rounds": 2}


def both(x, y):
    return TensorDataset(x, y), TensorDataset(x, y)


def test_a_column_of_logits_trains_on_integer_labels(run):
    result = run(SMALL, data=both(COLUMN, YES), model=Scaled, loss=nn.BCEWithLogitsLoss)
    logits = COLUMN[:, 0] * result.load_weights()["scale"]
    assert result.accuracy == ((logits > 0) == YES).sum().item() / N
    assert result.loss == pytest.approx(F.binary_cross_entropy_with_logits(logits, YES.float()).item())


def test_selection_ranks_by_the_mean_of_batches(run):
    seen = []

    def loss(output, y):
        seen.append(value := F.cross_entropy(output, y, WEIGHTS))
        return value

    def choose(count, candidates):
        ranked.append(float(candidates.losses[0]))
        return [0]

    ranked, one = [], SMALL | {"clients.total": 1, "clients.per_round": 1}
    out = run(one, data=both(ROWS, CLASSES), model=Scaled, loss=loss, selection=choose).out
    batches = [value.item() for value in seen if value.requires_grad][:3]
    assert ranked[1] == pytest.approx(sum(batches) / 3)
    assert ranked[1] != pytest.approx(column(out, "clients", "loss")[0])


def test_a_run_says_once_why_it_has_no_accuracy_and_refuses_settings_that_need_one(run):
    parts = {"data": both(ROWS[:, 0], CLASSES), "model": Scaled}
    result = run(SMALL | {"train.loss": "mse"}, **parts)
    (warning,) = said(result.out, "WARNING")
    assert (result.accuracy, warning[:36]) == (None, "there is no accuracy, because the lo")
    settings = SMALL | {"train.loss": "mse", "train.target_accuracy": 0.5}
    with pytest.raises(ConfigError, match=r"train\.target_accuracy needs an accuracy, but the loss does not read"):
        run(settings, **parts)
    result = run(settings, **parts, metrics={"accuracy": lambda output, y: 0.75})
    assert (result.accuracy, result.rounds, said(result.out, "WARNING")) == (0.75, 1, [])


def test_a_run_whose_loss_would_broadcast_does_not_start(run):
    with pytest.raises(ConfigError, match=r"mse_loss compares shapes \(30, 1\) and \(30,\)"):
        run(SMALL, data=both(COLUMN, ROWS[:, 1]), model=Scaled, loss=nn.MSELoss)
