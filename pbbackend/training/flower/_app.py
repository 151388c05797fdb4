"""Calls a Flower ClientApp with messages, as Flower's own runtime does, so that its mods and its lifespan run too."""

import inspect
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pbbackend._util import extras
from pbbackend.config import Config
from pbbackend.errors import BadValue, ConfigError
from pbbackend.training.task import Rejected

Arrays = dict[str, NDArray[Any]]

# What the records of a message to a `client_fn` are named after, by the message's type.
_STEMS = {"train": "fit", "evaluate": "evaluate", "get_parameters": "getparameters"}
_NOT_IMPLEMENTED = range(1, 5)  # Flower's status codes, one for each method.
_COUNT_KEYS = ("num-examples", "num_examples")


class Reply(NamedTuple):
    arrays: Arrays
    examples: Any  # How many the client trained or evaluated on.
    metrics: dict[str, Any]
    state: dict[str, Any]  # `context.state` afterwards, as plain data.


class App:
    """`given` is a ClientApp, or what one takes as its `client_fn`. Raises ConfigError for anything else."""

    def __init__(self, given: Any, config: Config) -> None:
        self._flwr = extras.require("flwr.app", extra="flower")
        client_app = extras.require("flwr.clientapp", extra="flower").ClientApp
        self._app = given if isinstance(given, client_app) else client_app(client_fn=_as_client_fn(given))
        self._config = config
        try:
            self._app.query()  # Registers nothing, but is refused by an app that has a client_fn.
            self.has_client_fn = False
        except ValueError:
            self.has_client_fn = True

    def call(
        self, kind: str, client: int, *, round: int, arrays: Arrays, config: Mapping[str, Any], state: Mapping[str, Any]
    ) -> Reply | None:
        """None if the client has no such method. `state` is that of its last Reply, or empty."""
        flwr, stem = self._flwr, _STEMS[kind]
        record = flwr.ArrayRecord({name: flwr.Array(array) for name, array in arrays.items()})
        if self.has_client_fn:
            content = {f"{stem}ins.parameters": record, f"{stem}ins.config": flwr.ConfigRecord(dict(config))}
        else:
            content = {"arrays": record, "config": flwr.ConfigRecord({**config, "server-round": round})}
        context = flwr.Context(
            run_id=self._config.seed,
            node_id=client,
            node_config={"partition-id": client, "num-partitions": self._config.clients.total},
            state=flwr.RecordDict({name: self._record_of(*each) for name, each in state.items()}),
            run_config=flattened(self._config.flower.run_config),
        )
        metadata = flwr.Metadata(
            run_id=context.run_id,
            message_id="",
            src_node_id=1,  # Flower's number for the server.
            dst_node_id=client,
            reply_to_message_id="",
            group_id=str(round),
            created_at=time.time(),
            ttl=flwr.DEFAULT_TTL,
            message_type=kind,
        )
        try:
            reply = self._app(flwr.Message(content=flwr.RecordDict(content), metadata=metadata), context)
        except ValueError as error:
            if str(error).startswith(f"No {kind} function registered"):
                return None
            raise
        if reply.has_error():
            raise Rejected(f"it replied with the error {reply.error.code}: {reply.error.reason}")
        parts = _of_client_fn(reply.content, f"{stem}res") if self.has_client_fn else _of_handler(reply.content)
        return parts and Reply(*parts, {name: self._plain(record) for name, record in context.state.items()})

    def _plain(self, record: Any) -> list[Any]:
        if isinstance(record, self._flwr.ArrayRecord):
            data = {key: np.frombuffer(each.data, np.uint8) for key, each in record.items()}  # Bytes are kept as text.
            return ["arrays", {key: [each.dtype, each.shape, each.stype, data[key]] for key, each in record.items()}]
        return ["metrics" if isinstance(record, self._flwr.MetricRecord) else "config", dict(record)]

    def _record_of(self, kind: str, items: Mapping[str, Any]) -> Any:
        if kind == "arrays":
            arrays = {key: self._flwr.Array(*form, data.tobytes()) for key, (*form, data) in items.items()}
            return self._flwr.ArrayRecord(arrays)
        return (self._flwr.MetricRecord if kind == "metrics" else self._flwr.ConfigRecord)(dict(items))


def flattened(table: Mapping[str, Any]) -> dict[str, Any]:
    """A nested table's keys are joined with dots, as Flower joins those of a pyproject.toml."""

    def items(table: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for key, value in table.items():
            yield from items(value, f"{prefix}{key}.") if isinstance(value, Mapping) else [(prefix + key, value)]

    return dict(items(table, ""))


def _as_client_fn(given: Any) -> Callable[[Any], Any]:
    """Takes the older forms too, without the warning that Flower would log at every task."""
    if not callable(given):
        raise ConfigError(
            f"the Flower client is a {type(given).__name__} object, which all clients would share: "
            "give a ClientApp, or a client_fn that makes a new client at each call"
        )
    signature = inspect.signature(given)
    first = next(iter(signature.parameters.values()), None)
    takes_cid = first is not None and (first.name == "cid" or first.annotation in (str, "str"))
    takes_context = first is not None and not takes_cid and (not isinstance(given, type) or first.name == "context")
    try:
        signature.bind(*[None] * (takes_cid or takes_context))
    except TypeError:
        raise ConfigError(
            f"the Flower client takes ({', '.join(signature.parameters)}), but only a context or a cid can be passed: "
            "give a ClientApp, or a client_fn(context) that makes the client"
        ) from None

    def client_fn(context: Any) -> Any:
        client = given(context) if takes_context else given(str(context.node_id)) if takes_cid else given()
        if not hasattr(client, "to_client"):
            raise BadValue(f"the client_fn returned {type(client).__name__}, not a Flower Client or NumPyClient")
        return client.to_client()

    return client_fn


def _arrays_in(record: Any) -> Arrays:
    return {name: array.numpy() for name, array in record.items() if array.data}  # Flower pads an empty list.


def _of_client_fn(content: Any, stem: str) -> tuple[Arrays, Any, dict[str, Any]] | None:
    status = content[f"{stem}.status"]
    if status["code"] in _NOT_IMPLEMENTED:
        return None
    metrics = dict(content.get(f"{stem}.metrics", {}))
    if f"{stem}.loss" in content:
        metrics |= content[f"{stem}.loss"]
    examples = content.get(f"{stem}.num_examples", {}).get("num_examples")
    return _arrays_in(content.get(f"{stem}.parameters", {})), examples, metrics


def _of_handler(content: Any) -> tuple[Arrays, Any, dict[str, Any]]:
    if len(records := list(content.array_records.values())) > 1:
        raise Rejected(f"its reply has {len(records)} ArrayRecords, but only one can be the model")
    scalars = *content.config_records.values(), *content.metric_records.values()
    metrics = {name: value for record in scalars for name, value in record.items()}
    if (key := next((key for key in _COUNT_KEYS if key in metrics), None)) is None:
        raise Rejected('its reply has no MetricRecord with "num-examples"')
    return _arrays_in(records[0] if records else {}), metrics.pop(key), metrics
