"""The server's side of a private run: whom it samples, the noise, and the account. Clients clip, as a transform."""

import contextlib
import secrets
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pbbackend._runfolder import names
from pbbackend._runfolder.model_file import ModelInfo
from pbbackend._runfolder.privacy_key import read_key, write_key
from pbbackend.config import Config
from pbbackend.errors import ConfigError, RunError
from pbbackend.federation._buffers import BufferChanges
from pbbackend.federation._loading import info_of_first_weights
from pbbackend.federation._selection import Candidates, Selection
from pbbackend.federation._strategy import Strategy
from pbbackend.federation.privacy import _draws, _refusals
from pbbackend.federation.privacy._accountant import Accountant
from pbbackend.federation.privacy._buffer_rules import BufferRules
from pbbackend.federation.transforms import Clip
from pbbackend.log import Logger
from pbbackend.training.callbacks import Callbacks
from pbbackend.training.exchange import Exchange, Weights

_LEAST_FAILURES = 10  # That end a run. With fewer, one bad client that is sampled first could.


class Privacy(Selection, pure=True):
    """It is also the run's selection, since who is sampled must be as secret as the noise."""

    def __init__(
        self,
        config: Config,
        given: Mapping[str, Any],
        *,
        strategy: Strategy,
        callbacks: Callbacks,
        exchange: Exchange,
        data: ModelInfo,
    ) -> None:
        """Raises ConfigError if the guarantee would not hold."""
        _refusals.check_strategy(strategy, given)
        _refusals.check_callbacks(callbacks)
        _refusals.check_data(data, info_of_first_weights(config))
        clip, multiplier, delta = config.privacy.clip, config.privacy.noise_multiplier, config.privacy.delta
        assert clip is not None
        assert multiplier is not None
        assert delta is not None
        self._delta, self._noise_std = delta, multiplier * clip
        self._buffers = BufferRules(exchange)
        self.clip = Clip(clip, noised=self._buffers.noised, discarded=self._buffers.discarded)
        self._config = config
        self._strategy = strategy
        self._rate = config.clients.per_round / config.clients.total
        self.accountant = Accountant(rate=self._rate, noise_multiplier=multiplier, delta=delta)
        self._reports = self._failures = 0  # In the whole run.

    @contextlib.contextmanager
    def running(self, folder: Path, log: Logger, *, has_checkpoint: bool) -> Iterator[None]:
        """Inside it there is a key, and the strategy, which may be the caller's own object, weighs clients equally."""
        self._key = self._find_key(folder, has_checkpoint=has_checkpoint)
        self._log_guarantee(log)
        attributes = vars(self._strategy)
        own_weighting = attributes.get("weighting")
        attributes["weighting"] = "uniform"
        try:
            yield
        finally:
            del attributes["weighting"]
            attributes.update({} if own_weighting is None else {"weighting": own_weighting})

    def _find_key(self, folder: Path, *, has_checkpoint: bool) -> bytes:
        if self._config.privacy.seed is not None:
            return _draws.key_from_seeds(self._config.privacy.seed, self._config.seed)
        with contextlib.suppress(FileNotFoundError):
            return read_key(folder)
        if has_checkpoint:
            raise RunError(f"cannot resume {folder}: {names.PRIVACY_KEY}, which has the key of its noise, is missing")
        write_key(folder, key := secrets.token_bytes(_draws.KEY_BYTES))
        return key

    def _log_guarantee(self, log: Logger) -> None:
        rounds, total = self._config.train.rounds, self._config.clients.total
        log.info(
            "epsilon will be %.4g at delta %g after round %d", self.accountant.epsilon(rounds), self._delta, rounds
        )
        if self._config.privacy.seed is not None:
            log.warning("privacy.seed is set, so whoever knows or guesses it can take the noise out again")
        if self._delta * total >= 1:
            log.warning("privacy.delta is %g, which allows exposing one of %d clients: lower it", self._delta, total)

    def choose_clients(self, count: int, candidates: Candidates) -> Iterable[int]:
        return _draws.poisson_sample(self._key, candidates.round, total=candidates.total, rate=self._rate)

    def add_noise(self, weights: Weights, buffers: BufferChanges, *, count: int, version: int) -> None:
        """Turns the sums of a round's `count` updates, which may be none, into noisy sums of a fixed weight."""
        strategy = self._strategy
        if strategy.weighting != "uniform" or strategy._total_weight != count or buffers.total_weight != count:
            raise ConfigError(
                f'the strategy {type(strategy).__name__} changed its weighting, but [privacy] needs "uniform"'
            )
        if strategy._sum is None or not count:
            strategy._sum = torch.zeros_like(weights.parameters)
        _draws.add_noise(strategy._sum, self._key, f"{version}/parameters", std=self._noise_std)
        for name, entry in self._buffers.noised.items():
            _draws.add_noise(buffers.sum[entry.place], self._key, f"{version}/buffers/{name}", std=self._noise_std)
        strategy._total_weight = buffers.total_weight = self._config.clients.per_round
        buffers.kept = []  # No median, whatever the strategy has set since the start.

    def keep_valid(self, buffers: Tensor) -> None:
        self._buffers.keep_valid(buffers, noise_std=self._noise_std / self._config.clients.per_round)

    def check_failures(self, round: int, *, reports: int, failed: int, last: str) -> None:
        """A client that fails adds nothing, like one that is not sampled. Only a run that never gets going fails."""
        self._reports, self._failures = self._reports + reports, self._failures + failed
        clients = self._config.clients
        has_many = self._failures >= max(clients.per_round, _LEAST_FAILURES) and self._reports < clients.min_reports
        if has_many or (round == self._config.train.rounds and self._failures and not self._reports):
            raise RunError(
                f"by round {round}, {self._failures} clients have failed and {self._reports} have reported, but "
                f"clients.min_reports is {clients.min_reports}" + (f". The last was {last}" if failed else "")
            )

    def refuse_stop(self, reason: str | None) -> None:
        if reason is not None:
            raise ConfigError(_refusals.stop_refusal(f"a callback stopped the run ({reason})"))

    def with_epsilon(self, metrics: Mapping[str, float], version: int) -> dict[str, float]:
        """A user's metric of that name gets `own_` before it."""
        epsilon = self.accountant.epsilon(version)
        own = {} if metrics.get("epsilon", epsilon) == epsilon else {"own_epsilon": metrics["epsilon"]}
        return {**metrics, **own, "epsilon": epsilon}

    def state_dict(self) -> dict[str, Any]:
        """Not the key."""
        return {"_reports": self._reports, "_failures": self._failures}
