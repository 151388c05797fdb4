"""The measures of one version of the global model: on the test set, and on the validation part if there is one."""

from collections.abc import Mapping, Sequence

from pbbackend._runfolder.tables import VALIDATION_PREFIX
from pbbackend.federation._data_info import DataInfo
from pbbackend.federation._evaluation import ScoreReader, start_scoring
from pbbackend.federation._own_models import OwnModels
from pbbackend.federation.executors import Executor, Version


class Scorer:
    """The stubs number the validation rows on from the test rows, and a client's own on from its own."""

    def __init__(
        self, executor: Executor, data: DataInfo, reader: ScoreReader, own_models: OwnModels | None, *, retries: int
    ) -> None:
        """`own_models` is for a run with local tensors."""
        self._executor = executor
        self._reader = reader
        self._own_models = own_models
        self._retries = retries
        self._rows = {"": range(data.test_rows)}
        if data.val_rows:
            self._rows[VALIDATION_PREFIX] = range(data.test_rows, data.test_rows + data.val_rows)
        self._own_rows: dict[str, Sequence[range]] = {}
        if data.own_test_rows is not None:
            self._own_rows[""] = list(map(range, data.own_test_rows))
            if data.own_val_rows is not None:
                sizes = zip(data.own_test_rows, data.own_val_rows, strict=True)
                self._own_rows[VALIDATION_PREFIX] = [range(tests, tests + count) for tests, count in sizes]

    def with_free_names(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """A callback's number gets `own_` before its name, where it would replace one that selects the model."""
        taken = [prefix + name for prefix in self._rows for name in ("accuracy", "loss")]
        return {f"own_{name}" if name in taken else name: value for name, value in metrics.items()}

    def measures(self, version: Version) -> dict[str, float]:
        if self._own_models is None:
            waits = [start_scoring(self._executor, version, rows, self._retries) for rows in self._rows.values()]
            parts = [self._reader.read(wait()) for wait in waits]
        else:
            parts = [
                self._own_models.on_own_sets(version, self._own_rows[prefix])
                if prefix in self._own_rows
                else self._own_models.on_shared_set(version, rows)
                for prefix, rows in self._rows.items()
            ]
        named = zip(self._rows, parts, strict=True)
        return {prefix + name: value for prefix, part in named for name, value in part.items()}
