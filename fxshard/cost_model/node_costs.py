"""What each node costs each rank for one microbatch: seconds, bytes sent and bytes alive."""

from dataclasses import dataclass, replace

import numpy as np

from fxshard.core.cluster import MATMUL_EFFICIENCY, Cluster, Gpu
from fxshard.core.sizes import Sizes
from fxshard.cost_model.graph_arrays import Array, Profile, summed_at
from fxshard.cost_model.network import link_among, ring_share


@dataclass(frozen=True)
class Loads:
    """Arrays are [position, rank]. What crosses a cut is at the position that follows it."""

    nbytes: Array  # of each node's result
    owned: Array  # of the memory that a node allocates, for activations alone
    kept: Array
    forward_scratch: Array
    backward_scratch: Array
    forward_s: Array
    backward_s: Array
    compute_s: Array  # the forward pass without its collectives
    sent: Array  # by collectives
    crossing: Array
    crossing_back: Array
    passed_on: Array  # `crossing`, over all passes
    cache: Array
    passes: int = 1  # through the pipeline


def alive(first: Array, last: Array, nbytes: Array) -> Array:
    """Bytes at each position, of tensors that each live from `first` to `last`."""
    length = len(nbytes) + 2
    changes = summed_at(first, nbytes, length) - summed_at(last + 1, nbytes, length)
    return np.maximum(np.cumsum(changes, 0), 0)[:-1]


def _op_seconds(gpu: Gpu, product_s: Array, moved: Array, runs: Array) -> Array:
    """Arithmetic and memory traffic add up, which is what makes a small matrix inefficient."""
    busy = product_s / (MATMUL_EFFICIENCY if gpu.kind == "cuda" else 1) + moved / gpu.memory_bytes_per_s
    # A GPU works while the host launches the next op; a CPU does one after the other.
    return runs * (np.maximum(busy, gpu.launch_s) if gpu.kind == "cuda" else busy + gpu.launch_s)


def loads_of(profile: Profile, sizes: Sizes, cluster: Cluster) -> Loads:
    n, ranks, gpu = len(profile.root), profile.ranks, cluster.gpu
    at = {name: amounts.at(sizes, n) for name, amounts in profile.amounts.items()}
    flag = {name: marks[:, None] for name, marks in profile.flags.items()}
    nbytes, here = at["bytes"], np.arange(n)
    source, reader = profile.edges
    read = np.minimum(nbytes[source], nbytes[profile.root[source]])  # a broadcast is read once
    read = np.where(at["routed"][reader] > 0, np.minimum(read, at["routed"][reader]), read)
    moved = nbytes * (1 + flag["lookup"]) + summed_at(reader, read, n) + 2 * at["forward"]
    compute_s = _op_seconds(gpu, at["product_s"], moved, flag["runs"])
    products = profile.backward_products[:, None]
    backward_s = 2 * _op_seconds(gpu, at["product_s"] * products / 2, moved, flag["runs"] & flag["learns"])
    # A weight's gradient is made, and then added to the one that it has.
    backward_s += _op_seconds(gpu, 0 * nbytes, 3 * nbytes, flag["stored"] & flag["learns"])
    link, share = link_among(cluster, ranks, 1), ring_share(ranks)
    sent = at["reduced"] * share + at["gathered"] * (ranks - 1)
    hops = (2 * flag["reduces"] + flag["gathers"]) * (ranks - 1)
    forward_s = compute_s + link.seconds(sent, hops) + (hops > 0) * gpu.launch_s
    backward_s += link.seconds(at["entered"] * share, 2 * (ranks - 1) * flag["enters"])
    crossing = alive(here + 1, profile.last_use, nbytes * flag["travels"])

    def slowest(seconds: Array) -> Array:  # the others wait for it at the next collective
        return np.broadcast_to(seconds.max(1, keepdims=True), seconds.shape)

    return Loads(
        nbytes=nbytes,
        owned=nbytes * ((profile.root == here)[:, None] & ~flag["stored"] & ~flag["state"]),
        kept=at["kept"],
        forward_scratch=at["forward"],
        backward_scratch=at["backward"] + at["entered"],
        forward_s=slowest(forward_s),
        backward_s=slowest(backward_s),
        compute_s=slowest(compute_s),
        sent=sent + at["entered"] * share,
        crossing=crossing,
        crossing_back=alive(here + 1, profile.last_use, nbytes * (flag["travels"] & flag["learns"])),
        passed_on=crossing,
        cache=nbytes * flag["state"],
    )


def generating(
    profile: Profile, prefill: Loads, step: Loads, final: Loads, decodes: Array, tokens: int, gpu: Gpu
) -> Loads:
    """A whole generation, from the graph priced for the prompt, for one token and for the final length."""
    again = decodes[:, None] * (tokens - 1)
    # Each step copies the cache to append to it, and reads it once more.
    cache_s = 3 * (prefill.cache + final.cache) / 2 / gpu.memory_bytes_per_s
    here = np.arange(len(decodes))
    crossing = alive(here + 1, profile.last_use, step.nbytes * (profile.flags["travels"] & decodes)[:, None])
    return replace(
        prefill,
        forward_s=prefill.forward_s + again * step.forward_s + (tokens - 1) * cache_s,
        sent=prefill.sent + again * step.sent,
        passed_on=prefill.crossing + (tokens - 1) * crossing,
        forward_scratch=prefill.forward_scratch + final.cache,
        cache=final.cache,
        passes=tokens,
    )
