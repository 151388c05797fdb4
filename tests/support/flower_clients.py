"""Clients as Flower's users write them. Nothing here knows of pbbackend."""

import functools
import os
from collections import OrderedDict

os.environ |= {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}

import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from torch import nn


def load_data(partition, partitions):
    """Of sizes that differ, so that weighting shows. The same at every call."""
    x = torch.randn(8 + 4 * partition + partitions, 4, generator=torch.Generator().manual_seed(partition)) + partition
    y = (x[:, 0] > x[:, 1]).long()
    return (x[3 + partition :], y[3 + partition :]), (x[: 3 + partition], y[: 3 + partition])


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.ReLU(), nn.Linear(3, 2))


def get_weights(net):
    return [value.cpu().numpy() for value in net.state_dict().values()]


def set_weights(net, arrays):
    net.load_state_dict(OrderedDict(zip(net.state_dict(), map(torch.tensor, arrays), strict=True)))


def train(net, data, epochs, lr):
    optimizer = torch.optim.SGD(net.train().parameters(), lr=lr, momentum=0.5)
    for _ in range(epochs):
        optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(net(data[0]), data[1])).backward()
        optimizer.step()
    return loss.item()


@torch.no_grad()
def score(net, data):
    output = net.eval()(data[0])
    return nn.functional.cross_entropy(output, data[1]).item(), (output.argmax(1) == data[1]).double().mean().item()


class TorchClient(NumPyClient):
    def __init__(self, partition, partitions, epochs):
        self.net, self.epochs = Net(), epochs
        self.trainset, self.testset = load_data(partition, partitions)

    def fit(self, parameters, config):
        set_weights(self.net, parameters)
        loss = train(self.net, self.trainset, self.epochs, config["lr"])
        return get_weights(self.net), len(self.trainset[1]), {"train_loss": loss, "lr": config["lr"], "note": "text"}

    def evaluate(self, parameters, config):
        set_weights(self.net, parameters)
        loss, accuracy = score(self.net, self.testset)
        return loss, len(self.testset[1]), {"accuracy": accuracy, "scaled": config.get("scale", 1) * loss}


def client_fn(context: Context):
    node = context.node_config
    return TorchClient(node["partition-id"], node["num-partitions"], context.run_config["local-epochs"]).to_client()


app = ClientApp(client_fn)
message_app = ClientApp()


@message_app.train()
def train_on_message(message: Message, context: Context):
    net, node = Net(), context.node_config
    net.load_state_dict(message.content["arrays"].to_torch_state_dict())
    data, config = load_data(node["partition-id"], node["num-partitions"])[0], message.content["config"]
    loss = train(net, data, context.run_config["local-epochs"], config["lr"] / config["server-round"])
    metrics = MetricRecord({"train_loss": loss, "num-examples": len(data[1])})
    return Message(RecordDict({"arrays": ArrayRecord(net.state_dict()), "metrics": metrics}), reply_to=message)


@message_app.evaluate()
def evaluate_on_message(message: Message, context: Context):
    net, node = Net(), context.node_config
    net.load_state_dict(message.content["arrays"].to_torch_state_dict())
    data = load_data(node["partition-id"], node["num-partitions"])[1]
    loss, accuracy = score(net, data)
    metrics = MetricRecord({"eval_loss": loss, "eval_acc": accuracy, "num-examples": len(data[1])})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


@functools.cache
def shuffled_once():
    return np.random.permutation(12).astype(float).reshape(-1, 2)


class Wanderer(NumPyClient):
    """Its weights depend on the global generator, on a cache, and on state that both fit and evaluate change."""

    def __init__(self, context):
        self.state, self.row = context.state, shuffled_once()[context.node_config["partition-id"]]
        if "counts" not in self.state:
            self.state["counts"] = MetricRecord({"fits": 0, "evaluations": 0})
            self.state["drift"] = ArrayRecord([np.zeros(2)])
            self.state["notes"] = ConfigRecord({"tags": ["a"], "raw": b"\xff"})

    def get_parameters(self, config):
        return [np.random.rand(2)]

    def fit(self, parameters, config):
        self.state["counts"]["fits"] += 1
        drift = self.state["drift"].to_numpy_ndarrays()[0] + np.random.rand(2) * self.row
        self.state["drift"] = ArrayRecord([drift])
        assert dict(self.state["notes"]) == {"tags": ["a"], "raw": b"\xff"}
        return [parameters[0] + drift + self.state["counts"]["evaluations"]], 1, dict(self.state["counts"])

    def evaluate(self, parameters, config):
        self.state["counts"]["evaluations"] += 1
        return float(parameters[0].sum() + np.random.rand()), 1, {}


wandering_app = ClientApp(lambda context: Wanderer(context).to_client())
