"""The measures of one version of the global model: on the test set, and on the validation part if there is one."""

from collections.abc import Callable, Mapping, Sequence

from pbbackend._runfolder.tables import VALIDATION_PREFIX
from pbbackend.federation._data_info import DataInfo
from pbbackend.federation._evaluation import LARGEST_PIECE, ScoreReader, small_piece, start_scoring
from pbbackend.federation._own_models import Clients, OwnModels
from pbbackend.federation.executors import Executor, Version
from pbbackend.training.task import EngineChoice


class Scorer:
    """The stubs number the validation rows on from the test rows, and a client's own on from its own."""

    def __init__(
        self,
        executor: Executor,
        data: DataInfo,
        reader: ScoreReader,
        clients: Clients | None,
        *,
        retries: int,
        engine: EngineChoice,
    ) -> None:
        """`clients` is for a run with local tensors."""
        self._executor = executor
        self._reader = reader
        self._has_local = clients is not None
        self._own_models = OwnModels(executor, clients, reader, retries=retries)
        self._retries = retries
        # Other pieces give a loss with other last bits than the first release's, which read no data lazily.
        self._in_small_pieces = engine.cohort_size is not None or data.is_lazy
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
        waits = {prefix: self._start_part(version, prefix) for prefix in self._rows}
        return lambda: {prefix + name: value for prefix, wait in waits.items() for name, value in wait().items()}

    def _start_part(self, version: Version, prefix: str) -> Callable[[], dict[str, float]]:
        rows, by_owner = self._rows[prefix], {}
        if prefix in self._own_rows:
            by_owner = self._own_models.on_own_sets(version, self._own_rows[prefix])
            if self._has_local or self._in_small_pieces:
                return by_owner.copy
        elif self._has_local:
            return self._own_models.on_shared_set(version, rows).copy
        piece_rows = small_piece(rows) if self._in_small_pieces else LARGEST_PIECE
        wait = start_scoring(self._executor, version, rows, self._retries, piece_rows=piece_rows)
        return lambda: by_owner | self._reader.read(wait())
