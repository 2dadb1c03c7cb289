"""What a user should know about the chosen layout."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import torch

from fxshard.core import collectives
from fxshard.core.choices import DEFAULT_GPUS_PER_NODE
from fxshard.core.graph import aten, info, op_name_for_users, operands
from fxshard.core.plan import Finding
from fxshard.core.request import Pins
from fxshard.core.sharding import Shard, sharding_of
from fxshard.core.sizes import evaluate
from fxshard.core.units import format_bytes, format_seconds
from fxshard.cost_model.call_sizes import microbatch_sizes, whole_batch_sizes
from fxshard.cost_model.estimate import Estimate
from fxshard.cost_model.graph_arrays import unsharded_matmul_seconds
from fxshard.cost_model.parallel_config import ParallelConfig
from fxshard.passes.chunks import position_coupling
from fxshard.passes.microbatch import BALANCING, REPEATED_TOWER
from fxshard.passes.op_table import rule_of
from fxshard.search.branch_and_bound import SearchResult, fastest
from fxshard.search.configs import divisors, spans_nodes
from fxshard.search.explain.comparison import with_gpus
from fxshard.search.explain.context import context_findings
from fxshard.search.explain.experts import expert_findings
from fxshard.search.explain.risks import loss_scale_advice
from fxshard.search.explain.schedule import schedule_findings
from fxshard.search.explain.sequence_parallel import sequence_parallel_findings
from fxshard.search.space import SearchSpace

_SHARDED_WITHOUT_A_RULE = (aten.reshape.default, aten.cross_entropy_loss.default)
_NOTABLE_REPLICATED_FRACTION = 0.25  # of all weights
_NOTABLE_TIED_FRACTION = 0.01  # of the fullest rank's peak
_NOTABLE_SPEEDUP = 1.1
_NOTABLE_LOOP_OPS = 50_000  # which take about a minute to trace and lower
_NEARLY_FULL_HOST = 0.9  # of its limit


def findings(space: SearchSpace, result: SearchResult, other_step_s: float) -> Iterator[Finding]:
    """Yield the findings. `other_step_s` is the layout's step time under the executor not asked for."""
    best, config = result.best, result.best.config
    is_divided = config.microbatches * config.dp > 1
    applies = {
        REPEATED_TOWER: is_divided,
        BALANCING[0]: space.cost_model(config).graph.forward_passes(config) > 1,
    }
    yield from (Finding(*note) for note in space.microbatch_trace.notes if applies.get(note[0], True))
    yield from _heads(space, config)
    yield from expert_findings(space, best)
    yield from _ops_without_a_rule(space, config)
    yield from context_findings(space, config)
    yield from sequence_parallel_findings(space, config)
    yield from schedule_findings(space, best)
    yield from _long_loops(space, config)
    yield from _replicated_weights(space, config)
    yield from _workload(space, config)
    yield from _quantised_weights(space, config)
    yield from _hardware(space, config)
    yield from _tied_weights(space, best)
    if best.fits:
        yield from _host_memory(best)
        yield from _executor(best, other_step_s)
        yield from _fewer_gpus(space, result)


def _heads(space: SearchSpace, config: ParallelConfig) -> Iterator[Finding]:
    sizes_by_attention = {
        (sharded.factor.size, sharded.factor.factor.size if sharded.factor.group else None): sharded.sizes
        for sharded in space.shards(config).factors
        if sharded.factor.kind == "heads"
    }
    for (heads, key_heads), sizes in sizes_by_attention.items():
        if len(set(sizes)) > 1:
            ranks_by_size = sorted(Counter(sizes).items(), reverse=True)
            spelled = ", ".join(f"{ranks} with {size}" for size, ranks in ranks_by_size)
            slowdown = max(sizes) * config.tp / heads - 1
            yield Finding(
                "uneven-heads",
                f"{heads} heads on {config.tp} GPUs: {spelled}. Attention takes {slowdown:.0%} longer than "
                "if every GPU had as many.",
            )
        if key_heads and any(size % (heads // key_heads) for size in sizes):
            yield Finding(
                "copied-key-heads",
                f"{key_heads} key heads serve {heads} query heads on {config.tp} GPUs, so some GPUs hold "
                "copies of one. The copies are budgeted, in the cache too, and their gradients are summed.",
            )


def _ops_without_a_rule(space: SearchSpace, config: ParallelConfig) -> Iterator[Finding]:
    calls = [node for node in space.traced.trace.graph.nodes if node.op == "call_function"]
    without_rule = {node.target for node in calls if not rule_of(node)}.difference(_SHARDED_WITHOUT_A_RULE)
    gathers = [
        node
        for node in space.cost_model(config).graph.nodes
        if node.target is collectives.all_gather and isinstance(sharding_of(operands(node)[0]), Shard)
    ]
    first_module: dict[str, str] = {}
    for gather in gathers:
        for user in gather.users:
            if user.target in without_rule:
                first_module.setdefault(op_name_for_users(user.target), info(user).module or "the model")
    for name, module in first_module.items():
        yield Finding(
            "no-rule", f"{name}, as in {module}, has no rule for splitting: it runs whole, after a gather."
        )


def _long_loops(space: SearchSpace, config: ParallelConfig) -> Iterator[Finding]:
    """Say if a real call is slow to trace. It unrolls the loops that the plan's own trace has folded."""
    trace = space.traced.trace
    calls = (node for node in trace.graph.nodes if node.op == "call_function")
    in_loops = [info(node) for node in calls if info(node).repeats != 1]
    if not in_loops:
        return
    sizes = microbatch_sizes(space.traced, trace, config)
    unrolled_ops = sum(evaluate(node_info.repeats, sizes) for node_info in in_loops)
    if unrolled_ops >= _NOTABLE_LOOP_OPS:
        yield Finding(
            "long-loops",
            f"The model loops over its positions, as in {in_loops[0].module or 'its forward'}, and a call "
            f"of this length unrolls that into {unrolled_ops:,} ops. They are traced again for each count "
            "of turns, which takes minutes or more and is not in the step's time. Pad batches to a few "
            "lengths, or use shorter ones.",
        )


def _replicated_weights(space: SearchSpace, config: ParallelConfig) -> Iterator[Finding]:
    nbytes = {name: weight.nbytes({}) for name, weight in space.traced.weights.items()}
    all_bytes = sum(nbytes.values())
    replicated_bytes = all_bytes - sum(nbytes[name] for name in space.shards(config).weights)
    if config.tp > 1 and replicated_bytes > _NOTABLE_REPLICATED_FRACTION * all_bytes:
        fraction = replicated_bytes / all_bytes
        yield Finding(
            "whole-weights", f"{fraction:.0%} of the weights are whole on every GPU of a tensor group."
        )


def _workload(space: SearchSpace, config: ParallelConfig) -> Iterator[Finding]:
    workload = config.workload
    if space.batch_coupling and workload.batch > 1:
        yield Finding(
            "coupled-rows",
            f"The batch is not divided (microbatches=1, dp=1), because {space.batch_coupling}.",
        )
    if workload.mode == "generate" and not space.batch_coupling:
        yield from _whole_prompt(space, config)
    if workload.mode == "train" and workload.optimizer == "adafactor" and config.tp > 1:
        yield Finding(
            "adafactor", "Adafactor's update of a sliced weight differs from that of the whole. Use tp=1."
        )
    if workload.mode == "train" and workload.optimizer == "adafactor" and config.zero >= 2:
        yield Finding(
            "adafactor",
            f"Under ZeRO-{config.zero} each replica updates a piece of a weight, and Adafactor's update of "
            "a piece differs from that of the whole. Use zero=1 or less.",
        )
    if workload.mode == "train" and workload.optimizer == "adafactor" and config.expert_parallel:
        yield Finding(
            "adafactor", "Adafactor's update of some of a layer's experts differs from that of all together."
        )
    if (pinned := config.request.pins.zero) and pinned >= 2 and config.zero != pinned:
        cause = "there is one replica" if config.replicas == 1 else "there are no gradients outside training"
        yield Finding("nothing-divided", f"zero={pinned} divides nothing, since {cause}.")


def _whole_prompt(space: SearchSpace, config: ParallelConfig) -> Iterator[Finding]:
    """Say why a prefill has fewer microbatches than were asked for."""
    if (pinned := config.request.pins.microbatches or 1) > config.microbatches:
        cause = position_coupling(space.traced.trace) or "there are too few of them"
        yield Finding(
            "whole-prompt",
            f"The prefill has microbatches={config.microbatches}, not {pinned}. A replica has no more rows, "
            f"and a prompt's positions can't be divided further, because {cause}.",
        )


def _quantised_weights(space: SearchSpace, config: ParallelConfig) -> Iterator[Finding]:
    if not (encodings := space.traced.encodings):
        return
    if kind := config.request.loading.quantize:
        message = f"{len(encodings):,} weights are rounded to {kind}, which changes the model's numbers."
    else:
        message = (
            f"{len(encodings):,} weights stay quantised as they were published. They are decoded before each "
            "use, so the numbers may differ from those of kernels that quantise the activations too."
        )
    if config.workload.mode == "train":
        message += " They are frozen: training changes only the others, such as adapters."
    yield Finding("quantised", message)


def _host_memory(best: Estimate) -> Iterator[Finding]:
    if best.host_utilisation > _NEARLY_FULL_HOST:
        yield Finding(
            "host-memory",
            f"Offloading takes {best.host_utilisation:.0%} of a node's host memory. The processes, data "
            "loaders and saving need some too, so leave room with a lower --host-memory.",
        )


def _hardware(space: SearchSpace, config: ParallelConfig) -> Iterator[Finding]:
    cluster = config.request.cluster
    if spans_nodes(cluster, config.degrees):
        yield Finding(
            "slow-link",
            f"A tensor group of {config.tp} spans nodes of {cluster.gpus_per_node}, so it is priced on "
            "the network. If these GPUs share a machine, say so with --gpus-per-node.",
        )
    elif cluster.gpus_per_node == DEFAULT_GPUS_PER_NODE < cluster.gpus < 2 * DEFAULT_GPUS_PER_NODE:
        yield Finding(
            "two-nodes",
            f"{cluster.gpus} GPUs are taken as nodes of {cluster.gpus_per_node} and "
            f"{cluster.gpus - cluster.gpus_per_node}, which limits tensor groups. If they share a machine, "
            f"pass --gpus-per-node {cluster.gpus}.",
        )
    dtypes = {weight.dtype for weight in space.traced.weights.values()}
    uses_bfloat16 = config.workload.autocast == "bfloat16" or torch.bfloat16 in dtypes
    if uses_bfloat16 and cluster.gpu.bf16_flops_per_s is None:
        option = "--autocast" if config.workload.autocast else "--dtype"
        message = f"{cluster.gpu.name} has no bfloat16 units; {option} float16 would be faster."
        if config.workload.mode == "train":
            message += f" Small gradients vanish in it. {loss_scale_advice(config.workload)}"
        yield Finding("no-bfloat16", message)


def _executor(best: Estimate, other_step_s: float) -> Iterator[Finding]:
    config = best.config
    if config.request.executor != "one-process" or best.step_s < _NOTABLE_SPEEDUP * other_step_s:
        return
    message = (
        f"torchrun would be faster, at {format_seconds(other_step_s)} a step against "
        f"{format_seconds(best.step_s)}, since each GPU then has its own process to launch its kernels: "
        f"torchrun --standalone --nproc-per-node {config.request.cluster.gpus} your_script.py"
    )
    yield Finding("torchrun-is-faster", message)


def _tied_weights(space: SearchSpace, best: Estimate) -> Iterator[Finding]:
    for name, reads in space.cost_model(best.config).parameters.reads.items():
        stages = len({bisect_right(best.first_reads, read) % best.config.pp for read in reads})
        nbytes = space.traced.weights[name].nbytes({})
        if stages > 1 and nbytes > _NOTABLE_TIED_FRACTION * best.peak_bytes.max():
            yield Finding(
                "tied-weights",
                f"{name} ({format_bytes(nbytes)}) is used on {stages} stages; each holds a copy.",
            )


def _fewer_gpus(space: SearchSpace, result: SearchResult) -> Iterator[Finding]:
    """Yield the least divisor of the GPU count that is as fast.

    Lowering a graph is slow, so it tries only equal stages, and under a pinned `tp` no other tensor group.
    """
    best, request = result.best, result.best.config.request
    if request.cluster.gpus == 1:
        return
    pins = request.pins
    cp = 1 if pins.cp == 1 else None
    unpinned = replace(
        request,
        pins=Pins(
            recompute=pins.recompute,
            idle=0,
            cp=cp,
            expert_parallel=pins.expert_parallel,
            sequence_parallel=pins.sequence_parallel,
            schedule=pins.schedule,
        ),
    )
    trace = space.microbatch_trace
    sizes = whole_batch_sizes(microbatch_sizes(space.traced, trace, best.config))
    matmul_s = unsharded_matmul_seconds(trace, space.traced.trainable, sizes, space.gpu)
    for gpus in divisors(request.cluster.gpus)[:-1]:
        if matmul_s / gpus > best.step_s:
            continue
        fewer, pinned = with_gpus(unpinned, gpus), best.config if request.pins.tp else None
        if solved := fastest(space, fewer, equal_widths=True, groups_of=pinned, max_seconds=best.step_s):
            times = f"{format_seconds(solved.step_s)} a step against {format_seconds(best.step_s)}"
            yield Finding(
                "fewer-gpus", f"Fewer GPUs would be as fast: with --gpus {gpus} it fits, at {times}."
            )
            return
