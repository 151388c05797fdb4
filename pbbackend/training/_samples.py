"""A client's view of the data set."""

import copy
import math
from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from pbbackend._util.samples import is_pair_of_arrays
from pbbackend.errors import BadType
from pbbackend.training import _collate
from pbbackend.training.batch import Batch, Collate, Pair, as_batch, to_device

_GATHERED_VALUES = 1 << 18
_SCORED_TOGETHER = 500


class _ChosenRows(Dataset[Any]):
    """Which rows of a source are meant, and in what form they are handed out."""

    def __init__(
        self,
        rows: Tensor,
        *,
        scale: float,
        bytes_as: torch.dtype,
        floats_as: torch.dtype | None,
        device: torch.device | str,
    ) -> None:
        self._rows = rows
        self._scale = scale
        self._bytes_as = bytes_as
        self._floats_as = floats_as
        self._device = device

    def __len__(self) -> int:
        return len(self._rows)

    def _as_input(self, x: Tensor) -> Tensor:
        if x.dtype != torch.uint8:
            return self._with_floats(x)
        return x.to(self._bytes_as) if self._scale == 1 else x.to(self._floats_as or torch.float32).div_(self._scale)

    def _with_floats(self, values: Tensor) -> Tensor:
        return values.to(self._floats_as) if self._floats_as and values.is_floating_point() else values

    def _subset(self, rows: Tensor | slice) -> Self:
        subset = copy.copy(self)
        subset._rows = self._rows[rows]
        return subset


class Samples(_ChosenRows):
    """Some rows of inputs and targets, and a torch Dataset of them. All that it hands out is a copy, on `device`.

    Inputs that are bytes come out as `bytes_as`, divided by `scale`, and floats as any `floats_as`.
    `near` has copies of `x` and `y` on the device.
    """

    def __init__(
        self,
        x: Tensor,
        y: Tensor,
        *,
        rows: Tensor | None = None,
        scale: float = 1.0,
        bytes_as: torch.dtype = torch.float32,
        floats_as: torch.dtype | None = None,
        device: torch.device | str = "cpu",
        near: Sequence[Tensor] | None = None,
    ) -> None:
        super().__init__(
            torch.arange(len(y)) if rows is None else rows,
            scale=scale,
            bytes_as=bytes_as,
            floats_as=floats_as,
            device=device,
        )
        self._given = x, y
        self._x, self._y = near or self._given

    def __getitem__(self, index: int | slice) -> Any:
        rows = self._rows[index]
        x, y = self._read(rows.reshape(-1))
        return (x, y) if rows.ndim else (x[0], y[0])

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """A DataLoader's batch, read in one go unless a subclass makes the samples."""
        if type(self).__getitem__ is not Samples.__getitem__ or not all(type(index) is int for index in indices):
            return [self[index] for index in indices]
        return list(zip(*self._read(self._rows[list(indices)]), strict=True))

    def batches(self, batch_size: int, *, shuffle: bool = False, avoid_single: bool = False) -> Iterator[Batch]:
        """Batches on the training device, each a tuple or a dict. For arrays, much faster than a DataLoader.

        With `avoid_single`, a last batch of one sample joins the batch before it.
        """
        rows = self._rows[torch.randperm(len(self))] if shuffle else self._rows
        sizes = [min(batch_size, len(rows) - start) for start in range(0, len(rows), batch_size)]
        if avoid_single and len(sizes) > 1 and sizes[-1] == 1 < batch_size:
            sizes[-2:] = [batch_size + 1]
        yield from self._batches(rows, sizes, batch_size)

    def _batches_to_score(self, training_batch_size: int) -> Iterator[Batch]:
        return self.batches(_SCORED_TOGETHER)

    def _batches(self, rows: Tensor, sizes: list[int], batch_size: int) -> Iterator[Batch]:
        # Small batches are gathered several at a time, which costs far less than one by one. The split's parts
        # do not count as views, so a model may change its input in place.
        together = max(_GATHERED_VALUES // (batch_size * max(math.prod(self._x.shape[1:]), 1)), 1)
        for first in range(0, len(sizes), together):
            group = sizes[first : first + together]
            x, y = self._read(rows[first * batch_size : first * batch_size + sum(group)])
            yield from map(Pair, *(torch.unsafe_split_with_sizes(each, group) for each in (x, y)))

    def _read(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        if get_worker_info() is not None:  # A fork, which cannot use CUDA.
            x, y = self._given
            return self._as_input(x.index_select(0, rows)), self._with_floats(y.index_select(0, rows))
        rows = self._as_index(rows)
        return self._inputs_of(rows), self._targets_of(rows)

    def _as_index(self, rows: Tensor) -> Tensor:
        """The next two methods take rows that are where the arrays are."""
        return rows.to(self._x.device, non_blocking=True)

    def _inputs_of(self, rows: Tensor, out: Tensor | None = None) -> Tensor:
        """`out` is an earlier result, to be used again."""
        if out is None:
            return self._as_input(self._gather(self._x, rows))
        is_bytes = self._x.dtype == torch.uint8
        if self._x.dtype == out.dtype and self._x.is_cpu == out.is_cpu:
            return torch.index_select(self._x, 0, rows, out=out)
        out.copy_(self._gather(self._x, rows))
        return out.div_(self._scale) if is_bytes and self._scale != 1 else out

    def _targets_of(self, rows: Tensor) -> Tensor:
        return self._with_floats(self._gather(self._y, rows))

    def _gather(self, array: Tensor, rows: Tensor) -> Tensor:
        return array.index_select(0, rows).to(self._device, non_blocking=array.is_cpu)


class LazySamples(Samples):
    """Some rows of a user's data set, which is asked for a sample each time that one is needed.

    With `collate`, samples are as the data set gave them. Without it they are copies, as tensors on the device.
    """

    def __init__(
        self,
        source: Any,
        *,
        collate: Collate | None,
        rows: Tensor | None = None,
        scale: float = 1.0,
        bytes_as: torch.dtype = torch.float32,
        floats_as: torch.dtype | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        rows = torch.arange(len(source)) if rows is None else rows
        _ChosenRows.__init__(
            self, rows, scale=scale, bytes_as=bytes_as, floats_as=floats_as, device=device
        )  # It has no arrays.
        self._source = source
        self._collate = collate

    def __getitem__(self, index: int | slice) -> Any:
        rows = self._rows[index]
        value = self._collated(rows) if rows.ndim else self._sample(int(rows))
        is_raw = self._collate is not None and not rows.ndim
        return value if is_raw or self._stays_on_cpu else to_device(value, self._device)

    def _batches_to_score(self, training_batch_size: int) -> Iterator[Batch]:
        """A sample may be so large that no more fit in memory."""
        return self.batches(training_batch_size)

    def _batches(self, rows: Tensor, sizes: list[int], batch_size: int) -> Iterator[Batch]:
        for part in rows.split_with_sizes(sizes):
            value = self._collated(part)
            yield as_batch(value if self._stays_on_cpu else to_device(value, self._device), len(part))

    @property
    def _stays_on_cpu(self) -> bool:
        """A DataLoader's worker is a fork, which cannot use CUDA."""
        return str(self._device) == "cpu" or get_worker_info() is not None

    def _collated(self, rows: Tensor) -> Any:
        return (self._collate or _collate.stack)([self._sample(row) for row in rows.tolist()])

    def _sample(self, row: int) -> Any:
        sample = self._source[row]
        if self._collate is not None:
            return sample
        tensors = _collate.to_tensors(sample, self._floats_as or torch.float32)
        return (self._as_input(tensors[0]), tensors[1]) if is_pair_of_arrays(sample) else tensors


def as_samples(dataset: Any, like: Samples | None) -> Samples:
    """For a data set that a client has made itself. It is batched as `like`, which the client was given."""
    if isinstance(dataset, Samples):
        return dataset
    if isinstance(dataset, DataLoader):
        raise BadType("a client's trainset and testset must be data sets, not a DataLoader: give the loader's .dataset")
    return LazySamples(
        list(dataset) if isinstance(dataset, IterableDataset) else dataset,
        collate=like._collate if isinstance(like, LazySamples) else None,
        floats_as=None if like is None else like._floats_as,
        device="cpu" if like is None else like._device,
    )
