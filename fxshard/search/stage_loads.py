"""What a stage would cost at the least, read by read, in the form in which the quick filters take it."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from fxshard.cost_model.arrays import Array
from fxshard.cost_model.parallel_config import ParallelConfig

Sums = Sequence[float]  # before each read, and after the last

ROUNDING = 1 + 1e-6  # of differences between sums
_ENDLESS_BYTES = 1e30  # finite, since a price may be 0


def sums(by_read: Array) -> Sums:
    """Return a view, whose items are plain numbers. NumPy's own are several times slower one by one."""
    before = np.zeros(len(by_read) + 1)
    by_read.cumsum(out=before[1:])
    return cast(Sums, before.data)


class Cheapest(NamedTuple):
    """If each block has a choice, a run of reads costs at least `to_stop[stop] - to_first[first]`."""

    to_first: Sums
    to_stop: Sums

    @staticmethod
    def of(by_choice: Array, block_of_read: Array) -> "Cheapest":
        """Take costs by [choice, read]. In a block that a run has only part of, each read may choose."""
        by_read = by_choice.min(0)
        starts = np.flatnonzero(np.diff(block_of_read, prepend=-1))
        surplus = np.add.reduceat(by_choice, starts, 1).min(0) - np.add.reduceat(by_read, starts)
        at_first_read, at_last_read = np.zeros((2, len(by_read)))
        at_first_read[starts] = at_last_read[np.append(starts[1:], len(by_read)) - 1] = surplus
        return Cheapest(sums(by_read + at_first_read), sums(by_read + at_last_read))


class Narrowest(NamedTuple):
    """By read, the fewest bytes that cross any boundary up to the one before it, and from that one on."""

    up_to: Array
    onward: Array

    @staticmethod
    def of(crossing_bytes: Array) -> "Narrowest":
        """Take the bytes before each read but the first."""
        onward = np.minimum.accumulate(crossing_bytes[::-1])[::-1]
        return Narrowest(np.append(0, np.minimum.accumulate(crossing_bytes)), np.append(0, onward))

    def around_stages(self, pp: int) -> Array:
        """Return the least that each stage has at both of its ends, since every stage has a read."""
        boundaries, reads = np.arange(1, pp), len(self.up_to)
        earliest, latest = np.minimum(boundaries, reads - 1), np.maximum(reads - pp + boundaries, 0)
        nbytes = np.zeros(pp + 1)
        nbytes[1:-1] = np.maximum(self.onward[earliest], self.up_to[latest])
        return np.asarray(nbytes[:-1] + nbytes[1:])


class Activations(NamedTuple):
    """What a row saves for its backward pass, and what it takes to save less."""

    saved_bytes: Cheapest
    price: float  # in seconds for each byte
    priced_s: Cheapest  # the time of both passes, and the price of the saved bytes
    row_s: Array  # by read, the time of both passes with the least recomputed
    narrowest: Narrowest


class StageLoad(NamedTuple):
    """The least that one kind of stage would have by read, as the mean of its ranks."""

    forward_s: Array  # of a microbatch
    backward_s: Array
    once_s: Array
    lasting_bytes: Array
    activations: Activations | None
    early_sum_s: Array | None = None  # besides `once_s`; the last backward pass hides as much as it lasts


def room_by_stage(config: ParallelConfig) -> Array:
    """Return what the roomiest rank of each stage has for tensors. With offloading any bytes may fit."""
    cluster, limits_bytes = config.request.cluster, config.limits_bytes
    if config.offloads_to_fit or config.request.offload == "full":
        return np.full(config.pp, _ENDLESS_BYTES)
    communicators = (np.array(config.widths) > 1).astype(int) + (config.pp > 1) + (config.replicas > 1)
    gpus = cluster.profiles or (cluster.gpu,)
    overhead_bytes = np.min([gpu.overhead_bytes + communicators * gpu.communicator_bytes for gpu in gpus], 0)
    return np.asarray(limits_bytes.max(1, where=np.isfinite(limits_bytes), initial=0) - overhead_bytes)
