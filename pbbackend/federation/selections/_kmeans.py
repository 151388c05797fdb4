"""FLSim's kmeans server: clients are clustered by their profiles, and each round draws evenly from the clusters."""

import numpy as np
from numpy.typing import NDArray

from pbbackend.federation import Candidates
from pbbackend.federation.selections._profiles import ByProfile, squared_distances

_TRIES = 10
_MOST_ITERATIONS = 300


class KMeans(ByProfile, pure=True):
    """There is a cluster for each class, or for data without classes one for each client of a round."""

    def choose_clients(self, count: int, candidates: Candidates) -> list[int]:
        rng = candidates.rng
        if (profiles := self.take_profiles()) is not None:
            squares, k = squared_distances(profiles).numpy(), candidates.outputs if candidates.outputs > 1 else count
            self.clusters = min((_cluster(squares, k, rng) for _ in range(_TRIES)), key=lambda each: each[0])[1]
        turns = np.zeros(candidates.total)  # One client from every cluster, then a second, and so on.
        for cluster in np.unique(self.clusters):
            members = rng.permutation(np.flatnonzero(self.clusters == cluster))
            turns[members] = np.arange(len(members))
        return candidates.best(count, -turns)


def _cluster(squares: NDArray[np.float64], k: int, rng: np.random.Generator) -> tuple[float, NDArray[np.intp]]:
    """Lloyd's algorithm from a k-means++ start. Returns the sum of squares, and each client's cluster.

    It needs only the squared distances between clients, which are far fewer numbers than their profiles.
    """
    centres = [int(rng.integers(len(squares)))]
    while len(centres) < k and (nearest := squares[centres].min(axis=0)).any():
        centres.append(rng.choice(len(squares), p=nearest / nearest.sum()))
    clusters = squares[centres].argmin(axis=0)
    for _ in range(_MOST_ITERATIONS):
        members = [np.flatnonzero(clusters == cluster) for cluster in np.unique(clusters)]
        to_means = np.array([squares[each].mean(axis=0) - squares[np.ix_(each, each)].mean() / 2 for each in members])
        before, clusters = clusters, to_means.argmin(axis=0)
        if np.array_equal(before, clusters):
            break
    return float(to_means.min(axis=0).sum()), clusters
