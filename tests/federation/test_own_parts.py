"""Users' model, data, loss, optimizer, client and strategy: from a config, from Python, and from the script itself."""

import functools
import sys
import textwrap
import threading
from collections import Counter, OrderedDict, defaultdict

import pytest
import torch
from torch import nn

from pbbackend._util import portable
from pbbackend.errors import BadType, ConfigError
from pbbackend.federation import Config, Federation
from pbbackend.training import Event, LogScalars
from support.federation import ON_STUBS, line_with
from support.federation_parts import Number, count_batches

# One step moves w by 3 * lr * 2 * (7 - w). The client adds 1, and the server takes half: 10 + (-1.8 + 1) / 2.
OWN = """
import torch
from pbbackend.federation import Config, Federation, Strategy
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

def hasty(parameters, lr):
    return torch.optim.SGD(parameters, lr=3 * lr)

class Generous(Client):
    def train(self, reg=None):
        super().train(reg)
        self.model.w.data += 1

class Timid(Strategy):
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
        clients = {total = 2, class = "every_part.py:Generous"}
        train = {rounds = 1, loss = "every_part.py:Squared", optimizer = "every_part.py:hasty"}
        strategy = {name = "every_part.py:Timid", args = {share = 0.5}}
    """)
    result = Federation(Config.load(tmp_path / "run.toml"), out=tmp_path / "out").run()
    assert result.load_weights()["w"].item() == pytest.approx(9.6)
    assert (result.accuracy, result.loss) == (None, pytest.approx(2.6**2))


def test_every_part_can_be_defined_in_a_guarded_script(box):
    main = """
        if __name__ == "__main__":
            import functools
            config = Config.from_dict({"clients": {"total": 2}, "train": {"rounds": 1}})
            parts = dict(data=samples, loss=Squared(), optimizer=hasty, client=Generous, strategy=Timid(0.5))
            result = Federation(config, out="out", model=functools.partial(Net, 10.0), **parts).run()
            say(result.load_weights()["w"].item())
    """
    assert box.ask(OWN + textwrap.dedent(main)) == pytest.approx(9.6)


IMPORTS = "from pbbackend.federation import Config, Federation\n"
LOSS = "def loss(output, target): ...\n"
START = "Federation(Config(), out='out', loss=loss).run()\n"
GUARD = "if __name__ == '__main__':\n"


def test_an_unguarded_script_is_told_what_to_move(box):
    script = box.write(IMPORTS + LOSS + START)
    error = box.command(sys.executable, script).finish(1).stderr.splitlines()[-1]
    assert f"move line {line_with(script, START.strip())} and the rest of the script's work under `if __name__" in error
    assert not (box / "out").exists()


def test_a_definition_under_the_guard_is_told_to_move_above_it(box):
    script = box.write(f"{IMPORTS}{GUARD}    {LOSS}    {START}")
    error = box.command(sys.executable, script).finish(1).stderr.splitlines()[-1]
    assert f"{script}:{line_with(script, 'def loss')}: move loss above `if __name__" in error


def test_a_definition_at_a_prompt_is_told_to_move_into_a_file(box):
    error = box.command(sys.executable, "-c", IMPORTS + LOSS + START).finish(1).stderr
    assert "a stub cannot import loss from a notebook or a prompt: move it into a .py file" in error


def test_what_stubs_cannot_be_sent_is_refused_with_the_remedy(run, tmp_path):
    class Local(Number):
        pass

    locked = LogScalars()
    locked.lock = threading.Lock()
    for given, message in [
        ({"model": Local}, "cannot import Local, which is defined inside a function"),
        ({"loss": lambda output, target: output}, "cannot import a lambda"),
        ({"client_callbacks": [locked]}, r"Federation\(client_callbacks=\) cannot be copied into stubs: .*lock"),
        ({"client_callbacks": [count_batches()]}, "it refers to itself. Pass a class or a function that makes it"),
    ]:
        with pytest.raises(ConfigError, match=f'{message}.*runtime.executor = "inline"'):
            run(ON_STUBS, **given)
    assert list(tmp_path.iterdir()) == []


def test_objects_reach_stubs_as_what_they_are():
    def copy(value):
        return portable.restore(portable.describe(value))

    for value in Event.ON_BATCH_END, (1, [2.0, "3"]), Counter("aab"), OrderedDict(b=1, a=2), nn.functional.mse_loss:
        assert (type(copy(value)), copy(value)) == (type(value), value)
    assert copy(defaultdict(list, a=[1]))["b"] == []
    assert copy(functools.partial(max, 3))(2) == 3
    assert copy(LogScalars(event_freq=2).state_dict)() == {"count": 0}
    loss, batch = nn.CrossEntropyLoss(torch.tensor([1.0, 3.0])), (torch.eye(2).cumsum(0), torch.tensor([0, 1]))
    assert copy(loss)(*batch) == loss(*batch)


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
