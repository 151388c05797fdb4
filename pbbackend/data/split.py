"""Which training samples each client holds."""

from collections.abc import Callable

import numpy as np

from pbbackend._util.seeds import generator
from pbbackend.config import Config
from pbbackend.data._dataset import Dataset
from pbbackend.data._mixes import Bias, Dirichlet, Iid, Mix, Natural, Shard
from pbbackend.data._pools import Ints, Pools, runs
from pbbackend.errors import DataError

__all__ = ["Ints", "Split"]

_MIXES: dict[str, Callable[[Pools, Config], Mix]] = {
    "iid": Iid,
    "bias": Bias,
    "shard": Shard,
    "dirichlet": Dirichlet,
    "natural": Natural,
}


class Split:
    """A pure function of the labels and the config. It keeps no reference to the data set.

    With static loading, as many clients as the data set can fill are dealt their rows at once, so that they share
    none while a label lasts. The others, and all with dynamic loading, draw theirs when asked. Memory is thus a few
    numbers a row and a few a client, however much the clients hold between them.
    """

    def __init__(self, dataset: Dataset, config: Config) -> None:
        self._seed = config.seed
        self._is_static = config.data.loading == "static"
        self._pools = Pools(_groups(dataset, config), generator(self._seed, "data.pools"))
        self._mix = _MIXES[config.data.partition](self._pools, config)
        ends = np.cumsum(self._mix.sizes)
        self._dealt_ends = ends[ends <= (len(self._pools.rows) if self._is_static else 0)]
        self._dealt = self._deal(np.arange(len(self._dealt_ends)))

    def size(self, client: int) -> int:
        """How many samples the client holds, at every selection."""
        self._check(client)
        return int(self._mix.sizes[client])

    def indices(self, client: int, draw: int) -> Ints:
        """The client's training rows in random order, as a new array. Only dynamic loading looks at `draw`."""
        size = self.size(client)
        if client < len(self._dealt_ends):
            end = self._dealt_ends[client]
            return self._dealt[end - size : end].copy()
        rng = generator(self._seed, "data.draw", client, 0 if self._is_static else draw)
        return self._pools.draw(self._mix.wanted(np.array([client]), draw, rng), rng)

    def dealt(self) -> tuple[Ints, Ints]:
        """The rows that were assigned at the start, as (the client of each row, the rows), ordered by client.

        They belong to clients 0, 1, ... without gaps; the others draw theirs in `indices`. Do not change the arrays.
        """
        clients, _ = runs(self._mix.sizes[: len(self._dealt_ends)])
        return clients, self._dealt

    def preferred(self, client: int) -> int | None:
        """The client's preferred label, under the bias partition."""
        self._check(client)
        return int(self._pools.labels[self._mix.preferred[client]]) if isinstance(self._mix, Bias) else None

    def shards(self, client: int, draw: int = 0) -> list[int] | None:
        """The numbers of the client's shards, under the shard partition. Dynamic loading deals anew at each draw."""
        self._check(client)
        return sorted(self._mix.hands(np.array([client]), draw)[0].tolist()) if isinstance(self._mix, Shard) else None

    def _deal(self, clients: Ints) -> Ints:
        if not len(clients):
            return clients
        rng = generator(self._seed, "data.deal")
        rows = self._pools.deal(self._mix.wanted(clients, 0, rng))
        # Shuffled within each client, whose local test part is the tail.
        owners, _ = runs(self._mix.sizes[clients])
        shuffled = rng.permutation(len(rows))
        return rows[shuffled[np.argsort(owners[shuffled], kind="stable")]]

    def _check(self, client: int) -> None:
        if not 0 <= client < len(self._mix.sizes):
            raise IndexError(f"client {client} is not in 0..{len(self._mix.sizes) - 1}")


def _groups(dataset: Dataset, config: Config) -> Ints:
    """What the partition tells the training rows apart by."""
    partition, total = config.data.partition, config.clients.total
    if partition == "natural":
        if dataset.owners is None:
            raise DataError(
                'data.partition is "natural", but the data names no owners; set data.client to a column of a CSV, '
                'give an .npz a "clients" array, or return a list or dict of data sets, one a client'
            )
        if (count := int(dataset.owners.max()) + 1) != total:
            raise DataError(f"clients.total is {total}, but the data has {count} owners; set clients.total = {count}")
        return dataset.owners
    if dataset.classes and dataset.train_y.ndim == 1:
        return dataset.train_y
    if partition != "iid":
        found = "has several labels a sample" if dataset.classes else "has real-valued targets"
        raise DataError(
            f'data.partition is "{partition}", which needs one class label a sample, but the data {found}; '
            'use "iid" or "natural", or give the labels as integers'
        )
    return np.zeros(len(dataset.train_y), dtype=np.int64)
