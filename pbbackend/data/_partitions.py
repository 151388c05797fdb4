"""The partitions. Each says how many samples a client holds and of which labels; `RowGroups` then finds the rows."""

from abc import ABC, abstractmethod

import numpy as np

from pbbackend._util.seeds import generator
from pbbackend.config import Config
from pbbackend.data._row_groups import Ints, RowGroups, evenly_spaced, segment_indices
from pbbackend.errors import DataError


class Partition(ABC):
    """`sizes` has the number of samples of each client, at least 1."""

    sizes: Ints

    def __init__(self, groups: RowGroups, config: Config) -> None:
        self._groups = groups
        self._data = config.data
        self._seed = config.seed
        self._total = config.clients.total
        self._rows = len(groups.rows)
        self._divides_all_rows = self._data.size is None and self._data.size_range is None
        self.sizes = self._choose_sizes(generator(self._seed, "data.sizes"))
        self._prepare(generator(self._seed, "data.mix"))

    @abstractmethod
    def sample_groups(self, clients: Ints, draw: int, rng: np.random.Generator) -> Ints:
        """The group of every sample of these clients, one client after another."""

    @abstractmethod
    def _prepare(self, rng: np.random.Generator) -> None:
        """Draw what stays the same for the whole run."""

    def _choose_sizes(self, rng: np.random.Generator) -> Ints:
        if self._data.size is not None:
            return np.full(self._total, self._data.size)
        if self._data.size_range is not None:
            return rng.integers(*self._data.size_range, size=self._total, endpoint=True)
        if self._rows < self._total:
            raise DataError(
                f"{self._total:,} clients need a training sample each, but there are only {self._rows:,}; "
                "lower clients.total, or set data.size to let clients share samples"
            )
        return rng.permutation(np.diff(np.arange(self._total + 1) * self._rows // self._total))


class Iid(Partition):
    """Every client has the labels in the proportions of the whole set."""

    def _prepare(self, rng: np.random.Generator) -> None:
        pass

    def sample_groups(self, clients: Ints, draw: int, rng: np.random.Generator) -> Ints:
        # The clients take samples in rotation from a list sorted by label, so each label is spread evenly among them.
        sizes = self.sizes[clients]
        client, position = segment_indices(sizes)
        ranks = np.argsort(np.lexsort((rng.random(len(sizes)), -sizes)))
        rate = sizes[client] if np.ptp(sizes) > 1 else 1  # A larger client takes samples more often.
        order = (position + (ranks[client] + 0.5) / len(sizes)) / rate
        groups = np.empty(len(client), dtype=np.int64)
        groups[np.argsort(order, kind="stable")] = self._groups.group_at(evenly_spaced(len(client), self._rows, rng))
        return groups


class Bias(Partition):
    """A share of one preferred label, and the rest from all the others evenly, or from one other."""

    def _prepare(self, rng: np.random.Generator) -> None:
        count = len(self._groups)
        if count < 2:
            raise DataError('data.partition is "bias", which needs two labels, but the training samples have only one')
        weights = np.ones(count)
        if self._data.label_distribution == "normal":
            # What FLSim calls normal is the logistic density.
            decay = np.exp(-np.abs(np.arange(count) - (count - 1) / 2))
            weights = decay / (1 + decay) ** 2
        edges = np.cumsum(rng.permutation(weights))[:-1] / weights.sum()
        self.preferred = np.searchsorted(edges, (rng.permutation(self._total) + rng.random()) / self._total)

    def sample_groups(self, clients: Ints, draw: int, rng: np.random.Generator) -> Ints:
        sizes, others = self.sizes[clients], len(self._groups) - 1
        client, position = segment_indices(sizes)
        first_other = rng.integers(others, size=len(clients))[client]
        step = 1 + (first_other if self._data.secondary else (first_other + position) % others)
        step[position < np.floor(sizes * self._data.primary)[client]] = 0
        groups: Ints = (self.preferred[clients][client] + step) % len(self._groups)
        return groups


class Shard(Partition):
    """The rows, sorted by label, are cut into shards, and each client gets a few (McMahan et al., 2017)."""

    def _prepare(self, rng: np.random.Generator) -> None:
        count = self._total * self._data.shards_per_client
        if self._divides_all_rows and count > self._rows:
            raise DataError(
                f"{count:,} shards need a training sample each, but there are only {self._rows:,}; "
                "lower clients.total or data.shards_per_client, or set data.size to let clients share samples"
            )
        self._bounds = np.arange(count + 1) * self._rows // count
        self._shards = rng.permutation(count).reshape(self._total, -1)
        if self._divides_all_rows:
            self.sizes = np.diff(self._bounds)[self._shards].sum(axis=1)

    def shards_of(self, clients: Ints, draw: int) -> Ints:
        """The shards of these clients, a row each."""
        if self._data.loading == "static":
            return self._shards[clients]
        rngs = (generator(self._seed, "data.shards", client, draw) for client in clients.tolist())
        return np.stack([rng.choice(self._shards.size, self._data.shards_per_client, replace=False) for rng in rngs])

    def sample_groups(self, clients: Ints, draw: int, rng: np.random.Generator) -> Ints:
        # Concatenate each client's shards, and take as many evenly spaced rows of them as the client has samples.
        shards, sizes = self.shards_of(clients, draw).ravel(), self.sizes[clients]
        lengths = np.maximum(self._bounds[shards + 1] - self._bounds[shards], 1)
        starts = np.cumsum(lengths) - lengths
        held = lengths.reshape(len(clients), -1).sum(axis=1)
        client, position = segment_indices(sizes)
        indices = (np.cumsum(held) - held)[client] + (2 * position + 1) * held[client] // (2 * sizes[client])
        within = np.searchsorted(starts, indices, side="right") - 1
        return self._groups.group_at(self._bounds[shards[within]] + indices - starts[within])


class Dirichlet(Partition):
    """Each label is divided among the clients in Dirichlet shares (Yurochkin et al., 2019).

    With given sizes it is each client that draws its shares of the labels (Hsu et al., 2019).
    """

    def _prepare(self, rng: np.random.Generator) -> None:
        if not self._divides_all_rows:
            return
        alphas, everyone = np.full(self._total, self._data.alpha), np.arange(self._total)
        owners = np.concatenate(
            [np.repeat(everyone, rng.multinomial(size, rng.dirichlet(alphas))) for size in self._groups.sizes]
        )
        # A client that drew nothing takes one sample from a client that has more.
        present, kept = np.unique(owners, return_index=True)
        empty = np.setdiff1d(everyone, present)
        owners[rng.choice(np.delete(np.arange(self._rows), kept), len(empty), replace=False)] = empty
        self.sizes = np.bincount(owners)
        self._starts = np.cumsum(self.sizes) - self.sizes
        self._held = self._groups.group_at(np.argsort(owners, kind="stable"))

    def sample_groups(self, clients: Ints, draw: int, rng: np.random.Generator) -> Ints:
        if self._divides_all_rows:
            client, position = segment_indices(self.sizes[clients])
            return self._held[self._starts[clients][client] + position]
        alphas = self._data.alpha * self._groups.sizes / self._groups.sizes.mean()
        groups = []
        for number in clients.tolist():
            shares = generator(self._seed, "data.shares", number).dirichlet(alphas)
            groups.append(np.repeat(np.arange(len(alphas)), rng.multinomial(self.sizes[number], shares)))
        return np.concatenate(groups)


class Natural(Partition):
    """The groups are the owners' rows, and a given size is the most that a client takes of its own."""

    def _prepare(self, rng: np.random.Generator) -> None:
        self.sizes = self._groups.sizes if self._divides_all_rows else np.minimum(self.sizes, self._groups.sizes)

    def sample_groups(self, clients: Ints, draw: int, rng: np.random.Generator) -> Ints:
        return np.repeat(clients, self.sizes[clients])
