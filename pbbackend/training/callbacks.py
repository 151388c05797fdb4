"""Hooks into a client's loop and the server's rounds."""

import enum
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from pbbackend.errors import BadType, BadValue, ConfigError
from pbbackend.log import Logger


class Event(enum.Enum):
    """Each value is the name of the event's hook. Clients have epochs and batches; the server has rounds."""

    ON_TRAIN_START = "on_train_start"
    ON_TRAIN_END = "on_train_end"
    ON_ROUND_START = "on_round_start"
    ON_ROUND_END = "on_round_end"
    ON_EPOCH_START = "on_epoch_start"
    ON_EPOCH_END = "on_epoch_end"
    ON_BATCH_START = "on_batch_start"
    ON_BATCH_END = "on_batch_end"
    ON_EXCEPTION = "on_exception"


_ON_THE_SERVER_ONLY = (Event.ON_ROUND_START, Event.ON_ROUND_END)
_IN_CLIENTS_ONLY = (Event.ON_EPOCH_START, Event.ON_EPOCH_END, Event.ON_BATCH_START, Event.ON_BATCH_END)


class Context:
    """The argument of every hook.

    In a client, `global_step` counts that client's batches over the whole run, and `model` is the one in training.
    On the server, `global_step` is the round, `client_id` is None, and `model` is a copy of the global model, in
    evaluation mode.
    """

    def __init__(self, model: Callable[[], nn.Module], *, client_id: int | None = None, out: Path = Path()) -> None:
        self._model = model
        self.client_id = client_id
        self.out = out  # The run's folder.
        self.round = 0
        self.epoch = 0
        self.global_step = 0
        self.batch: Any = None
        self.metrics: dict[str, float] = {}
        self.has_validation = False  # On the server: whether evaluations also give `val_loss` and the like.
        self.exception: BaseException | None = None
        self.stop_reason: str | None = None  # Set by `stop`.

    @property
    def model(self) -> nn.Module:
        return self._model()

    def stop(self, reason: str = "a callback asked to stop") -> None:
        """Ends this client's training after the batch, or on the server the run after the round."""
        self.stop_reason = reason


Hook = Callable[[Context], object]


class Callback:
    """Override the hooks that you need, or `on_event` for all of them.

    Keep what must last in `state_dict`: it is saved with checkpoints. In clients, each client has its own.
    """

    def __init__(self, name: str | None = None) -> None:
        self.name = type(self).__name__ if name is None else name

    def on_event(self, event: Event, context: Context) -> None:
        pass

    def on_train_start(self, context: Context) -> None:
        self.on_event(Event.ON_TRAIN_START, context)

    def on_train_end(self, context: Context) -> None:
        self.on_event(Event.ON_TRAIN_END, context)

    def on_round_start(self, context: Context) -> None:
        self.on_event(Event.ON_ROUND_START, context)

    def on_round_end(self, context: Context) -> None:
        self.on_event(Event.ON_ROUND_END, context)

    def on_epoch_start(self, context: Context) -> None:
        self.on_event(Event.ON_EPOCH_START, context)

    def on_epoch_end(self, context: Context) -> None:
        self.on_event(Event.ON_EPOCH_END, context)

    def on_batch_start(self, context: Context) -> None:
        self.on_event(Event.ON_BATCH_START, context)

    def on_batch_end(self, context: Context) -> None:
        self.on_event(Event.ON_BATCH_END, context)

    def on_exception(self, context: Context) -> None:
        self.on_event(Event.ON_EXCEPTION, context)

    def state_dict(self) -> dict[str, Any]:
        """Numbers, text, arrays and tensors, in lists and dicts."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Sets each item as an attribute."""
        vars(self).update(state)

    def on_version(self, version: int, state_dict: Callable[[], Mapping[str, Tensor]]) -> None:
        """On the server, for the first global version and each new one. An asynchronous round makes several."""


class CounterCallback(Callback):
    """Calls `fn(context)` on every `event_freq`-th event. The count is never reset."""

    def __init__(self, event: Event, fn: Hook | None, name: str, event_freq: int = 1) -> None:
        super().__init__(name)
        if not isinstance(event, Event):
            raise BadType(f"event must be an Event, such as Event.ON_BATCH_END, not {event!r}")
        if not isinstance(event_freq, int) or event_freq <= 0:
            raise BadValue(f"event_freq is {event_freq!r}, but must be a whole number from 1 up")
        if not callable(fn) and type(self)._act is CounterCallback._act:
            raise BadType(f"fn must be a function of the context, not {fn!r}")
        self.event = event
        self.event_freq = event_freq
        self.count = 0
        self._fn = fn

    def on_event(self, event: Event, context: Context) -> None:
        if event is self.event:
            self.count += 1
            if self.count % self.event_freq == 0:
                self._act(context)

    def _act(self, context: Context) -> None:
        assert self._fn is not None
        self._fn(context)

    def state_dict(self) -> dict[str, Any]:
        return {"count": self.count}


def _listens(callback: Callback, event: Event) -> bool:
    hook, on_event = (getattr(getattr(callback, name), "__func__", None) for name in (event.value, "on_event"))
    if hook is not getattr(Callback, event.value):
        return True
    if isinstance(callback, CounterCallback) and on_event is CounterCallback.on_event:
        return callback.event is event
    return on_event is not Callback.on_event


class Callbacks:
    """The callbacks of a client or of the server, by their unique names."""

    def __init__(self, callbacks: Iterable[Callback | Callable[[], Callback]] = ()) -> None:
        self._by_name: dict[str, Callback] = {}
        for given in callbacks:
            callback = given() if callable(given) and not isinstance(given, Callback) else given
            if not isinstance(callback, Callback):
                raise BadType(f"{given!r} is not a Callback, nor a function that returns one")
            name = getattr(callback, "name", type(callback).__name__)
            if self._by_name.setdefault(name, callback) is not callback:
                raise BadValue(f"two callbacks are named {name!r}: give each a name of its own")

    def __bool__(self) -> bool:
        return bool(self._by_name)

    def __iter__(self) -> Iterator[Callback]:
        return iter(self._by_name.values())

    def listening_to(self, event: Event) -> list[str]:
        """The names of those whose hook for it may do something."""
        return [name for name, callback in self._by_name.items() if _listens(callback, event)]

    def warn_of_unused(self, log: Logger, *, in_clients: bool) -> None:
        """Names each counter whose event does not happen on this side."""
        absent, side = (_ON_THE_SERVER_ONLY, "in clients") if in_clients else (_IN_CLIENTS_ONLY, "on the server")
        for name, callback in self._by_name.items():
            if isinstance(callback, CounterCallback) and callback.event in absent:
                log.warning("the callback %s waits for %s, which never happens %s", name, callback.event.name, side)

    def check_side(self, *, in_clients: bool) -> None:
        """Raises ConfigError for a callback whose hooks are all for the other side."""
        absent = {event.value for event in (_ON_THE_SERVER_ONLY if in_clients else _IN_CLIENTS_ONLY)}
        hooks = [name for name in vars(Callback) if name.startswith("on_")]
        for name, callback in self._by_name.items():
            own = [
                each for each in hooks if getattr(getattr(callback, each), "__func__", None) is not vars(Callback)[each]
            ]
            if own and absent.issuperset(own):
                remedy = "callbacks= or train.callbacks" if in_clients else "client_callbacks= or clients.callbacks"
                side = "in clients" if in_clients else "on the server"
                raise ConfigError(f"the callback {name} has no hook that is called {side}: give it in {remedy}")

    def new_version(self, version: int, state_dict: Callable[[], Mapping[str, Tensor]]) -> None:
        for callback in self._by_name.values():
            callback.on_version(version, state_dict)

    def fire(self, event: Event, context: Context) -> None:
        for callback in self._by_name.values():
            getattr(callback, event.value)(context)

    def state_dict(self) -> dict[str, Any]:
        return {name: state for name, callback in self._by_name.items() if (state := callback.state_dict())}

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        for name, callback in self._by_name.items():
            if name in states:
                callback.load_state_dict(states[name])
