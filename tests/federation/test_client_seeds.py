"""Generators that are made for many clients at once are numpy's own."""

import numpy as np
import pytest

from pbbackend._util import client_seeds, seeds


@pytest.mark.parametrize("count", [0, 1, 15, 16, 500])
def test_each_client_draws_as_it_would_alone(count):
    clients = np.random.default_rng(count).choice(1 << 40, count).tolist()
    together = list(client_seeds.generators(7, "speed", 3, clients))
    alone = [np.random.default_rng(seeds.derive(7, "speed", 3, client)) for client in clients]
    assert [each.normal(size=3).tolist() for each in together] == [each.normal(size=3).tolist() for each in alone]


def test_seeds_of_one_word_and_of_two_are_spread_as_numpy_spreads_them():
    numbers = [0, 1, (1 << 32) - 1, 1 << 32, (1 << 63) - 1]
    expected = [np.random.SeedSequence(number).generate_state(4, np.uint64).tolist() for number in numbers]
    assert client_seeds._spread(np.array(numbers, np.uint64)).tolist() == expected
