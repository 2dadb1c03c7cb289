"""What each node costs in a whole generation, from the prompt's graph priced at several sizes.

    prefill     a microbatch's rows, at the prompt's length
    decoding    all of a replica's rows, at length 1, for each token after the first
    cache       all of a replica's rows, at the last length

Of `m` chunks of a prompt, the last is priced. It has `1 / m` of the queries and all of the keys, so a node
takes `1 / m` of its time for the whole prompt. It takes at least its time for a prompt of the chunk's length,
since it reads all weights too. Chunks get no credit for memory, since some masks leave a prompt whole.
"""

import math
from dataclasses import replace

import numpy as np

from fxshard.core.graph import BATCH
from fxshard.cost_model.arrays import Array, masked
from fxshard.cost_model.call_sizes import with_decoder_length
from fxshard.cost_model.group_gpus import memory_rates
from fxshard.cost_model.host_time import Seconds, device_work
from fxshard.cost_model.like_nodes import LikeNodes
from fxshard.cost_model.node_costs import LikeCosts, like_costs
from fxshard.cost_model.parallel_config import ParallelConfig
from fxshard.frontend.workload import TracedWorkload

_CACHE_PASSES = 3  # for each token, the cache is read and written to append to it, and read by attention


def generation_costs(
    traced: TracedWorkload,
    like: LikeNodes,
    sizes: dict[str, int],
    runs_per_token: Array,
    config: ParallelConfig,
) -> LikeCosts:
    """Return the costs of a generation whose prefill has microbatches of these sizes.

    The prefill gives the first token. For each of the others, the nodes in `runs_per_token` run again. That
    mask is by position, and like nodes must agree in it.
    """
    workload, steps = config.workload, config.workload.new_tokens - 1
    graph, set_runs_per_token = like.graph, runs_per_token[like.first]

    def at_length(length: int) -> dict[str, int]:
        return with_decoder_length(traced, sizes, length) | {BATCH: config.replica_rows}

    prefill, decode = like_costs(like, sizes, config), like_costs(like, at_length(1), config)
    forward = prefill.times.forward
    if config.chunks > 1:
        short = like_costs(like, at_length(math.ceil(workload.seq / config.chunks)), config).times.forward
        forward = Seconds(*np.maximum(short, np.divide(forward, config.chunks)))

    row_share = config.microbatch_rows / config.replica_rows
    last_length = (workload.seq if traced.decoder_input == "input_ids" else 1) + workload.new_tokens
    cache_bytes = masked(graph.flags.is_cache, graph.amounts.result_bytes.at(at_length(last_length)))
    cache_s = _CACHE_PASSES * (prefill.cache_bytes / row_share + cache_bytes) / 2 / memory_rates(graph.gpus)
    appending = device_work(config, cache_s).at(like.set_of)
    decoding = decode.times.forward.scaled(runs_per_token).plus(appending).scaled(steps)

    def in_all_steps(nbytes: Array) -> Array:
        return steps * row_share * masked(set_runs_per_token, nbytes)

    return replace(
        prefill,
        times=prefill.times._replace(forward=forward, decode=decoding),
        allocated_bytes=np.maximum(
            prefill.allocated_bytes, masked(set_runs_per_token, decode.allocated_bytes)
        ),
        collective_bytes=prefill.collective_bytes + in_all_steps(decode.collective_bytes),
        traffic_bytes=prefill.result_bytes + in_all_steps(decode.result_bytes),
        forward_scratch_bytes=prefill.forward_scratch_bytes + cache_bytes,  # the copy that appends
        cache_bytes=cache_bytes,
    )
