"""How long clients take, in virtual seconds. Nothing here sleeps."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from pbbackend._util import seeds
from pbbackend.config import Config
from pbbackend.data.split import Split
from pbbackend.training import Link


class Links:
    """Every client's link. A task takes the time of a download, the computing, and an upload."""

    def __init__(self, config: Config, *, model_bytes: int, upload_bytes: int) -> None:
        self._settings = settings = config.link
        self._seed = config.seed
        self._epochs = config.train.epochs
        model_kb = settings.model_kb or model_bytes / 1000
        self._moved_kb = model_kb * (upload_bytes / model_bytes + settings.download_share)
        total = config.clients.total
        self._mean_speeds = seeds.generator(self._seed, "link").uniform(settings.min_speed, settings.max_speed, total)
        self._seconds_per_sample = np.zeros(total)
        if settings.min_compute is not None and settings.max_compute is not None:
            speeds = seeds.generator(self._seed, "compute").uniform(settings.min_compute, settings.max_compute, total)
            self._seconds_per_sample = self._epochs / speeds

    def link(self, client: int, samples: int) -> Link:
        mean = float(self._mean_speeds[client])
        return Link(mean, self._delay(client, samples, mean))

    def est_delays(self, samples: NDArray[np.int64]) -> NDArray[np.float64]:
        return self._moved_kb / self._mean_speeds + samples * self._seconds_per_sample

    def draw_delay(self, client: int, samples: int, draw: int) -> float:
        settings = self._settings
        speed = seeds.generator(self._seed, "speed", draw, client).normal(self._mean_speeds[client], settings.std)
        return self._delay(client, samples, min(max(speed, settings.min_speed), settings.max_speed))

    def _delay(self, client: int, samples: int, speed: float) -> float:
        return float(self._moved_kb / speed + samples * self._seconds_per_sample[client])


class Population:
    """Read-only arrays with an element for each client. Each is made only if a selection asks for it."""

    def __init__(self, total: int, split: Split, links: Links) -> None:
        self._total, self._split, self._links = total, split, links

    @cached_property
    def samples(self) -> NDArray[np.int64]:
        samples = np.fromiter(map(self._split.size, range(self._total)), np.int64)
        samples.flags.writeable = False
        return samples

    @cached_property
    def est_delays(self) -> NDArray[np.float64]:
        delays = self._links.est_delays(self.samples)
        delays.flags.writeable = False
        return delays
