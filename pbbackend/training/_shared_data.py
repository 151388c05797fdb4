"""The data set as a stub has it: arrays that lie in shared memory once a machine, or a user's own data sets."""

import random
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pbbackend._util import own_generators, portable
from pbbackend.training._devices import CPU, kept_on
from pbbackend.training._leftovers import Leftovers
from pbbackend.training._samples import LazySamples, Samples
from pbbackend.training.batch import Collate, type_for_bytes, type_for_floats


class SharedData:
    def __init__(self, message: Mapping[str, Any], *, collate: Collate | None, lazy: Any = None) -> None:
        """`message` is the data arena's value. It describes any `LazySets`, unless those are at hand as `lazy`."""
        self.input_shape: tuple[int, ...] = tuple(message["input_shape"])
        self.outputs: int = message["outputs"]
        self._message = message
        self._collate = collate
        self.in_collate = Leftovers(None, shares_process=False)  # Replaced once the model is built.
        self._by_owner: dict[str, tuple[Any, Any]] = {}  # A part's rows in the order of their owners, and those.
        self._lazy = lazy if message["lazy"] is None else portable.restore(message["lazy"])
        self._bytes_as = self.floats_as = torch.float32
        self._generators: list[Any] = []
        self._near: dict[str, Sequence[Tensor]] = {}  # By part, the arrays that batches are gathered from.

    def seed_with_samples(self, holders: Iterable[object]) -> None:
        """The generators of these objects and of `collate` are then seeded whenever samples are handed out."""
        self._generators = own_generators.find([*holders, self._collate])

    def fit_types_to(self, model: nn.Module, device: torch.device) -> None:
        """Finds the types in which the model takes floats and bytes. It may be left in evaluation mode."""

        def output_for(dtype: torch.dtype) -> object:
            self._bytes_as, self.floats_as = dtype, dtype if dtype.is_floating_point else torch.float32
            return next(self.test_samples(0, 2, device).batches(2)).output_of(model.eval())

        self._bytes_as = self.floats_as = type_for_floats(model, output_for)
        if self._message["input_dtype"] == "uint8" and self._message["scale"] == 1 and self.floats_as == torch.float32:
            self._bytes_as = type_for_bytes(output_for)

    def train_samples(self, rows: bytes, device: torch.device) -> Samples:
        """`rows` is int64."""
        return self._samples("train", torch.frombuffer(bytearray(rows), dtype=torch.int64), device)

    @property
    def is_arrays(self) -> bool:
        return self._lazy is None and self._collate is None

    def all_train_samples(self, device: torch.device) -> Samples:
        """For arrays."""
        return self._of_arrays("train", None, device)

    def test_samples(self, start: int, stop: int, device: torch.device) -> Samples:
        return self._samples("test", torch.arange(start, min(stop, self._message["test_rows"])), device)

    def test_samples_of(self, client: int, device: torch.device) -> Samples | None:
        """The test set that was given for this client, if there is one."""
        if self._message["test_owners"] is None:
            return None
        return self._samples("test", self._rows_of(client, "test"), device)

    def _rows_of(self, owner: int, part: str) -> Tensor:
        if part not in self._by_owner:
            order = np.argsort(owners := self._message[f"{part}_owners"], kind="stable")
            self._by_owner[part] = order, owners[order]
        order, owners = self._by_owner[part]
        return torch.tensor(order[owners.searchsorted(owner) : owners.searchsorted(owner, "right")])

    def scored_samples(self, start: int, stop: int, owner: int | None, device: torch.device) -> Samples:
        """Rows of the test set, or past its end of the validation part. With `owner`, they count that client's only."""
        message = self._message
        tests = message["test_rows"] if owner is None else len(self._rows_of(owner, "test"))
        part, first = ("test", 0) if start < tests else ("val", tests)
        rows = torch.arange(start - first, min(stop - first, message[f"{part}_rows"]))
        if owner is not None:
            rows = self._rows_of(owner, part)[start - first : stop - first]
        return self._samples(part, rows, device)

    def _samples(self, part: str, rows: Tensor, device: torch.device) -> Samples:
        """The global generators must be seeded by now, since a data set's own are seeded from them."""
        self.in_collate.remove()
        if self._lazy is not None:
            self._lazy.reseed()
        if self._generators:  # From a copy, so that one that is never used changes no other draw.
            (source := random.Random()).setstate(random.getstate())
            own_generators.reseed(self._generators, source)
        if self._lazy is not None:
            return LazySamples(self._lazy.part(part), collate=self._collate, rows=rows, device=device, **self._form)
        if self._collate is None:
            return self._of_arrays(part, rows, device)
        return LazySamples(self._of_arrays(part, rows, CPU), collate=self._collate, device=device)

    def _of_arrays(self, part: str, rows: Tensor | None, device: torch.device) -> Samples:
        """A part is copied to the device once. If it does not fit there, each batch is."""
        x, y = (torch.from_numpy(self._message[f"{part}_{axis}"]) for axis in "xy")
        if part not in self._near:
            self._near[part] = kept_on(device, [x, y])
        return Samples(x, y, rows=rows, device=device, near=self._near[part], **self._form)

    @property
    def _form(self) -> dict[str, Any]:
        return {"scale": self._message["scale"], "bytes_as": self._bytes_as, "floats_as": self.floats_as}
