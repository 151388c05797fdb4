"""Each extension point of training takes a second implementation, with no change to the code around it."""

import copy
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.optim import optimizer as torch_optimizer

from pbbackend.federation import Strategy, _setup
from pbbackend.federation.strategies import FedAvg
from pbbackend.federation.transforms import transforms_for
from pbbackend.ipc import Arena
from pbbackend.log import get_logger
from pbbackend.training import ClientHalf, Context, Correction
from pbbackend.training._trainer import Trainer
from pbbackend.training.callbacks import Callbacks
from pbbackend.training.evaluator import evaluate
from pbbackend.training.exchange import Exchange, Role
from pbbackend.training.task import Assignment, Failed, Rejected, Task, Trained, result_from_message
from pbbackend.training.transform import UpdateTransform
from support.federation import ON_STUBS, column, said
from support.federation_parts import Adder, BatchNormNet, Number

THREE = {"clients.total": 3, "clients.per_round": 3, "train.rounds": 1}


def through_shared_memory(message):
    with Arena() as arena:
        arena.put(message)
        return arena.get()


def test_an_assignment_and_either_result_arrive_as_they_were_sent():
    assignment = Assignment(
        tasks=[Task(9, 3, b"rows", 0.1, None, None, [1, 8], 1.5, 2.5, 3.5, 4.5, 7, b"state")],
        cohorts=[[1, 2], 3],
        **{"attempt": 2, "round": 4, "draw": 5, "version": 6, "lr": 0.5, "is_fused": True, "is_asynchronous": False},
        weighting="uniform",
        client_half=b"half",
        transforms=b"transforms",
    )
    assert Assignment.from_message(through_shared_memory(assignment.to_message())) == assignment
    for result in Trained(1, 2.0, None, 3, None, {}, {"v": torch.ones(())}), Failed(reason="its loss is nan"):
        assert result_from_message(through_shared_memory(list(result))) == result


class Keywords(NamedTuple):
    """A batch for a model that takes keywords and returns its own loss."""

    inputs: dict

    @property
    def size(self):
        return len(self.inputs["labels"])

    def output_of(self, model):
        return model(**self.inputs)

    def loss_of(self, output, loss_fn):
        return output["loss"]

    @property
    def targets(self):
        return self.inputs["labels"]


class SelfScoring(nn.Linear):
    def forward(self, *, features, labels):
        logits = super().forward(features)
        return {"logits": logits, "loss": nn.functional.cross_entropy(logits, labels)}


def test_another_kind_of_batch_is_trained_on_and_scored():
    model = SelfScoring(3, 3)
    batches = [Keywords({"features": torch.eye(3)[rows], "labels": torch.tensor(rows)}) for rows in ([0, 1], [2])]
    trainer = Trainer(
        model=model,
        loss_fn=None,
        optimizer=torch.optim.SGD(model.parameters(), lr=1.0),
        step=torch.optim.SGD.step,
        reg=0.0,
        callbacks=Callbacks(),
        context=Context(lambda: model),
        log=get_logger("test"),
        loss=0.0,
    )
    trainer.train(30, lambda: batches)
    score, whole = evaluate(model, None, batches), model(features=torch.eye(3), labels=torch.arange(3))
    assert score.as_metrics() == {"accuracy": 1.0, "loss": pytest.approx(whole["loss"].item())}
    assert trainer.context.global_step == 60


def test_the_exchange_sends_parameters_as_changes_and_buffers_as_values():
    model = BatchNormNet()
    exchange = Exchange.from_message(through_shared_memory(Exchange.of(model).to_message()))
    buffers = {name for name, entry in exchange.entries.items() if entry.role is Role.BUFFER}
    assert buffers == {"2.running_mean", "2.running_var", "2.num_batches_tracked"}
    start, update, trained = exchange.empty(), exchange.empty(), copy.deepcopy(model).state_dict()
    exchange.gather(model.state_dict(), start)
    trained["2.weight"] += 2
    trained["2.running_var"] += 2
    exchange.write_update(trained, start, update)
    sent = exchange.state_dict(update)
    assert (sent["2.weight"].tolist(), sent["2.running_var"].tolist()) == ([2] * 16, [3] * 16)
    assert update.parameters.count_nonzero() == 16


class Halving(UpdateTransform):
    """Sends half of its change and keeps the rest for the next task. The server doubles what arrives."""

    def on_client(self, update):
        delta = update.weights.parameters
        if delta.item() == 6:
            raise Rejected("it is too large")
        delta += update.state.get("unsent", 0)
        delta /= 2
        update.state["unsent"] = delta.clone()

    def on_server(self, update):
        update.parameters.mul_(2)

    def upload_bytes(self, size_bytes, exchange):
        return size_bytes // 4


def test_another_transform_changes_updates_on_both_sides_keeps_state_and_shortens_the_upload(run, monkeypatch):
    monkeypatch.setattr(_setup, "transforms_for", lambda config: [*transforms_for(config), Halving()])
    links = {"link.min_speed": 100.0, "link.max_speed": 100.0, "link.model_kb": 400.0}
    result = run(THREE | links | {"train.rounds": 2}, model=Number, client=Adder)
    assert result.load_weights()["w"] == 10 + 1.5 + 1.5 * 1.5
    assert said(result.out, "ERROR") == [f"client 2 is left out of round {n}: it is too large" for n in (1, 2)]
    assert column(result.out, "history", "virtual_s") == [4 + 1, 2 * (4 + 1)]


class OwnVariate(ClientHalf):
    def begin(self, start, instructions, state):
        self.c, self.c_i = instructions["c"], state.setdefault("c_i", torch.zeros_like(start))
        return Correction(shift=self.c - self.c_i)

    def end(self, delta, *, steps, lr):
        change = -self.c - delta / (steps * lr)
        self.c_i += change
        return {"change": change}


class OwnScaffold(Strategy):
    weighting = "uniform"

    def start(self, weights, config):
        self.c, self.clients = torch.zeros_like(weights), config.clients.total

    def client_half(self):
        return OwnVariate()

    def client_instructions(self):
        return {"c": self.c}

    def add(self, update, weight):
        super().add(update, weight)
        self.c.add_(update.values["change"], alpha=1 / self.clients)


def test_a_user_can_write_scaffold_and_get_the_built_in_ones_bits(run):
    own = run(ON_STUBS, strategy=OwnScaffold).weights_sha256
    assert own == run({"strategy.name": "scaffold"}).weights_sha256 != run().weights_sha256


def test_a_strategy_sees_the_buffers_and_may_keep_them_though_its_base_is_pure(run):
    class Keeper(FedAvg):
        def add(self, update, weight):
            super().add(update, weight)
            kept.append(update.buffers)

    kept = []
    weights = run(THREE | {"train.rounds": 2}, model=BatchNormNet, strategy=Keeper).load_weights()
    assert len({tuple(buffers.tolist()) for buffers in kept}) == 6
    torch.testing.assert_close(torch.stack(kept[3:]).mean(0)[:16].float(), weights["2.running_mean"])


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_a_correction_needs_no_process_wide_hook_unless_users_code_may_step(run, monkeypatch, optimizer):
    hooks = torch_optimizer._global_optimizer_pre_hooks
    seen = []

    class Watched(Number):
        def forward(self, x):
            seen.append(len(hooks))
            return super().forward(x)

    run(THREE | {"strategy.name": "fedprox", "train.optimizer": optimizer}, model=Watched)
    assert set(seen) == {0}
