"""Users' metrics. An F1 score is not a mean of pieces, so a piece keeps what the whole is computed from.

That is the state of a torchmetrics object that can merge its states, and for any other metric the outputs and targets.
"""

import copy
import numbers
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pbbackend._runfolder.tables import CLIENTS, HISTORY, fault_of_name
from pbbackend._util.raised import Raised
from pbbackend.errors import ConfigError, RunError
from pbbackend.log import Logger
from pbbackend.training import _gathering
from pbbackend.training._batch_loss import IGNORED, BatchLoss

_YES_OR_NO = ("Binary", "Multilabel")
_MOST_VALUES = 1000  # From one metric. Each is a column.


class MetricFailed(RunError):
    """A user's metric raised the exception that is this one's cause."""


OnFailure = Callable[[MetricFailed], object]


class Metrics:
    """What `Federation(metrics=)` was given. Those objects are never changed. Raises ConfigError."""

    def __init__(self, given: Any = ()) -> None:
        self._by_name: dict[str, Any] = {}
        for name, metric in _named(given):
            if isinstance(metric, type) or not (callable(metric) or _is_stateful(metric)):
                raise ConfigError(
                    f"the metric {name!r} must be a function of (output, target) or a torchmetrics object, "
                    f"not {metric!r}"
                )
            if name in self._by_name:
                raise ConfigError(f"two metrics are named {name!r}: pass a dict, with a name for each")
            self._by_name[_checked_name(name)] = metric
        self._merging = [name for name, metric in self._by_name.items() if _merges_states(metric)]

    def __bool__(self) -> bool:
        return bool(self._by_name)

    def __contains__(self, name: str) -> bool:
        return name in self._by_name

    def new_piece(self) -> "Piece":
        merging = {name: _fresh(self._by_name[name]) for name in self._merging}
        return Piece(merging, gathers=len(merging) < len(self._by_name))

    def compute(self, pieces: Sequence[Mapping[str, Any]], on_failure: OnFailure | None = None) -> dict[str, float]:
        """`pieces` come from `Piece.to_message`. Raises ConfigError for a result that is no number.

        A metric that raises is left out, and `on_failure` gets the MetricFailed, which is otherwise raised.
        """
        values: dict[str, float] = {}
        for name in self._by_name if pieces else ():
            try:
                with torch.no_grad():
                    result = self._compute(name, pieces)
            except Exception as error:
                if on_failure is None:
                    raise _failure(name, error) from error
                on_failure(_failure(name, error))
                continue
            found = dict(_numbers_in(name, result))
            if len(found) > _MOST_VALUES:
                raise ConfigError(f"the metric {name} gives {len(found):,} values, but may give {_MOST_VALUES:,}")
            values |= found
        return values

    def _compute(self, name: str, pieces: Sequence[Mapping[str, Any]]) -> Any:
        metric = self._by_name[name]
        if name in self._merging:
            metric = _fresh(metric)
            for piece in pieces:
                metric.merge_state(piece["states"][name])
            with warnings.catch_warnings():  # torchmetrics does not count a merge as an update.
                warnings.filterwarnings("ignore", ".*was called before the ``update`` method")
                return metric.compute()
        outputs, targets, sizes, paddings = zip(*(each for piece in pieces for each in piece["batches"]), strict=True)
        # Joined anew for each metric, since one may change its arguments.
        output, target = (_gathering.join(parts, sizes, padding=paddings[0]) for parts in (outputs, targets))
        if not _is_stateful(metric):
            return metric(output, target)
        metric = _fresh(metric)
        _update(metric, output, target, has_logits=pieces[0]["has_logits"])
        return metric.compute()


class Piece:
    """What the metrics need of some batches."""

    def __init__(self, merging: Mapping[str, Any], *, gathers: bool) -> None:
        self._merging = merging
        self._gathers = gathers
        self._batches: list[list[Any]] = []
        self._has_logits = False

    def add(self, scored: BatchLoss) -> None:
        output, targets = scored.output, scored.batch.targets
        self._has_logits = self._has_logits or scored.reads_as_logits(_scores_in(output, targets))
        for name, metric in self._merging.items():
            try:
                _update(metric, output, targets, has_logits=self._has_logits)
            except Exception as error:
                raise _failure(name, error) from error
        if self._gathers:
            ignored = (term.options.get("ignore_index", IGNORED) for term in scored.terms if term.has_class_numbers)
            self._batches.append([*map(_gathering.as_data, (output, targets)), scored.batch.size, next(ignored, None)])

    def to_message(self) -> dict[str, Any]:
        states = {name: _gathering.as_data(metric.metric_state) for name, metric in self._merging.items()}
        return {"states": states, "batches": self._batches, "has_logits": self._has_logits}


def reported_numbers(values: object, *, source: str, log: Logger) -> dict[str, float]:
    """What users' code put into a dict of metrics, as far as a table can hold it. The rest is named in a warning."""
    if not isinstance(values, Mapping):
        log.warning("%s is not reported: it is a %s, not a dict of numbers", source, type(values).__name__)
        return {}
    found: dict[str, float] = {}
    for name, value in values.items():
        fault, number = fault_of_name(name), _as_number(value)
        if fault is None and number is not None:
            found[name] = number
        else:
            why = f"its name {fault}" if fault else f"it is a {type(value).__name__}, not one number"
            log.warning("%s[%s] is not reported: %s", source, repr(name), why)
    return found


def _named(given: Any) -> list[tuple[Any, Any]]:
    if hasattr(given, "items"):  # A dict or a MetricCollection.
        return list(given.items())
    named: list[tuple[Any, Any]] = []
    for metric in given if isinstance(given, list | tuple) else [given]:
        function = metric.func if isinstance(metric, partial) else metric
        named += metric.items() if hasattr(metric, "items") else [(_own_name(function), metric)]
    return named


def _own_name(metric: object) -> str:
    return getattr(metric, "__name__", type(metric).__name__)


def _checked_name(name: Any) -> str:
    if name != "accuracy" and (fault := fault_of_name(name, HISTORY, CLIENTS)):
        raise ConfigError(f'the metric\'s name {name!r} {fault}: give it another, as in metrics={{"f1": f1}}')
    return str(name)


def _is_stateful(metric: object) -> bool:
    return all(callable(getattr(metric, name, None)) for name in ("update", "compute", "reset"))


def _fresh(metric: Any) -> Any:
    metric = copy.deepcopy(metric)
    metric.reset()
    return metric.cpu() if isinstance(metric, torch.nn.Module) else metric


def _merges_states(metric: Any) -> bool:
    """Sums, extremes and lists merge well. Means and stacks do not, and change even when an empty state is merged."""
    if getattr(metric, "full_state_update", True) is not False or not hasattr(metric, "merge_state"):
        return False
    if not metric.metric_state or any(map(_is_stateful, metric.children())):
        return False
    empty, merged = _fresh(metric).metric_state, _fresh(metric)
    merged.merge_state(empty)
    return all(not isinstance(old, Tensor) or old.equal(merged.metric_state[name]) for name, old in empty.items())


def _update(metric: Any, output: Any, target: Any, *, has_logits: bool) -> None:
    """torchmetrics takes the logits alone, and no column where the targets are a row.

    It would take a batch of logits that all lie in 0..1 for probabilities, so its classifiers get probabilities.
    """
    output = _scores_in(output, target)
    if isinstance(output, Tensor) and isinstance(target, Tensor):
        output = (output.squeeze(-1) if output.shape == (*target.shape, 1) else output).detach()
        if has_logits and _takes_probabilities(metric):
            output = output.sigmoid()
        if isinstance(metric, torch.nn.Module):
            metric.to(output.device)
    metric.update(output, target)


def _scores_in(output: Any, target: Any) -> Any:
    output = output.get("logits", output) if isinstance(output, Mapping) else getattr(output, "logits", output)
    return output[0] if isinstance(output, tuple | list) and output and isinstance(target, Tensor) else output


def _takes_probabilities(metric: object) -> bool:
    kind = next(each for each in type(metric).__mro__ if "update" in vars(each) or each is object)
    return kind.__module__.startswith("torchmetrics.classification.") and kind.__name__.startswith(_YES_OR_NO)


def _failure(name: str, error: Exception) -> MetricFailed:
    failure = MetricFailed(f"the metric {name} failed: {Raised.of(error)}")
    failure.__cause__ = error
    return failure


def _as_number(value: Any) -> float | None:
    if isinstance(value, Tensor | np.ndarray | np.generic) and np.prod(value.shape) == 1:
        value = value.item()
    return float(value) if isinstance(value, numbers.Real) else None


def _numbers_in(name: str, result: Any) -> Iterator[tuple[str, float]]:
    """A dict's or a vector's values are named `name/key` or `name/index`."""
    if (number := _as_number(result)) is not None:
        yield _checked_name(name), number
    elif isinstance(result, Mapping):
        for key, item in result.items():
            yield from _numbers_in(f"{name}/{key}", item)
    elif isinstance(result, list | tuple | Tensor | np.ndarray):
        yield from _numbers_in(name, dict(enumerate(result if isinstance(result, list | tuple) else result.tolist())))
    else:
        raise ConfigError(f"the metric {name} gives a {type(result).__name__}, but must give numbers")
