"""The measures of one version of the global model: on the test set, and on the validation part if there is one."""

from collections.abc import Callable, Mapping, Sequence

from pbbackend._runfolder.tables import VALIDATION_PREFIX
from pbbackend.federation._data_info import DataInfo
from pbbackend.federation._evaluation import LARGEST_PIECE, ScoreReader, small_piece, start_scoring
from pbbackend.federation._own_models import OwnModels
from pbbackend.federation.executors import Executor, Version
from pbbackend.training.task import EngineChoice


class Scorer:
    """The stubs number the validation rows on from the test rows, and a client's own on from its own."""

    def __init__(
        self,
        executor: Executor,
        data: DataInfo,
        reader: ScoreReader,
        own_models: OwnModels | None,
        *,
        retries: int,
        engine: EngineChoice,
    ) -> None:
        """`own_models` is for a run with local tensors."""
        self._executor = executor
        self._reader = reader
        self._own_models = own_models
        self._retries = retries
        # Other pieces give a loss with other last bits than the first release's, which read no data lazily.
        in_small_pieces = engine.cohort_size is not None or data.is_lazy
        self._piece_rows = small_piece if in_small_pieces else lambda rows: LARGEST_PIECE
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

    def start(self, version: Version) -> Callable[[], dict[str, float]]:
        """Returns what waits for the measures."""
        if self._own_models is not None:
            parts = [
                self._own_models.on_own_sets(version, self._own_rows[prefix])
                if prefix in self._own_rows
                else self._own_models.on_shared_set(version, rows)
                for prefix, rows in self._rows.items()
            ]
            return lambda: self._named(parts)
        waits = [
            start_scoring(self._executor, version, rows, self._retries, piece_rows=self._piece_rows(rows))
            for rows in self._rows.values()
        ]
        return lambda: self._named([self._reader.read(wait()) for wait in waits])

    def _named(self, parts: Sequence[Mapping[str, float]]) -> dict[str, float]:
        named = zip(self._rows, parts, strict=True)
        return {prefix + name: value for prefix, part in named for name, value in part.items()}
