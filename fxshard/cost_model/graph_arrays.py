"""A tensor group's graph as arrays, so that pricing it at other sizes or boundaries takes no walk over it."""

from collections.abc import Collection
from dataclasses import dataclass, fields
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch.fx import Node

from fxshard.core import ops
from fxshard.core.cluster import Gpu, weakest
from fxshard.core.graph import (
    ResultRole,
    Trace,
    aten,
    info,
    op_name,
    operands,
    requiring_grad,
    results,
    shape,
    value,
)
from fxshard.core.positions import CP_RANK
from fxshard.core.ranges import count, owned
from fxshard.core.request import NO_CHUNKING, Chunking
from fxshard.core.reshards import TENSOR_RESHARDS, Sends
from fxshard.core.sharding import (
    REPLICATE,
    AnyShard,
    Replicate,
    Sharding,
    SymbolicShard,
    in_parts,
    sharding_of,
    work_sharding,
)
from fxshard.core.sizes import Sizes
from fxshard.cost_model.arrays import Array, Uses
from fxshard.cost_model.chunked_runs import ChunkArrays, anchor_of, chunk_arrays
from fxshard.cost_model.context_exchanges import ContextExchanges
from fxshard.cost_model.expert_layers import ExpertLayers, expert_layers
from fxshard.cost_model.group_gpus import GroupGpus
from fxshard.cost_model.parallel_config import ParallelConfig
from fxshard.cost_model.symbolic_amounts import SymbolicAmounts
from fxshard.passes.chunked_runs import ChunkedRun, find_runs, outside_losses
from fxshard.passes.microbatch.balancing import takes_totals
from fxshard.passes.op_table import LOOKUPS, Amount, Context, Products, launches, needs, products
from fxshard.passes.pipeline import (
    Boundaries,
    by_position,
    crosses_stages,
    find_blocks,
    find_boundaries,
    find_regions,
)
from fxshard.passes.propagate.positions import gathers_again

NO_REGION = -1
_FP64_SLOWDOWN = 2  # against float32


@dataclass(frozen=True)
class NodeAmounts:
    """What grows with the sizes of a call."""

    result_bytes: SymbolicAmounts
    matmul_s: SymbolicAmounts  # at the peak rate of the group's weakest GPU
    internal_saved_bytes: SymbolicAmounts  # saved for the backward pass, and no node's result
    forward_scratch_bytes: SymbolicAmounts
    backward_scratch_bytes: SymbolicAmounts
    all_gather_bytes: SymbolicAmounts  # of the longest shard, to which the others are padded
    gradient_all_reduce_bytes: SymbolicAmounts
    # An exchange is a collective of sequence parallelism. These are what a rank sends each other rank in it.
    exchange_bytes: SymbolicAmounts
    backward_exchange_bytes: SymbolicAmounts
    repeated_exchange_bytes: SymbolicAmounts  # of a gather that the backward pass makes again
    recomputed_exchange_bytes: SymbolicAmounts  # only if the node's region is recomputed
    regathered_bytes: SymbolicAmounts  # which are alive while the backward pass is at the node
    routed_weight_bytes: SymbolicAmounts  # of experts' weights, if every token were to read its own anew


class NodeLaunches(NamedTuple):
    """The counts of the op table's `Launches`, in one column. Views and collectives have none."""

    forward: SymbolicAmounts
    backward: SymbolicAmounts
    host_reads: SymbolicAmounts


@dataclass(frozen=True)
class NodeFlags:
    """Masks over the positions."""

    is_stored: Array  # it reads a weight, a cache entry or a constant
    crosses_stages: Array  # a later stage that needs it receives it, and does not make its own
    crosses_widths_whole: Array  # it is replicated, or in shares that are gathered for another width
    requires_grad: Array
    launches_kernel: Array
    is_view: Array  # a call that launches nothing
    is_lookup: Array  # it reads only as much of its table as it returns
    is_input: Array
    is_output: Array
    is_cache: Array  # its memory stays after the call, as a cache entry
    is_all_reduce: Array
    is_all_gather: Array
    is_exchange: Array
    all_reduces_gradient: Array
    only_first_rank_needs: Array  # no backward pass, collective or cache entry follows from it


@dataclass(frozen=True)
class GraphArrays:
    """All that the cost model knows of a graph. Arrays are by position, unless they say otherwise."""

    tp: int
    gpus: GroupGpus
    has_backward: bool
    takes_totals: bool  # of the whole batch, as a balancing loss does
    boundaries: Boundaries
    block_of_read: Array  # by index in `boundaries.reads`
    block: Array
    region: Array  # the run of nodes that is recomputed with its block, or NO_REGION
    storage: Array  # the position of the node that allocated its memory: its own, unless it is a view
    last_use: Array
    itemsize: Array
    backward_matmuls: Array  # how many matrix products the backward pass makes for each of the forward's
    matmul_speedup: Array  # of each of `gpus` over the weakest, by [position, tp_rank]
    flags: NodeFlags
    amounts: NodeAmounts
    launches: NodeLaunches
    repeats: SymbolicAmounts  # how often a node runs, in one column: once, unless it is in a folded loop
    outlives_its_turn: Array  # a mask of the results that a loop saves, or collects to be joined
    operands_read: Uses  # the operands that a node reads in full
    differentiated_matrices: Uses  # the operands of a matrix product whose gradients are products too
    gathered: Uses  # the shard that an all-gather takes
    saved: Uses  # the storages that a node saves for the backward pass
    region_inputs: Uses  # the storages that are saved in their place, if the node's region is recomputed
    experts: tuple[ExpertLayers, ...]
    exchanges: ContextExchanges | None  # if the graph is that of a rank in a context group
    chunks: ChunkArrays | None  # if the graph has chunked runs

    @property
    def nodes(self) -> tuple[Node, ...]:
        return self.boundaries.nodes

    @property
    def positions(self) -> Array:
        return np.arange(len(self.nodes))

    @cached_property
    def block_count(self) -> int:
        return int(self.block.max()) + 1

    @cached_property
    def start_of_read(self) -> Array:
        """For each read of a weight or a cache entry, the first position of a stage that begins with it."""
        return np.array(self.boundaries.starts or (0,))

    @cached_property
    def is_inside_experts(self) -> Array:
        """A mask of the reads before which a boundary would part the projections of a layer of experts."""
        is_inside = np.zeros(len(self.nodes), bool)
        for layers in self.experts:
            for first, last in zip(layers.first, layers.last):
                is_inside[first + 1 : last + 1] = True
        return is_inside[self.start_of_read]

    @cached_property
    def is_inside_chunks(self) -> Array:
        """A mask of the reads before which a boundary would part a chunked run."""
        is_inside = np.zeros(len(self.nodes), bool)
        if self.chunks:
            for position in np.flatnonzero(self.chunks.tables.is_inside[:, 0]):
                is_inside[position + 1 : self.last_use[position] + 1] = True
        return is_inside[self.start_of_read]

    def forward_passes(self, config: ParallelConfig) -> int:
        """Return how often each microbatch runs forward, which is twice if `needs_first_pass`."""
        in_turn = config.microbatches * (config.dp if config.is_one_process else 1)
        return 2 if self.takes_totals and in_turn > 1 else 1

    def recomputed_nodes(self, recomputed_blocks: Array) -> Array:
        """Return the mask over the positions that goes with a mask over the blocks."""
        return recomputed_blocks[self.block] & (self.region != NO_REGION)


def graph_arrays(
    trace: Trace, tp: int, trainable: Collection[str], gpus: GroupGpus, chunking: Chunking = NO_CHUNKING
) -> GraphArrays:
    """Return the arrays of a lowered trace, which has its collectives and a sharding on every node."""
    return _GraphWalk(trace, tp, trainable, gpus, chunking).run()


def unsharded_matmul_seconds(trace: Trace, trainable: Collection[str], sizes: Sizes, gpu: Gpu) -> float:
    """Return the time of a trace's matrix products, forward and backward, on one GPU at its peak rate."""
    context = Context(_nodes_requiring_grad(trace, trainable), gpu)
    seconds = SymbolicAmounts(positions=1, tp=1)
    for node in trace.graph.nodes:
        if node.op == "call_function" and (matmul := products(node, context)):
            dims, constant = _matmul_seconds(matmul, gpu)
            seconds.add(0, ((*dims, info(node).repeats), constant * (1 + matmul.backward)))
    return seconds.at(sizes).item()


class _GraphWalk:
    """Fills the arrays in one pass over the nodes."""

    def __init__(
        self, trace: Trace, tp: int, trainable: Collection[str], gpus: GroupGpus, chunking: Chunking
    ) -> None:
        self.trace, self.tp, self.gpus, self.gpu = trace, tp, gpus, weakest(gpus)
        self.boundaries = find_boundaries(trace, tp)
        nodes = self.boundaries.nodes
        self.block_of_read = find_blocks(self.boundaries)
        self.block = by_position(self.boundaries, self.block_of_read)
        self.runs = find_runs(nodes, chunking)
        self.regions = outside_losses(find_regions(nodes, self.block), self.runs) if trace.grad else {}
        self.requires_grad = _nodes_requiring_grad(trace, trainable)
        self.context = Context(self.requires_grad, self.gpu)
        self.position = {node: position for position, node in enumerate(nodes)}
        self.flags = NodeFlags(*(np.zeros(len(nodes), bool) for _ in fields(NodeFlags)))
        self.amounts = NodeAmounts(*(SymbolicAmounts(len(nodes), tp) for _ in fields(NodeAmounts)))
        self.storage = list(range(len(nodes)))
        self.last_use = list(range(len(nodes)))
        self.itemsize = np.ones(len(nodes))
        self.launches = NodeLaunches(*(SymbolicAmounts(len(nodes), tp=1) for _ in NodeLaunches._fields))
        self.repeats = SymbolicAmounts(len(nodes), tp=1)
        self.joined: list[int] = []
        self.backward_matmuls = np.zeros(len(nodes))
        self.matmul_speedup = np.ones((len(nodes), len(gpus)))
        self.differentiated_matrices: list[tuple[int, int]] = []
        self.gathered: list[tuple[int, int]] = []
        self.operands_read: list[tuple[int, int]] = []
        self.saved: list[tuple[int, int]] = []
        self.region_inputs: list[tuple[int, int]] = []

    def run(self) -> GraphArrays:
        for node, position in self.position.items():
            self._add_value(node, position)
            if node.op == "call_function":
                self._add_call(node, position)
        for run in self.runs:
            self._keep_inputs(run)
        for result, role in zip(results(self.trace.graph), self.trace.roles):
            if role is ResultRole.CACHE:
                self.flags.is_cache[self._storage_of(result)] = True
            else:
                self.flags.is_output[self.position[result]] = True
        self._save_shares_of_what_is_gathered_again()
        if self.gathered and not self.trace.grad:
            self._find_what_only_first_rank_needs()
        is_divided = CP_RANK in self.trace.estimated
        return GraphArrays(
            tp=self.tp,
            gpus=self.gpus,
            has_backward=self.trace.grad,
            takes_totals=takes_totals(self.trace),
            boundaries=self.boundaries,
            block_of_read=np.array(self.block_of_read, int),
            block=np.array(self.block),
            region=np.array([self.regions.get(node, NO_REGION) for node in self.position]),
            storage=np.array(self.storage, int),
            last_use=np.array(self.last_use),
            itemsize=self.itemsize,
            backward_matmuls=self.backward_matmuls,
            matmul_speedup=self.matmul_speedup,
            flags=self.flags,
            amounts=self.amounts,
            launches=self.launches,
            repeats=self.repeats,
            outlives_its_turn=np.isin(range(len(self.position)), [*self.joined, *dict(self.saved)]),
            operands_read=Uses.from_pairs(self.operands_read),
            differentiated_matrices=Uses.from_pairs(self.differentiated_matrices),
            gathered=Uses.from_pairs(self.gathered),
            saved=Uses.from_pairs(self.saved),
            region_inputs=Uses.from_pairs(self.region_inputs),
            experts=expert_layers(self.boundaries.nodes, self.tp),
            exchanges=ContextExchanges(self.boundaries.nodes, self.tp, self.context) if is_divided else None,
            chunks=chunk_arrays(self.runs, self.position, self.regions, self.tp, self.context),
        )

    def _keep_inputs(self, run: ChunkedRun) -> None:
        """A chunked run saves its inputs. A summed loss saves their gradients instead, which are as large."""
        anchor = self.position[anchor_of(run)]
        inputs = {x for node in run.nodes for x in node.all_input_nodes if x not in run.taken}
        for x in sorted(x for x in inputs if self.position[x] < anchor):
            if not run.reduction:
                self.last_use[self.position[x]] = max(self.last_use[self.position[x]], anchor)
            is_by_position = any(x is each.tensor for each in run.inputs)
            if run.last in self.requires_grad and (is_by_position or not run.is_summed):
                self.saved.append((self._storage_of(x), anchor))

    def _find_what_only_first_rank_needs(self) -> None:
        """The caller takes the first rank's results, so the others can leave out what leads only to those."""
        flags = self.flags
        needs_every_rank = flags.is_all_reduce | flags.is_all_gather | flags.is_exchange | flags.is_cache
        for node, position in reversed(self.position.items()):
            users = [self.position[user] for user in node.users if user in self.position]
            flags.only_first_rank_needs[position] = not flags.is_cache[position] and all(
                flags.only_first_rank_needs[user] and not needs_every_rank[user] for user in users
            )

    def _storage_of(self, node: Node) -> int:
        return self.storage[self.position[node]]

    def _add_value(self, node: Node, position: int) -> None:
        if info(node).value is not None:
            self.amounts.result_bytes.add(position, _result_bytes(node), sharding_of(node))
            self.itemsize[position] = value(node).dtype.itemsize
        self.flags.is_stored[position] = info(node).stored is not None
        self.repeats.add(position, ((info(node).repeats,), 1))
        self.flags.is_input[position] = node.op == "placeholder"
        self.flags.crosses_stages[position] = crosses_stages(node)
        self.flags.crosses_widths_whole[position] = isinstance(sharding_of(node), Replicate | SymbolicShard)
        self.flags.requires_grad[position] = node in self.requires_grad
        for operand in node.all_input_nodes:
            self.last_use[self.position[operand]] = position
            if node in self.regions and self.regions.get(operand) != self.regions[node]:
                self.region_inputs.append((self._storage_of(operand), position))

    def _add_call(self, node: Node, position: int) -> None:
        reshard = TENSOR_RESHARDS.get(node.target)
        if reshard and node in self.requires_grad:
            self._add_backward_collective(node, position, reshard.backward)
        if info(node).alias:
            self.flags.is_view[position] = True
            self.storage[position] = self._storage_of(node.all_input_nodes[0])
            return
        if reshard and reshard.forward is not Sends.NOTHING:
            self._add_forward_collective(node, position, reshard.forward)
        else:
            self._add_kernel(node, position)
        self._add_memory_needs(node, position)

    def _add_forward_collective(self, node: Node, position: int, sends: Sends) -> None:
        if sends is Sends.ALL_REDUCE:
            self.flags.is_all_reduce[position] = True
        elif sharding_of(node) == REPLICATE:
            self.flags.is_all_gather[position] = True
            self.gathered.append((self.position[operands(node)[0]], position))
            self.amounts.all_gather_bytes.add(position, _message_bytes(node))
        else:
            self.flags.is_exchange[position] = True
            self.amounts.exchange_bytes.add(position, _message_bytes(node))

    def _add_backward_collective(self, node: Node, position: int, sends: Sends) -> None:
        if sends is Sends.ALL_REDUCE:
            self.flags.all_reduces_gradient[position] = True
            self.amounts.gradient_all_reduce_bytes.add(position, _result_bytes(node))
        elif sends is not Sends.NOTHING:
            self.amounts.backward_exchange_bytes.add(position, _message_bytes(node))

    def _save_shares_of_what_is_gathered_again(self) -> None:
        """Have the nodes that would save a gathered tensor save its shares. See core/ops/regathering.py.

        The whole is then scratch space of the backward pass, up to the end of a region that may need it.
        """
        nodes = self.boundaries.nodes
        gathers = {self.position[node]: node for node in filter(gathers_again, nodes)}
        if not gathers:
            return
        region_ends = {region: self.position[node] for node, region in self.regions.items()}
        savers, region_users = (_users_among(gathers, uses) for uses in (self.saved, self.region_inputs))
        for item, gather in gathers.items():
            if savers[item]:
                self.amounts.repeated_exchange_bytes.add(item, _message_bytes(gather))
            elif region_users[item]:
                self.amounts.recomputed_exchange_bytes.add(min(region_users[item]), _message_bytes(gather))
            if needed_at := savers[item] + [
                region_ends[self.regions[nodes[at]]] for at in region_users[item]
            ]:
                for position in range(item + 1, max(needed_at) + 1):
                    self.amounts.regathered_bytes.add(position, _result_bytes(gather))
        shares = {item: self._storage_of(operands(gather)[0]) for item, gather in gathers.items()}
        self.saved, self.region_inputs = (
            [(shares.get(item, item), position) for item, position in uses]
            for uses in (self.saved, self.region_inputs)
        )

    def _add_kernel(self, node: Node, position: int) -> None:
        self.flags.launches_kernel[position] = True
        for counts, of_node in zip(self.launches, launches(node, self.context), strict=True):
            if of_node != 0:
                counts.add(position, ((of_node,), 1))
        if op_name(node.target) in LOOKUPS:
            self.flags.is_lookup[position] = True
        else:
            self.operands_read += [(self.position[operand], position) for operand in node.all_input_nodes]
        if node.target is aten.cat.default and info(node).repeats == 1:
            self.joined += map(self._storage_of, node.all_input_nodes)
        if node.target is ops.expert_linear:
            _tokens, chosen_experts, weight = operands(node)
            routed = (*shape(chosen_experts), *shape(weight)[1:]), value(weight).dtype.itemsize
            self.amounts.routed_weight_bytes.add(position, routed, sharding_of(weight))
        if matmul := products(node, self.context):
            self.amounts.matmul_s.add(position, _matmul_seconds(matmul, self.gpu), _sharding_of_work(node))
            self.backward_matmuls[position] = matmul.backward
            if len(self.gpus) > 1:
                rates = np.array([_peak_flops_per_s(gpu, matmul.dtype) for gpu in self.gpus])
                self.matmul_speedup[position] = rates / _peak_flops_per_s(self.gpu, matmul.dtype)
            matrices = _differentiated_matrices(node, self.requires_grad)
            self.differentiated_matrices += [(self.position[matrix], position) for matrix in matrices]

    def _add_memory_needs(self, node: Node, position: int) -> None:
        memory, sharding = needs(node, self.context), _sharding_of_work(node)
        for buffer in memory.forward:
            self.amounts.forward_scratch_bytes.add(
                position, buffer.amount, sharding if buffer.divided else None
            )
        if node not in self.requires_grad:
            return
        for buffer in memory.internal_saved:
            self.amounts.internal_saved_bytes.add(
                position, buffer.amount, sharding if buffer.divided else None
            )
        for buffer in memory.backward:
            self.amounts.backward_scratch_bytes.add(
                position, buffer.amount, sharding if buffer.divided else None
            )
        self.saved += [(self._storage_of(tensor), position) for tensor in memory.saved]


def _nodes_requiring_grad(trace: Trace, trainable: Collection[str]) -> set[Node]:
    return requiring_grad(trace.graph, lambda node: node.target in trainable) if trace.grad else set()


def _result_bytes(node: Node) -> Amount:
    return shape(node), value(node).dtype.itemsize


def _message_bytes(reshard: Node) -> Amount:
    """Return the most that one rank sends another in a reshard to or from shards."""
    dims, nbytes = _result_bytes(reshard)
    for side in sharding_of(operands(reshard)[0]), sharding_of(reshard):
        if isinstance(side, AnyShard):
            parts, by_rank = in_parts(side)
            nbytes = nbytes * max(map(count, owned(by_rank))) / parts
    return dims, nbytes


def _users_among(items: Collection[int], uses: list[tuple[int, int]]) -> dict[int, list[int]]:
    """Return the positions that use each of some items."""
    users: dict[int, list[int]] = {item: [] for item in items}
    for item, position in uses:
        if item in users:
            users[item].append(position)
    return users


def _sharding_of_work(node: Node) -> Sharding:
    """Return how the ranks divide a node's arithmetic and its scratch space."""
    if node.target is ops.class_statistics:
        return sharding_of(operands(node)[0])
    return work_sharding(node) or sharding_of(node)


def _matmul_seconds(matmul: Products, gpu: Gpu) -> Amount:
    dims, constant = matmul.flops
    return dims, constant / _peak_flops_per_s(gpu, matmul.dtype)


def _peak_flops_per_s(gpu: Gpu, dtype: torch.dtype) -> float:
    if dtype == torch.float16:
        return gpu.fp16_flops_per_s
    if dtype == torch.bfloat16 and gpu.bf16_flops_per_s:
        return gpu.bf16_flops_per_s
    if dtype == torch.float64:
        return gpu.fp32_flops_per_s / _FP64_SLOWDOWN
    return gpu.fp32_flops_per_s


def _differentiated_matrices(node: Node, requires_grad: set[Node]) -> list[Node]:
    return [operand for operand in operands(node) if operand in requires_grad and len(shape(operand)) > 1]
