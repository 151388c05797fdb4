"""The base of every strategy."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pbbackend.config import Config
from pbbackend.errors import BadType, BadValue
from pbbackend.federation._selection import Candidates, Selection
from pbbackend.federation._server_part import ServerPart
from pbbackend.training.correction import ClientHalf
from pbbackend.training.exchange import Exchange, Role


@dataclass(frozen=True, kw_only=True)
class Update:
    """One client's work. `start` is the parameters that it downloaded and `delta` their change, both flat.

    `staleness` counts the global versions made since that download. `buffers` is the values of the model's buffers
    after training, flat. `values` is the report's `values`, and what the strategy's client half returned.
    """

    client_id: int
    num_samples: float
    loss: float
    accuracy: float | None
    staleness: int
    start: Tensor
    delta: Tensor
    buffers: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.float64))
    values: Mapping[str, Any] = field(default_factory=dict)
    metrics: Mapping[str, float] = field(default_factory=dict)  # Those of the client's report.


class Strategy(ServerPart, pure=True):
    """How updates become the next global model. As it stands it is FedAvg; most subclasses override only `apply`.

    A strategy sees the model's parameters as one flat vector. Buffers, such as BatchNorm's statistics, are another,
    which `apply_buffers` moves.
    """

    __slots__ = ("_run_exchange",)  # Not in `vars`, which is the strategy's state.
    _run_exchange: Exchange

    weighting = "samples"
    proximal = 0.0  # Clients add (proximal / 2) |w - w_start|^2 to what they minimise.
    buffer: int | None = None  # None waits for the whole round. A number makes a version of that many updates.
    buffers_share = 1.0  # How far the model's buffers move towards the clients' in a step.
    buffers_rule: str | None = None  # "mean" or "median". None is the mean if `add` keeps one, and else the median.

    _sum: Tensor | None = None
    _total_weight = 0.0

    def start(self, weights: Tensor, config: Config) -> None:
        """Gets the initial parameters. On a resume, the checkpoint's attributes are loaded after this."""

    def choose_clients(self, count: int, candidates: Candidates) -> Iterable[int]:
        """Override it to take the place of the run's selection. See `Selection.choose_clients`."""
        return Selection().choose_clients(count, candidates)

    def weight(self, update: Update) -> float:
        """An update whose weight is not above 0 is left out."""
        if self.weighting == "samples":
            return update.num_samples
        if self.weighting == "accuracy":
            return (update.accuracy or 0.0) ** 8
        if self.weighting == "magnitude":
            return float(torch.linalg.vector_norm(update.delta))
        if self.weighting == "uniform":
            return 1.0
        raise BadValue(f"weighting is {self.weighting!r}, but must be samples, accuracy, magnitude or uniform")

    def add(self, update: Update, weight: float) -> None:
        """Gets each update once, in an order that depends only on the seed."""
        self.add_to_mean(update.delta, weight, weight=weight)

    def add_to_mean(self, delta: Tensor, factor: float, *, weight: float) -> None:
        """The mean that `apply` gets is the sum of `factor * delta` over the sum of `weight`."""
        if self._sum is None:
            self._sum = torch.empty_like(delta)
        if self._total_weight:
            self._sum.add_(delta, alpha=factor)
        else:
            torch.mul(delta, factor, out=self._sum)
        self._total_weight += weight

    def step(self, weights: Tensor) -> None:
        """Changes `weights` in place by the updates added since the last step. There is at least one."""
        if self._sum is None or not self._total_weight:
            raise BadValue(
                f"{type(self).__name__}.add put none of this version's updates into the mean: override step too, "
                "or leave updates out by giving them a weight of 0"
            )
        mean_delta, self._total_weight = self._sum.div_(self._total_weight), 0.0
        if not self._is_pure:
            self._sum = None  # `apply` may keep it.
        call_in_place(self, "apply", weights, mean_delta)

    def apply(self, weights: Tensor, mean_delta: Tensor) -> None:
        weights.add_(mean_delta)

    def apply_buffers(self, buffers: Tensor, delta: Tensor) -> None:
        """Changes `buffers` in place, after `step`. `delta` leads to the clients' mean, or median."""
        buffers.add_(delta, alpha=self.buffers_share)

    def named_parameters(self, vector: Tensor) -> dict[str, Tensor]:
        """Views of a flat vector, such as `weights` or an update's `delta`, by their names in the model."""
        return self._views(vector, Role.PARAMETER)

    def named_buffers(self, vector: Tensor) -> dict[str, Tensor]:
        return self._views(vector, Role.BUFFER)

    def _views(self, vector: Tensor, role: Role) -> dict[str, Tensor]:
        entries = self._run_exchange.untied()
        return {name: vector[entry.place].view(entry.shape) for name, entry in entries if entry.role is role}

    def client_half(self) -> ClientHalf:
        """What runs with each client. It is asked for once, after `start`, and copied into the stubs."""
        return ClientHalf()

    def client_instructions(self) -> dict[str, Any]:
        """What all clients get with a version of the model. It is copied before any update to that version."""
        return {}

    def instructions_for(self, client_id: int, round: int) -> dict[str, Any]:
        """What one client gets besides. It is copied when the task is handed out."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        return state if self._total_weight else state | {"_sum": None}


def call_in_place(strategy: Strategy, method: str, vector: Tensor, *others: Tensor) -> None:
    """Raises BadType if the method returns its result, which would be lost."""
    returned = getattr(strategy, method)(vector, *others)
    if isinstance(returned, Tensor) and returned.shape == vector.shape and not returned.is_set_to(vector):
        raise BadType(
            f"{type(strategy).__name__}.{method} returned new weights, but must change its first argument in place, "
            "as with add_ or copy_"
        )
