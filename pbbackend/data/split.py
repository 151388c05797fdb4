"""Which training samples each client holds."""

from collections.abc import Callable, Sequence

import numpy as np

from pbbackend._util.seeds import generator
from pbbackend.config import Config
from pbbackend.data._dataset import Dataset
from pbbackend.data._partitions import Bias, Dirichlet, Iid, Natural, Partition, Shard
from pbbackend.data._row_groups import Ints, RowGroups, segment_indices
from pbbackend.data.lazy import LazyData
from pbbackend.errors import DataError

__all__ = ["Ints", "Split"]

_PARTITIONS: dict[str, Callable[[RowGroups, Config], Partition]] = {
    "iid": Iid,
    "bias": Bias,
    "shard": Shard,
    "dirichlet": Dirichlet,
    "natural": Natural,
}


class Split:
    """A pure function of the labels and the config. It keeps no reference to the data set.

    With static loading, as many clients as the data set can fill are assigned their rows at the start, so that they
    share none until a label runs out. The others, and all with dynamic loading, draw theirs when asked. Memory is thus
    a few numbers a row and a few a client, however much the clients hold between them.
    """

    def __init__(self, dataset: Dataset | LazyData, config: Config) -> None:
        if config.clients.do_test:  # What a client holds back can follow data.seed alone only if its share does.
            config = config.model_copy(update={"seed": config.data.seed})
        self._seed = config.seed
        self._is_static = config.data.loading == "static"
        self.partition = _choose_partition(dataset, config)
        self._groups = RowGroups(_group_keys(dataset, config, self.partition), generator(self._seed, "data.pools"))
        self._partition = _PARTITIONS[self.partition](self._groups, config)
        ends = np.cumsum(self._partition.sizes)
        self._assigned_ends = ends[ends <= (len(self._groups.rows) if self._is_static else 0)]
        self._assigned_rows = self._assign(np.arange(len(self._assigned_ends)))

    def size(self, client: int) -> int:
        """How many samples the client holds, at every selection."""
        self._check(client)
        return int(self._partition.sizes[client])

    def sizes(self, clients: Sequence[int]) -> Ints:
        return self._partition.sizes[clients].astype(np.int64)

    def packed_indices(self, clients: Sequence[int], draw: int) -> list[bytes]:
        """Each one's `indices`, as int64."""
        if max(clients) >= len(self._assigned_ends):
            return [self.indices(client, draw).tobytes() for client in clients]
        rows, ends = self._assigned_rows.data, self._assigned_ends[clients]
        return [
            rows[start:end].tobytes()
            for start, end in zip((ends - self.sizes(clients)).tolist(), ends.tolist(), strict=True)
        ]

    def hints(self, clients: Sequence[int], draw: int) -> tuple[Sequence[int | None], Sequence[list[int] | None]]:
        """Each one's `preferred` and `shards`."""
        if not isinstance(self._partition, Bias | Shard):
            return [None] * len(clients), [None] * len(clients)
        return list(map(self.preferred, clients)), [self.shards(client, draw) for client in clients]

    def indices(self, client: int, draw: int) -> Ints:
        """The client's training rows in random order, as a new array. Only dynamic loading looks at `draw`."""
        size = self.size(client)
        if client < len(self._assigned_ends):
            end = self._assigned_ends[client]
            return self._assigned_rows[end - size : end].copy()
        rng = generator(self._seed, "data.draw", client, 0 if self._is_static else draw)
        return self._groups.take_at_random(self._partition.sample_groups(np.array([client]), draw, rng), rng)

    def assigned_rows(self) -> tuple[Ints, Ints]:
        """The rows that were assigned at the start, as (the client of each row, the rows), ordered by client.

        They belong to clients 0, 1, ... without gaps; the others draw theirs in `indices`. Do not change the arrays.
        """
        clients, _ = segment_indices(self._partition.sizes[: len(self._assigned_ends)])
        return clients, self._assigned_rows

    def preferred(self, client: int) -> int | None:
        """The client's preferred label, under the bias partition."""
        self._check(client)
        if not isinstance(self._partition, Bias):
            return None
        return int(self._groups.labels[self._partition.preferred[client]])

    def shards(self, client: int, draw: int = 0) -> list[int] | None:
        """The numbers of the client's shards, under the shard partition. Dynamic loading picks anew each draw."""
        self._check(client)
        if not isinstance(self._partition, Shard):
            return None
        return sorted(self._partition.shards_of(np.array([client]), draw)[0].tolist())

    def _assign(self, clients: Ints) -> Ints:
        if not len(clients):
            return clients
        rng = generator(self._seed, "data.deal")
        rows = self._groups.take_in_order(self._partition.sample_groups(clients, 0, rng))
        # Shuffled within each client, because a client's last rows are its local test part.
        owners, _ = segment_indices(self._partition.sizes[clients])
        shuffled = rng.permutation(len(rows))
        return rows[shuffled[np.argsort(owners[shuffled], kind="stable")]]

    def _check(self, client: int) -> None:
        if not 0 <= client < len(self._partition.sizes):
            raise IndexError(f"client {client} is not in 0..{len(self._partition.sizes) - 1}")


def _choose_partition(dataset: Dataset | LazyData, config: Config) -> str:
    if config.data.partition != "auto":
        return config.data.partition
    return "iid" if dataset.owners is None else "natural"


def _group_keys(dataset: Dataset | LazyData, config: Config, partition: str) -> Ints:
    """For each training row, the value that the partition groups it by: its label or its owner."""
    total = config.clients.total
    if partition == "natural":
        if dataset.owners is None:
            raise DataError(
                'data.partition is "natural", but the data names no owners; set data.client to a column of a table, '
                'give an .npz a "clients" array, or return a list or dict of data sets, one a client'
            )
        if (count := int(dataset.owners.max()) + 1) != total:
            raise DataError(
                f"clients.total is {total}, but the data has {count} owners; set clients.total = {count}, "
                'or data.partition = "iid" to pool their samples'
            )
        return dataset.owners
    if dataset.classes and dataset.train_y.ndim == 1:
        return dataset.train_y
    if partition != "iid":
        found = "has several labels a sample" if dataset.classes else "has real-valued targets"
        found = "has none" if isinstance(dataset, LazyData) else found
        raise DataError(
            f'data.partition is "{partition}", which needs one class label a sample, but the data {found}; '
            'use "iid" or "natural", or give the labels as integers'
        )
    return np.zeros(len(dataset.train_y), dtype=np.int64)
