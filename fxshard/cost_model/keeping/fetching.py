"""What it adds to one microbatch to fetch and decode weights, and to hand their gradients to their owners.

Weights come a bucket at a time, and the next bucket is on its way while one is computed with:

    forward    the bucket, the next one, and for a moment the buffer that a gathered bucket arrives in
    backward   the same in reverse, the bucket's gradients, and the buffer in which they are reduce-scattered

An encoded weight is decoded for each use. Autograd keeps none of this, so it all counts as scratch space.
A fetch takes the time that the bucket before it does not hide. Under torchrun a reduce-scatter runs beside
the next bucket's backward pass, and shares the link with the fetch that runs then.

Nothing here depends on the stage boundaries, so the last bucket of a stage is taken to fetch ahead too.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fxshard.core.keeping import buckets
from fxshard.cost_model.arrays import Array, masked, sum_by_index
from fxshard.cost_model.graph_arrays import GraphArrays
from fxshard.cost_model.group_gpus import memory_rates
from fxshard.cost_model.host_time import NodeTimes, Seconds, launched
from fxshard.cost_model.keeping.reads import WeightReads
from fxshard.cost_model.keeping.weights import KeptWeights
from fxshard.cost_model.node_costs import NodeCosts
from fxshard.cost_model.parallel_config import ParallelConfig

_PACKING_PASSES = 2  # to copy a shard out of a flat buffer, or a gradient into one, is a read and a write
_ACCUMULATION_PASSES = 3  # the host adds a new gradient to the old one
_LAUNCHES_PER_COPY = 2  # to slice a weight's part of a buffer, and to copy it


class Transfers(NamedTuple):
    """The bytes that fetching moves for one microbatch, by [position, tp_rank]."""

    sent_bytes: Array  # to the other replicas
    forward_upload_bytes: Array  # from the host
    backward_upload_bytes: Array
    download_bytes: Array  # of gradients


@dataclass(frozen=True, eq=False)
class Fetching:
    """The fetches of one graph. Unless they say otherwise, arrays are by the reads that are not plain."""

    config: ParallelConfig
    graph: GraphArrays
    kept: KeptWeights
    reads: WeightReads  # of which there is at least one
    is_recomputed: Array  # by position
    decoding_passes: Array  # by position, how often a generation runs it again after its prefill

    @staticmethod
    def of(
        config: ParallelConfig,
        graph: GraphArrays,
        kept: KeptWeights,
        reads: WeightReads,
        recomputed: Array,
        runs_per_token: Array | None = None,
    ) -> "Fetching | None":
        """Return the fetches, or None if the graph reads only plain weights."""
        is_kept = ~kept.is_plain[reads.weight]
        if not is_kept.any():
            return None
        selected = WeightReads(*(array[is_kept] for array in vars(reads).values()))
        passes = np.zeros(len(graph.nodes))
        if runs_per_token is not None:
            passes += runs_per_token * (config.workload.new_tokens - 1)
        return Fetching(config, graph, kept, selected, graph.recomputed_nodes(recomputed), passes)

    def added_to(self, costs: NodeCosts) -> NodeCosts:
        """Return the nodes' costs with the fetches' memory and time."""
        allocated_bytes = costs.allocated_bytes.copy()
        allocated_bytes[self.reads.result[self._is_fetched | self._is_encoded]] = 0  # no cast is saved
        backward_bytes = self._backward_bytes() if self.graph.has_backward else 0
        return replace(
            costs,
            allocated_bytes=allocated_bytes,
            forward_scratch_bytes=costs.forward_scratch_bytes + self._forward_bytes(),
            backward_scratch_bytes=costs.backward_scratch_bytes + backward_bytes,
            times=self.added_to_times(costs.times),
        )

    def added_to_times(self, times: NodeTimes) -> NodeTimes:
        """Return the nodes' times with the fetches'. A recomputed block hides more of the backward pass's."""
        once, again = np.ones(len(self._bucket)), self._is_needed_again
        forward = times.forward.plus(
            self._pass_seconds(once * self.graph.forward_passes(self.config), times.forward)
        )
        decode = times.decode
        if decode is not None:
            passes = self.decoding_passes[self.reads.last_use]
            decode = decode.plus(self._pass_seconds(passes, decode))
        if not self.graph.has_backward:
            return times._replace(forward=forward, decode=decode)
        backward = times.backward.plus(self._gradient_seconds()).plus(
            self._decoding_seconds(self.reads.is_saved)
        )
        recompute = times.recompute.plus(self._decoding_seconds(once))
        backward = backward.plus(self._packing_seconds(again))
        waiting_s = self._waiting_seconds(again, backward, ahead=-1)
        if self._overlaps:
            recompute = self._less_while_waiting(recompute, waiting_s)
        return NodeTimes(forward, backward.plus(self._waiting(waiting_s)), recompute, decode)

    def transfers(self) -> Transfers:
        """Return what one microbatch moves, with its share of a generation's later passes."""
        forward = (
            self.graph.forward_passes(self.config)
            + self.decoding_passes[self.reads.last_use, None] / self.config.microbatches
        )
        backward = self._is_needed_again[:, None]
        sent_bytes = self._gathered_bytes * (forward + backward) + self._scattered_bytes
        uploaded = self._uploaded_bytes
        by_read = sent_bytes, uploaded * forward, uploaded * backward, self._downloaded_bytes
        return Transfers(*map(self._at_reads, by_read))

    # What each read moves.

    @cached_property
    def _is_fetched(self) -> Array:
        return ~self.kept.is_resident[self.reads.weight]

    @cached_property
    def _is_encoded(self) -> Array:
        return self.kept.shards.is_encoded[self.reads.weight]

    @cached_property
    def _is_divided(self) -> Array:
        return self.kept.is_divided[self.reads.weight]

    @cached_property
    def _stored_bytes(self) -> Array:
        return self.kept.shards.weight_bytes[self.reads.weight]

    @cached_property
    def _gradient_bytes(self) -> Array:
        """Of the whole shard, in the owner's dtype."""
        return self.kept.shards.gradient_bytes[self.reads.weight]

    @cached_property
    def _fetched_bytes(self) -> Array:
        """An encoded shard comes as it is stored, and any other after its cast."""
        is_encoded = self._is_encoded[:, None]
        return masked(self._is_fetched, np.where(is_encoded, self._stored_bytes, self.reads.result_bytes))

    @cached_property
    def _gathered_share(self) -> Array:
        return self.kept.gathered_share(self.config.is_one_process)[self.reads.weight]

    @cached_property
    def _gathered_bytes(self) -> Array:
        return self._gathered_share * self._fetched_bytes

    @cached_property
    def _scattered_bytes(self) -> Array:
        return self._gathered_share * self._gradient_bytes

    @cached_property
    def _is_scattered_meanwhile(self) -> Array:
        """A mask of the reads whose reduce-scatter runs while the backward pass goes on."""
        return self._is_divided & ~self.kept.is_on_host[self.reads.weight] & (self._bucket > 0)

    @cached_property
    def _copied_bytes(self) -> Array:
        return self.kept.copied_bytes(self.config.is_one_process)[self.reads.weight]

    @cached_property
    def _uploaded_bytes(self) -> Array:
        return masked(self._is_fetched, self._copied_bytes)

    @cached_property
    def _downloaded_bytes(self) -> Array:
        return masked(np.asarray(self._gradient_bytes.any(1)), self._copied_bytes)

    # Buckets.

    @cached_property
    def _bucket(self) -> Array:
        blocks = self.graph.block[self.reads.position]
        return np.array(buckets(blocks.tolist(), self._stored_bytes.max(1).tolist()))

    @cached_property
    def _first_read(self) -> Array:
        """By bucket."""
        return np.flatnonzero(np.diff(self._bucket, prepend=-1))

    @cached_property
    def _starts(self) -> Array:
        """By bucket, the position at which it is waited for."""
        return self.reads.position[self._first_read]

    @cached_property
    def _is_needed_again(self) -> Array:
        """A mask of the reads whose bucket the backward pass fetches."""
        is_needed = self.reads.is_saved | self.is_recomputed[self.reads.last_use]
        return np.logical_or.reduceat(is_needed, self._first_read)[self._bucket]

    def _of_neighbour(self, by_bucket: Array, offset: int) -> Array:
        """Return for each read the entry of the bucket so many after its own, or else of the nearest."""
        return by_bucket[np.clip(self._bucket + offset, 0, len(by_bucket) - 1)]

    def _from_each_read_on(self, nbytes: Array) -> Array:
        """Return by position the rest of each read's bucket, which is all of it if a stage begins there."""
        before = np.cumsum(nbytes, 0) - nbytes
        through_bucket = np.cumsum(np.add.reduceat(nbytes, self._first_read), 0)
        return self._at_reads(through_bucket[self._bucket] - before)

    def _at_reads(self, by_read: Array) -> Array:
        return sum_by_index(self.reads.position, by_read, len(self.graph.nodes))

    def _alive(self, first: Array, last: Array, nbytes: Array) -> Array:
        """Return by position the bytes of the reads' tensors, each of which lives from `first` to `last`."""
        length = len(self.graph.nodes) + 1
        changes = sum_by_index(first, nbytes, length) - sum_by_index(last + 1, nbytes, length)
        return np.maximum(np.cumsum(changes, 0), 0)[:-1]

    # Memory. One process needs no flat buffers, but a budget holds under either executor.

    def _forward_bytes(self) -> Array:
        reads, requested = self.reads, self._of_neighbour(self._starts, -1)
        refreshed_bytes = masked(self._is_divided & ~self._is_fetched, self._stored_bytes)
        return (
            self._alive(requested, reads.last_use, self._fetched_bytes)
            + self._alive(requested, self._starts[self._bucket], refreshed_bytes)
            + self._from_each_read_on(masked(self._is_divided, self._fetched_bytes))
            + self._alive(reads.position, reads.last_use, masked(self._is_encoded, reads.result_bytes))
            + self._at_reads(reads.decoding_bytes)
        )

    def _backward_bytes(self) -> Array:
        """The pass runs from the last position to the first, so a tensor's life begins at its `last`."""
        reads, starts = self.reads, self._starts[self._bucket]
        needed = np.maximum.reduceat(self._first_needed(), self._first_read)
        requested = np.maximum(self._of_neighbour(needed, 1), needed[self._bucket])
        fetched_bytes = masked(self._is_needed_again, self._fetched_bytes)
        is_decoded = self._is_encoded & (reads.is_saved | self.is_recomputed[reads.last_use])

        # The graph's own costs have each gradient up to its read. It lasts until its bucket is complete.
        gradient_bytes = np.where(self._is_fetched[:, None], reads.result_bytes, self._gradient_bytes)
        gradient_bytes = masked(np.asarray(self._gradient_bytes.any(1)), gradient_bytes)
        piece_bytes = self.kept.owners.gradient_bytes[reads.weight]
        leaving_bytes = masked(self.kept.is_on_host[reads.weight], piece_bytes)
        # gloo receives each other replica's part in a tensor of its own.
        received_bytes = piece_bytes * (self.config.replicas - 1 if self.config.gpu.kind == "cpu" else 0)
        scattering_bytes = np.maximum(  # One reduce-scatter ends before the next begins.
            self._from_each_read_on(
                masked(self._is_divided, self._gradient_bytes + np.maximum(piece_bytes, received_bytes))
            ),
            self._alive(
                self._of_neighbour(self._starts, -1),
                starts - 1,
                masked(self._is_scattered_meanwhile, self._gradient_bytes + received_bytes),
            ),
        )
        return (
            self._alive(starts, requested, fetched_bytes)
            + self._alive(needed[self._bucket], needed[self._bucket], masked(self._is_divided, fetched_bytes))
            + self._alive(reads.position, reads.last_use, masked(is_decoded, reads.result_bytes))
            + self._alive(reads.last_use, reads.last_use, masked(is_decoded, reads.decoding_bytes))
            + self._alive(starts, reads.position - 1, gradient_bytes)
            + scattering_bytes
            + self._alive(self._of_neighbour(self._starts, -1), starts - 1, leaving_bytes)
        )

    def _first_needed(self) -> Array:
        """Return where the backward pass first needs each read: its last use, or its region's end."""
        region, last_use = self.graph.region, self.reads.last_use
        region_end = np.zeros(region.max() + 2, int)  # the last entry is that of NO_REGION
        np.maximum.at(region_end, region, self.graph.positions)
        return np.where(self.is_recomputed[last_use], region_end[region[last_use]], last_use)

    # Time. `passes` says how often each read is made.

    @property
    def _overlaps(self) -> bool:
        """Whether transfers run beside the kernels. On the CPU they take the same cores."""
        return self.config.gpu.kind == "cuda"

    @cached_property
    def _hides_scatter(self) -> Array:
        return self._is_scattered_meanwhile & (self._overlaps and not self.config.is_one_process)

    def _pass_seconds(self, passes: Array, computing: Seconds) -> Seconds:
        """Return what a forward pass gains, whose nodes take `computing`."""
        working = self._decoding_seconds(passes).plus(self._packing_seconds(passes))
        return working.plus(self._waiting(self._waiting_seconds(passes, computing.plus(working), ahead=1)))

    def _work(self, positions: Array, work_s: Array, launches: Array) -> Seconds:
        length = len(self.graph.nodes)
        by_position = sum_by_index(positions, work_s, length), np.bincount(positions, launches, length)
        return launched(self.config, *by_position)

    def _decoding_seconds(self, passes: Array) -> Seconds:
        """Decoding reads the codes and writes the result. It counts for the user, whose region it is in."""
        reads, passes = self.reads, passes * self._is_encoded
        # Where it goes by chunks, each of them is written and read once more.
        moved_bytes = self._stored_bytes + reads.result_bytes * np.where(reads.decoding_bytes > 0, 3, 1)
        work_s = passes[:, None] * moved_bytes / memory_rates(self.graph.gpus)
        return self._work(reads.last_use, work_s, passes)

    def _packing_seconds(self, passes: Array) -> Seconds:
        moved_bytes = _PACKING_PASSES * passes[:, None] * masked(self._is_divided, self._fetched_bytes)
        work_s = moved_bytes / memory_rates(self.graph.gpus)
        return self._work(self.reads.position, work_s, passes * self._is_fetched * self._copy_launches)

    @cached_property
    def _copy_launches(self) -> Array:
        """One process copies each replica's piece by itself."""
        pieces = self.config.replicas if self.config.is_one_process else 1
        return _LAUNCHES_PER_COPY * np.where(self._is_divided, pieces, 1)

    def _gradient_seconds(self) -> Seconds:
        """The copy to the host runs beside the next bucket, but the host then adds it before it goes on."""
        gpu = self.config.gpu
        packed_bytes = _PACKING_PASSES * masked(self._is_divided, self._gradient_bytes)
        work_s = (
            packed_bytes / memory_rates(self.graph.gpus)
            + self._among_replicas_seconds(masked(~self._hides_scatter, self._scattered_bytes))
            + _ACCUMULATION_PASSES * self._downloaded_bytes / gpu.host_memory_bytes_per_s
        )
        return self._work(self.reads.position, work_s, self._gradient_bytes.any(1) * self._copy_launches)

    def _among_replicas_seconds(self, nbytes: Array, passes: Array | int = 1) -> Array:
        """Return by read the time of one collective for each bucket, whose first read pays the latencies."""
        hops = np.zeros(len(nbytes))
        hops[self._first_read] = np.logical_or.reduceat(nbytes.any(1), self._first_read) * (
            self.config.replicas - 1
        )
        return np.reshape(passes, (-1, 1)) * self.config.links.replica_group.seconds(nbytes, hops[:, None])

    def _waiting_seconds(self, passes: Array, computing: Seconds, ahead: int) -> Array:
        """Return by bucket how long the device waits for the one that is `ahead` of it, or for itself.

        The first bucket of a pass has nothing to hide behind.
        """
        gpu = self.config.gpu
        fetch_s = self._among_replicas_seconds(self._gathered_bytes, passes)
        fetch_s = fetch_s + passes[:, None] * self._uploaded_bytes / gpu.host_link_bytes_per_s
        bucket_s = np.add.reduceat(fetch_s, self._first_read).max(1)
        if not self._overlaps:
            return bucket_s
        in_order_s, computing_s = bucket_s[::ahead], np.add.reduceat(computing.device, self._starts)[::ahead]
        link_s = np.append(in_order_s[1:], 0)
        if ahead < 0:
            scatter_s = self._among_replicas_seconds(masked(self._hides_scatter, self._scattered_bytes))
            link_s[1:] += np.add.reduceat(scatter_s, self._first_read).max(1)[:0:-1]
        waiting_s = np.maximum(link_s - computing_s, 0)
        waiting_s[0] += in_order_s[0]
        return waiting_s[::ahead]

    def _waiting(self, bucket_s: Array) -> Seconds:
        by_rank = np.repeat(bucket_s[None], self.graph.tp, 0).T
        return self._work(self._starts, by_rank, np.zeros(len(bucket_s)))

    def _less_while_waiting(self, recompute: Seconds, waiting_s: Array) -> Seconds:
        """Return recomputation's times without what it does while the device would wait for a fetch."""
        waiting_s = np.append(waiting_s[:-1], 0)  # the pass's first fetch comes before any recomputation
        bucket_s = np.add.reduceat(recompute.device, self._starts)
        left = np.maximum(bucket_s - waiting_s, 0) / np.where(bucket_s > 0, bucket_s, 1)
        by_position = np.repeat([1, *left], np.diff([0, *self._starts, len(self.graph.nodes)]))
        return Seconds(recompute.device * by_position, recompute.host)
