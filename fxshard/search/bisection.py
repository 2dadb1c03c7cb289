"""Finds for every stage the least of something with which it fits. One estimate prices all stages at once."""

from collections.abc import Callable

import numpy as np

from fxshard.cost_model.arrays import Array


def least_counts(lower: Array, upper: Array, is_enough: Callable[[Array], Array]) -> Array:
    """Return each stage's least count from `lower` to `upper` that is enough, taking `upper` to be so."""
    while (is_open := lower < upper).any():
        middle = np.where(is_open, (lower + upper) // 2, upper)
        suffices = is_enough(middle)
        lower = np.where(is_open & ~suffices, middle + 1, lower)
        upper = np.where(suffices, middle, upper)
    return upper
