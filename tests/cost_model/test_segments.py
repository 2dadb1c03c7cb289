"""The tables over runs of segments, against a loop over every run."""

import itertools

import numpy as np
import pytest

from fxshard.cost_model.arrays import Uses, live_bytes
from fxshard.cost_model.segments import Segments


@pytest.mark.parametrize("seed", range(10))
def test_tables(seed):
    rng, positions, items = np.random.default_rng(seed), 20, 6
    starts = np.union1d([0], rng.integers(0, positions, 5))
    segments, stops = Segments(starts, positions), [*starts[1:], positions]
    by_position, by_item = rng.integers(0, 99, (positions + 1, 2)), rng.integers(0, 99, (items, 2))
    uses = Uses(rng.integers(0, items, 12), rng.integers(0, positions, 12))
    first_use, last_use = np.sort(rng.integers(0, len(starts), (2, items)), 0)
    table = rng.integers(0, 99, (len(starts), len(starts), 2))
    for first, last in itertools.combinations_with_replacement(range(len(starts)), 2):
        start, stop = starts[first], stops[last]
        used = np.unique(uses.item[(start <= uses.position) & (uses.position < stop)])
        contained = (first <= first_use) & (last_use <= last)
        for got, want in [
            (segments.total(by_position[:-1]), by_position[start:stop].sum(0)),
            (segments.at_start(by_position), by_position[start]),
            (segments.at_stop(by_position), by_position[stop]),
            (segments.maximum(table), table[first, first : last + 1].max(0)),
            (segments.total_used(uses, by_item), by_item[used].sum(0)),
            (segments.total_contained(first_use, last_use, by_item), by_item[contained].sum(0)),
        ]:
            assert got[first, last].tolist() == want.tolist()


def test_live_bytes():
    alive = live_bytes(np.array([0, 1, 2]), np.array([2, 1, 3]), np.array([[1], [10], [100]]))
    assert alive.ravel().tolist() == [1, 11, 101, 100]
