"""How long clients take, in virtual seconds. Nothing here sleeps."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from pbbackend._util import client_seeds, seeds
from pbbackend.config import Config
from pbbackend.data.split import Ints, Split


class Links:
    """Every client's link. A task takes the time of a download, the computing, and an upload."""

    def __init__(self, config: Config, *, model_bytes: int, upload_bytes: int) -> None:
        self._settings = settings = config.link
        self._seed = config.seed
        self._epochs = config.train.epochs
        model_kb = settings.model_kb or model_bytes / 1000
        self._moved_kb = model_kb * (upload_bytes / model_bytes + settings.download_share)
        self._kb_per_extra_byte = 0.0 if settings.model_only else model_kb / model_bytes
        total = config.clients.total
        self._mean_speeds = seeds.generator(self._seed, "link").uniform(settings.min_speed, settings.max_speed, total)
        self._seconds_per_sample = np.zeros(total)
        if settings.min_compute is not None and settings.max_compute is not None:
            speeds = seeds.generator(self._seed, "compute").uniform(settings.min_compute, settings.max_compute, total)
            self._seconds_per_sample = self._epochs / speeds

    def links(self, clients: Sequence[int], samples: Ints) -> tuple[list[float], list[float]]:
        """The fields of each one's Link."""
        means = self._mean_speeds[clients]
        return means.tolist(), self._delays(clients, samples, means).tolist()

    def est_delays(self, samples: Ints) -> NDArray[np.float64]:
        return self._delays(slice(None), samples, self._mean_speeds)

    def draw_delays(self, clients: Sequence[int], samples: Ints, draw: int) -> list[float]:
        return list(self._delays(clients, samples, self._draw_speeds(clients, draw)).tolist())

    def extra_s(self, client: int, draw: int, *, down_bytes: int = 0, up_bytes: int = 0) -> float:
        """What a strategy's instructions or values add to a task, at that task's speed."""
        kb = self._kb_per_extra_byte * (up_bytes + down_bytes * self._settings.download_share)
        return kb / float(self._draw_speeds([client], draw)[0]) if kb else 0.0

    def _draw_speeds(self, clients: Sequence[int], draw: int) -> NDArray[np.float64]:
        settings = self._settings
        generators = client_seeds.generators(self._seed, "speed", draw, clients)
        speeds = [
            each.normal(mean, settings.std)
            for each, mean in zip(generators, self._mean_speeds[clients].tolist(), strict=True)
        ]
        return np.asarray(np.clip(speeds, settings.min_speed, settings.max_speed), np.float64)

    def _delays(
        self, clients: Sequence[int] | slice, samples: Ints, speeds: NDArray[np.float64]
    ) -> NDArray[np.float64]:
        return self._moved_kb / speeds + samples * self._seconds_per_sample[clients]


class Population:
    """Read-only arrays with an element for each client. Each is made only if a selection asks for it."""

    def __init__(self, total: int, split: Split, links: Links) -> None:
        self._total, self._split, self._links = total, split, links

    @cached_property
    def samples(self) -> NDArray[np.int64]:
        samples = self._split.sizes(range(self._total))
        samples.flags.writeable = False
        return samples

    @cached_property
    def est_delays(self) -> NDArray[np.float64]:
        delays = self._links.est_delays(self.samples)
        delays.flags.writeable = False
        return delays
