"""Users' model, data, loss, optimizer, client and strategy: from a config, from Python, and from the script itself."""

import functools
import json
import sys
import textwrap
import threading
from collections import Counter, OrderedDict, defaultdict

import numpy as np
import pytest
import torch
from torch import nn

from pbbackend._util import portable
from pbbackend.errors import BadType, ConfigError
from pbbackend.federation import Config, Federation
from pbbackend.ipc import Arena
from pbbackend.training import Event, LogScalars
from support.federation import ON_STUBS, line_with, logged
from support.federation_parts import Number, count_batches
from support.logs import records

# One step moves w by 3 * lr * 2 * (7 - w). The client adds 1, and the server takes half: 10 + (-1.8 + 1) / 2.
OWN = """
import torch
from pbbackend.federation import Config, Federation, Strategy
from pbbackend.ipc import Arena
from pbbackend.training import Client

class Net(torch.nn.Module):
    def __init__(self, start):
        super().__init__()
        self.w = torch.nn.Parameter(torch.tensor([start]))
    def forward(self, x):
        return self.w.expand(len(x))

def samples():
    return torch.utils.data.TensorDataset(torch.zeros(50, 1), torch.full((50,), 7.0))

class Squared:
    def __call__(self, output, target):
        return (output - target).square().mean()

def tripled_sgd(parameters, lr):
    return torch.optim.SGD(parameters, lr=3 * lr)

class AddsOne(Client):
    def train(self, reg=None):
        super().train(reg)
        self.model.w.data += 1

class PartialStep(Strategy):
    def __init__(self, share):
        self.share = share
    def apply(self, weights, mean_delta):
        weights.add_(mean_delta, alpha=self.share)
"""


def test_every_part_can_be_named_in_a_config(tmp_path):
    (tmp_path / "every_part.py").write_text(OWN)
    (tmp_path / "run.toml").write_text("""
        data.source = "every_part.py:samples"
        model = {name = "every_part.py:Net", args = {start = 10.0}}
        clients = {total = 2, class = "every_part.py:AddsOne"}
        train = {rounds = 1, loss = "every_part.py:Squared", optimizer = "every_part.py:tripled_sgd"}
        strategy = {name = "every_part.py:PartialStep", args = {share = 0.5}}
    """)
    result = Federation(Config.load(tmp_path / "run.toml"), out=tmp_path / "out").run()
    assert result.load_weights()["w"].item() == pytest.approx(9.6)
    assert (result.accuracy, result.loss) == (None, pytest.approx(2.6**2))


def test_every_part_can_be_defined_in_a_guarded_script(box):
    main = """
        if __name__ == "__main__":
            import functools
            config = Config.from_dict({"clients": {"total": 2}, "train": {"rounds": 1}})
            parts = dict(data=samples, loss=Squared(), optimizer=tripled_sgd, client=AddsOne, strategy=PartialStep(0.5))
            result = Federation(config, out="out", model=functools.partial(Net, 10.0), **parts).run()
            say(result.load_weights()["w"].item())
    """
    assert box.ask(OWN + textwrap.dedent(main), preloaded="torch") == pytest.approx(9.6)


UNGUARDED = """
from pbbackend.tracking import TBWriter
writer, plain_log, start = TBWriter(), logging.getLogger("plain"), torch.tensor(10.0)

class Logging(AddsOne):
    def train(self, reg=None):
        log.info("by pb")
        plain_log.warning("by logging")
        writer.add_scalar("mine", 1.0, self.round)
        if self.client_id == 2:
            raise ValueError("on purpose")
        super().train(reg)

config = Config.from_dict({"clients": {"total": 3, "min_reports": 2}, "train": {"rounds": 1}, "runtime": {"stubs": 1}})
parts = dict(data=samples, loss=Squared(), optimizer=tripled_sgd, client=Logging, strategy=PartialStep(0.5))
say(Federation(config, out="out", model=lambda: Net(start.item()), **parts).run().load_weights()["w"].item())
"""


def test_every_part_can_be_defined_in_an_unguarded_script_and_keeps_its_file_and_line(box):
    script = box.write(OWN + UNGUARDED)
    assert json.loads(box.command(sys.executable, script, preloaded="torch").finish().stdout) == pytest.approx(9.6)
    logs = records(box / "out/log.jsonl")
    for text in "by pb", "by logging":
        places = [(record["file"], record["line"]) for record in logs if record["message"] == text]
        assert places == [(str(script), line_with(script, text))] * 3
    (failure,) = logged(box / "out", "ERROR")
    assert (failure["file"], failure["line"]) == (str(script), line_with(script, "on purpose"))
    assert 'raise ValueError("on purpose")' in failure["exception"]
    assert any(point.get("tag") == "mine" for point in records(box / "out/metrics.jsonl"))


def test_lambdas_and_nested_classes_give_the_bits_of_an_inline_run(run):
    width = 12

    class Local(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Flatten(), nn.Linear(64, width), nn.Dropout(0.3), nn.Linear(width, 10))

    given = {"model": Local, "loss": lambda output, target: nn.functional.cross_entropy(output / 2, target)}
    given["client_callbacks"] = [count_batches()]  # It holds one of its own bound methods.
    assert run(ON_STUBS, **given).weights_sha256 == run(**given).weights_sha256


def test_parts_that_go_by_value_share_the_variables_that_they_have_in_common(run):
    built = []

    def model():
        built.append(True)
        return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))

    def loss(output, target):
        return nn.functional.cross_entropy(output, target) * bool(built)

    assert run(ON_STUBS, model=model, loss=loss).loss > 0


def test_what_stubs_cannot_be_sent_is_refused_by_name_with_the_remedy(run, tmp_path):
    lock, locked = threading.Lock(), LogScalars()
    locked.lock = lock

    def loss(output, target):
        return [lock.locked() for _ in output]

    place = rf"\({__file__}:{loss.__code__.co_firstlineno}\)"
    for argument, value, culprit in [
        ("loss", loss, rf"the variable `lock`, which \S+loss {place} uses"),
        ("client_callbacks", [locked], "the attribute `lock` of LogScalars"),
    ]:
        message = rf"Federation\({argument}=\) cannot be copied into stubs: {culprit}: cannot pickle '_thread.lock'"
        with pytest.raises(ConfigError, match=f'{message}.*Make that object inside.*runtime.executor = "inline"'):
            run(ON_STUBS, **{argument: value})
    assert list(tmp_path.iterdir()) == []


def test_objects_reach_stubs_as_what_they_are():
    def copy(value):
        return portable.restore(portable.describe(value))

    for value in Event.ON_BATCH_END, (1, [2.0, "3"]), Counter("aab"), OrderedDict(b=1, a=2), nn.functional.mse_loss:
        assert (type(copy(value)), copy(value)) == (type(value), value)
    assert copy(None) is None
    assert copy(defaultdict(list, a=[1]))["b"] == []
    assert copy(functools.partial(max, 3))(2) == 3
    assert copy(LogScalars(event_freq=2).state_dict)() == {"count": 0}
    loss, batch = nn.CrossEntropyLoss(torch.tensor([1.0, 3.0])), (torch.eye(2).cumsum(0), torch.tensor([0, 1]))
    assert copy(loss)(*batch) == loss(*batch)


def test_arrays_and_tensors_go_beside_the_pickle_unless_the_codec_cannot_carry_them():
    array, tensor = np.arange(100_000), torch.arange(100_000)
    value = [array, tensor, tensor, np.array([{1}]), torch.eye(2).to_sparse(), nn.Parameter(torch.ones(2))]
    description = portable.describe(value)
    assert len(description.pickled) < 10_000
    with Arena() as arena:
        arena.put(description)
        copy = portable.restore(arena.get())
    assert list(map(repr, copy)) == list(map(repr, value))
    assert copy[1] is copy[2]


def broken():
    raise OSError("no weights\nat all")


@pytest.mark.parametrize(
    ("settings", "given", "message"),
    [
        ({}, {"model": broken}, rf"OSError: no weights.*at all \({__file__}:\d+\)"),
        ({}, {"model": sys.exit}, "SystemExit"),
        ({}, {"model": dict}, "the model must be a torch.nn.Module, not dict"),
        ({}, {"model": nn.Flatten}, "the model has no parameters to train"),
        ({}, {"model": lambda: nn.LazyLinear(3)}, "is lazy: run one batch through it"),
        ({}, {"model": lambda: nn.Linear(5, 10)}, "fail on test samples of 1 x 8 x 8: RuntimeError: mat1 and mat2"),
        ({}, {"loss": lambda output: output}, "the model and its loss fail .* TypeError"),
        ({}, {"optimizer": lambda parameters: None}, "unexpected keyword argument 'lr'"),
        ({}, {"client": dict}, "must be a subclass of pbbackend.training.Client"),
        ({}, {"callbacks": [LogScalars(), LogScalars()]}, "two callbacks are named 'scalars'"),
        ({"model.name": "torch.nn:Absent"}, {}, "torch.nn does not define Absent"),
        ({"strategy.name": "absent_module:Strategy"}, {}, "No module named 'absent_module'"),
    ],
)
def test_a_part_that_cannot_work_is_one_line_and_leaves_no_folder(run, tmp_path, settings, given, message):
    with pytest.raises((ConfigError, ValueError), match=message) as caught:
        run(settings, out=tmp_path / "new" / "run", **given)
    assert "\n" not in str(caught.value)
    assert list(tmp_path.iterdir()) == []


def test_a_built_model_is_refused_because_the_seed_would_not_decide_it(run):
    with pytest.raises(BadType, match="model must be a class, or a function that builds the model"):
        run(model=Number())


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_auto_uses_the_cpu_when_there_is_no_gpu(run):
    assert run({"runtime.device": "auto"}).weights_sha256 == run().weights_sha256
