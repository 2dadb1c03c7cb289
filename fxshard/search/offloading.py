"""Chooses as little to keep in host memory as fits, for given stage boundaries.

It starts with everything offloaded and recomputed. Each stage then takes back as much as it has room for:
first saved activations, then weights, then optimizer state. Last, it recomputes as little as it still can.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from fxshard.cost_model.arrays import Array
from fxshard.cost_model.estimate import TIE, Estimate
from fxshard.cost_model.keeping.offload import Offload
from fxshard.cost_model.parallel_config import ParallelConfig
from fxshard.cost_model.pipeline_model import PipelineModel
from fxshard.search import recomputation
from fxshard.search.bisection import least_counts


class _Kind(Enum):
    """What can be offloaded."""

    OPTIMIZER = auto()  # a trained weight's owner, with its gradient and state
    WEIGHTS = auto()  # any weight's owner, and its working copy too
    ACTIVATIONS = auto()  # what a block saves


# The orders in which the kinds are taken back. The later ones are for a host with too little memory for the
# first, under which a weight may be both there and on the device, and pinned memory may round up more.
_ORDERS = (
    (_Kind.ACTIVATIONS, _Kind.WEIGHTS, _Kind.OPTIMIZER),
    (_Kind.OPTIMIZER, _Kind.ACTIVATIONS, _Kind.WEIGHTS),
    (_Kind.OPTIMIZER, _Kind.WEIGHTS, _Kind.ACTIVATIONS),
)

# If a layout overflows and is this many times slower than the best, none that offloads more is tried.
_HOPELESS_SLOWDOWN = 1.05

# Among more offloaded weights or blocks than this, a single one matters too little to price each.
_MAX_TRIED_SINGLY = 32

_Choice = Mapping[_Kind, Sequence[Array]]  # each stage's weights or blocks, in the order of their going


def offload_to_fit(
    model: PipelineModel, config: ParallelConfig, first_reads: tuple[int, ...], max_seconds: float = math.inf
) -> Estimate | None:
    """Price these boundaries with only as much offloaded as it takes to fit.

    If the devices overflow whatever is offloaded, all is. If the host does, it gets the least that was found.
    It may give None where the step would take more than `max_seconds`.
    """
    trials = _Trials(model, config, first_reads, _HOPELESS_SLOWDOWN * max_seconds)
    everything = _rankings(model, first_reads)
    leanest = trials.estimate(everything)
    if leanest.utilisation > 1:
        return leanest
    layouts = []
    for order in _ORDERS:
        try:
            layouts.append(trials.least_in_order(everything, order))
        except _TooSlow:
            return None
        if layouts[-1].fits:
            break
    return min(layouts, key=lambda layout: layout.host_bytes)


class _TooSlow(Exception):
    """A layout was late although it offloaded too little."""


@dataclass(frozen=True)
class _Trials:
    """Prices choices for one set of boundaries, with all recomputed that may be."""

    model: PipelineModel
    config: ParallelConfig
    first_reads: tuple[int, ...]
    hopeless_s: float

    def estimate(self, choice: _Choice) -> Estimate:
        recomputed = recomputation.extremes(self.model, self.config)[-1]
        return self.model.estimate(self.config, self.first_reads, recomputed, _as_offload(choice))

    def least_in_order(self, choice: _Choice, order: Sequence[_Kind]) -> Estimate:
        """Return the layout that is left when each kind in turn has been taken back from one that fits."""
        trained = choice[_Kind.OPTIMIZER]
        for kind in order:
            choice = self._shortened(choice, kind)
        for kind in order:  # the last one of a prefix may free so much that its first ones can stay
            choice = self._shortened({**choice, kind: [ranking[::-1] for ranking in choice[kind]]}, kind)
        # A weight that is taken back may still leave its optimizer state on the host.
        owners = list(_as_offload(choice).owners)
        choice = {**choice, _Kind.OPTIMIZER: [ranking[np.isin(ranking, owners)] for ranking in trained]}
        for kind in _ORDERS[0]:
            choice = self._thinned(choice, kind)
        most = self.estimate(choice)
        fewest = recomputation.recompute_to_fit(
            self.model, self.config, self.first_reads, offload=most.offload
        )
        # An offloaded block sends more to the host if it is not recomputed.
        return fewest if fewest.host_bytes <= most.host_bytes * TIE else most

    def _thinned(self, choice: _Choice, kind: _Kind) -> _Choice:
        """Take back single items inside a kind's rankings, such as a weight that is fetched at the peak."""
        items = np.concatenate(choice[kind])
        if len(items) > _MAX_TRIED_SINGLY:
            return choice
        host_bytes = self.estimate(choice).host_bytes
        for item in items:
            lesser = {**choice, kind: [ranking[ranking != item] for ranking in choice[kind]]}
            layout = self.estimate(lesser)
            if layout.utilisation <= 1 and layout.host_bytes <= host_bytes:
                choice = lesser
        return choice

    def _shortened(self, choice: _Choice, kind: _Kind) -> _Choice:
        """Return the choice with the shortest prefixes of one kind's rankings that fit."""

        def with_prefixes(counts: Array) -> _Choice:
            return {**choice, kind: [ranking[:count] for ranking, count in zip(choice[kind], counts)]}

        def is_enough(counts: Array) -> Array:
            layout = self.estimate(with_prefixes(counts))
            fits = layout.stage_utilisation <= 1
            if not fits.any() and not layout.takes_at_most(self.hopeless_s):
                raise _TooSlow
            return fits

        upper = np.array([len(ranking) for ranking in choice[kind]])
        if not upper.any():
            return choice
        # Most kinds are needed not at all or whole, so those two are tried first.
        upper = np.where(is_enough(np.zeros_like(upper)), 0, upper)
        if not upper.any():
            return with_prefixes(upper)
        counts = least_counts(np.where(is_enough(np.maximum(upper - 1, 0)), 0, upper), upper, is_enough)
        # A stage may have counted on a tied weight that another one has since taken back.
        while self.config.pp > 1 and not (fits := is_enough(counts)).all():
            if (counts == upper)[~fits].all():
                return choice
            counts = least_counts(np.minimum(counts + ~fits, upper), np.where(fits, counts, upper), is_enough)
        return with_prefixes(counts)


def _as_offload(choice: _Choice) -> Offload:
    chosen = {kind: frozenset(np.concatenate(by_stage).tolist()) for kind, by_stage in choice.items()}
    weights = chosen[_Kind.WEIGHTS]
    return Offload(chosen[_Kind.OPTIMIZER] | weights, weights, chosen[_Kind.ACTIVATIONS])


def _rankings(model: PipelineModel, first_reads: tuple[int, ...]) -> _Choice:
    """Return all that each stage can offload.

    Blocks go in running order, since the first one's activations wait longest. Weights go from the smallest,
    which need the least room when they are fetched. Among equals the blocks take turns, so that each block's
    computation has an even share of the copies to hide.
    """
    graph, parameters = model.widest.graph, model.widest.parameters
    nbytes = parameters.weight_bytes.max(1)
    earlier_equals: Counter[tuple[int, float]] = Counter()
    turns = np.zeros(len(nbytes), int)
    for weight, position in zip(*parameters.uses.first_of_each_item()):
        turns[weight] = earlier_equals[graph.block[position], nbytes[weight]]
        earlier_equals[graph.block[position], nbytes[weight]] += 1
    ranked = np.lexsort((turns, nbytes))

    starts = graph.start_of_read[np.array(first_reads)]
    stage_of_use = np.searchsorted(starts, parameters.uses.position, "right") - 1
    weights = [
        ranked[np.isin(ranked, parameters.uses.item[stage_of_use == stage])] for stage in range(len(starts))
    ]
    blocks = [
        np.unique(of_stage) if len(of_stage) else np.array([0])
        for of_stage in model.blocks_by_stage(first_reads)
    ]
    return {
        _Kind.OPTIMIZER: [ranking[parameters.is_trained[ranking]] for ranking in weights],
        _Kind.WEIGHTS: weights,
        _Kind.ACTIVATIONS: [ranking if graph.has_backward else ranking[:0] for ranking in blocks],
    }
