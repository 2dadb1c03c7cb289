"""The costs of every run of consecutive segments of a graph, which is what a stage is.

Tables are [first segment, last segment, rank]. The search makes them for all places to cut; a chosen
plan's figures come from the same code, with its stages as the segments.
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from fxshard.cost_model.graph_arrays import Array, Profile, summed_at
from fxshard.cost_model.network import ring_share
from fxshard.cost_model.node_costs import Loads, alive


@dataclass(frozen=True, eq=False)
class Holdings:
    """The weights. Arrays of bytes are [weight, rank]."""

    uses: Array  # (weight, position) pairs
    nbytes: Array
    gradient: Array
    overlap: Array  # of the gradient that a tensor group sums, because several of its ranks hold it
    constants: int


@dataclass(frozen=True)
class Spans:
    weights: Array
    gradients: Array
    largest_gradient: Array
    overlap: Array
    synced: Array  # sent to sum gradients over replicas and over the stages that share a weight
    tied: Array  # the part of that for weights on several stages
    cache: Array
    kept: Array  # by one microbatch until its backward pass
    peak: Array  # of one microbatch's activations
    outputs: Array  # one microbatch's
    forward_s: Array
    backward_s: Array
    sent: Array
    received: Array
    received_back: Array  # the gradients of what it receives
    received_in_all: Array
    passed: Array
    passed_back: Array
    passed_in_all: Array

    def pick(self, index: Any) -> "Spans":
        return Spans(**{name: table[index] for name, table in vars(self).items()})


class Segments:
    def __init__(self, starts: Array, positions: int) -> None:
        self.starts, self.count = starts, len(starts)
        self.of = np.searchsorted(starts, np.arange(positions), "right") - 1
        self._ordered = np.triu(np.ones((self.count, self.count), bool))[..., None]

    def total(self, amounts: Array) -> Array:
        sums = np.add.reduceat(amounts, self.starts, 0)
        if not sums.any():
            return np.broadcast_to(0.0, (self.count, *sums.shape))
        upto = np.cumsum(sums, 0)
        return upto[None] - (upto - sums)[:, None]

    def highest(self, table: Array) -> Array:
        """The maximum of `table[i, s]` over the segments `s` of each run."""
        return np.maximum.accumulate(np.where(self._ordered, table, 0), 1)

    def firsts(self, pairs: Array) -> Array:
        """Of (item, position) pairs, each item's first in each segment, by item."""
        pairs = pairs[:, np.lexsort(pairs[::-1])]
        return pairs[:, np.unique(pairs[0] * self.count + self.of[pairs[1]], return_index=True)[1]]

    def using(self, pairs: Array, amounts: Array) -> Array:
        """The items that a run uses, each counted once."""
        item, position = self.firsts(pairs)
        last = self.of[position]
        first = np.where(np.diff(item, prepend=-1) == 0, np.roll(last, 1) + 1, 0)
        return self._boxes(first, last, last, amounts[item])

    def containing(self, first: Array, last: Array, amounts: Array) -> Array:
        """The items that are used from segment `first` to `last`, and so in the run alone."""
        return self._boxes(0 * first, first, last, amounts)

    def _boxes(self, low: Array, high: Array, end: Array, amounts: Array) -> Array:
        """Each amount, for the runs that start from `low` to `high` and end at `end` or later."""
        n = self.count
        if not amounts.any():
            return np.broadcast_to(0.0, (n, n, amounts.shape[1]))
        changes = summed_at(low * n + end, amounts, n * n + n) - summed_at(
            (high + 1) * n + end, amounts, n * n + n
        )
        return np.maximum(changes.reshape(n + 1, n, -1)[:-1].cumsum(0).cumsum(1), 0)


def _activations(profile: Profile, loads: Loads, segments: Segments, again: Array) -> tuple[Array, Array]:
    """Tables of the bytes kept for the backward pass, and of the peak. `again` marks recomputed nodes."""
    n, flags = len(profile.root), profile.flags
    here = np.arange(n)
    ends = np.where(flags["output"], n - 1, profile.last_use)
    dies = here.copy()
    np.maximum.at(dies, profile.root, ends)
    # Items are the nodes' memory, and then what each op keeps of its own.
    amounts = np.concatenate([loads.owned, loads.kept])
    inner = np.flatnonzero(loads.kept.any(1))
    keeps = np.concatenate([profile.keeps, [n + inner, inner]], 1)
    outputs = np.flatnonzero(flags["output"] & profile.trace.grad)
    holds = profile.holds[:, again[profile.holds[1]]]
    lasting = np.concatenate([keeps[:, ~again[keeps[1]]], holds, [profile.root[outputs], outputs]], 1)
    passing = keeps[:, again[keeps[1]] & ~np.isin(keeps[0], lasting[0])]
    passing = passing[:, np.unique(passing[0], return_index=True)[1]]
    # A tensor counts as alive until it counts as kept.
    item, position = np.concatenate([lasting, passing], 1)
    np.minimum.at(dies, item[item < n], position[item < n] - 1)
    transient = alive(here, dies, loads.owned)[:-1] + loads.forward_scratch
    if profile.trace.grad:
        learning = flags["learns"] & ((profile.root == here) | ~flags["stored"][profile.root])
        # A view's gradient takes the place of its source's, so only one of them is alive at a time.
        first = here + (profile.root != here)
        gradients = alive(first, np.maximum(profile.last_use, first - 1), loads.nbytes * learning[:, None])[
            :-1
        ]
        transient = np.maximum(transient, gradients + loads.backward_scratch)
        region_end = np.zeros(profile.region.max() + 2, int)
        np.maximum.at(region_end, profile.region, here)
        remade = summed_at(passing[1], amounts[passing[0]], n)
        transient += alive(here, np.where(again, region_end[profile.region], here), remade)[:-1]
    item, position = segments.firsts(lasting)
    added = summed_at(position, amounts[item], n)
    so_far = np.cumsum(added, 0)
    so_far -= (so_far - added)[segments.starts][segments.of]
    within = np.maximum.reduceat(so_far + transient, segments.starts, 0)
    kept = segments.using(lasting, amounts)
    before = np.concatenate([0 * kept[:, :1], kept[:, :-1]], 1)
    return kept, segments.highest(before + within[None])


@lru_cache(maxsize=16)
def _weight_tables(
    held: Holdings, starts: tuple[int, ...], positions: int, dp: int, rank: int | None
) -> dict[str, Array]:
    """These are the same for every size of microbatch, and whatever is recomputed."""
    segments, ranks = Segments(np.array(starts), positions), _columns(rank)
    gradient = held.gradient[:, ranks]
    weight, position = segments.firsts(held.uses)
    segment = segments.of[position]
    first, last = np.full(len(gradient), segments.count - 1), np.zeros(len(gradient), int)
    np.minimum.at(first, weight, segment)
    np.maximum.at(last, weight, segment)
    # Exact when the segments are the stages; while searching, a tied weight's holders are not known yet.
    holders = np.maximum(np.bincount(weight, minlength=len(gradient)), 1)[:, None]
    extra = gradient * (ring_share(dp * holders) - ring_share(dp))
    tied = np.maximum(segments.using(held.uses, extra) - segments.containing(first, last, extra), 0)
    largest = np.zeros((segments.count, gradient.shape[1]))
    np.maximum.at(largest, segment, gradient[weight])
    gradients = segments.using(held.uses, gradient)
    return {
        "weights": segments.using(held.uses, held.nbytes[:, ranks]) + held.constants,
        "gradients": gradients,
        "largest_gradient": segments.highest(largest[None]),
        "overlap": segments.using(held.uses, held.overlap[:, ranks]),
        "synced": gradients * ring_share(dp) + tied,
        "tied": tied,
    }


def _columns(rank: int | None) -> slice:
    return slice(None) if rank is None else slice(rank, rank + 1)


def spans_of(
    profile: Profile,
    loads: Loads,
    held: Holdings,
    starts: Array,
    recomputed: Array,
    dp: int,
    rank: int | None = None,
) -> Spans:
    """For one rank or for all. `starts` are the segments' first positions; `recomputed` flags blocks."""
    ranks, n = _columns(rank), len(profile.root)
    columns: Any = {name: v[:, ranks] for name, v in vars(loads).items() if isinstance(v, np.ndarray)}
    loads = replace(loads, **columns)
    segments, ends = Segments(starts, n), np.append(starts[1:], n)
    again = recomputed[profile.block] & (profile.region >= 0)
    kept, peak = _activations(profile, loads, segments, again)

    def at_start(amounts: Array) -> Array:
        return np.broadcast_to(amounts[starts][:, None], kept.shape)

    def at_end(amounts: Array) -> Array:
        return np.broadcast_to(amounts[ends][None], kept.shape)

    return Spans(
        **_weight_tables(held, tuple(starts), n, dp, rank),
        cache=segments.total(loads.cache),
        kept=kept,
        peak=peak,
        outputs=segments.total(loads.nbytes * profile.flags["output"][:, None]),
        forward_s=segments.total(loads.forward_s),
        backward_s=segments.total(loads.backward_s + loads.compute_s * again[:, None]),
        sent=segments.total(loads.sent),
        received=at_start(loads.crossing),
        received_back=at_start(loads.crossing_back),
        received_in_all=at_start(loads.passed_on),
        passed=at_end(loads.crossing),
        passed_back=at_end(loads.crossing_back),
        passed_in_all=at_end(loads.passed_on),
    )
