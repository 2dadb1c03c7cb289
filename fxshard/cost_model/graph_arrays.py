"""A tensor group's graph as arrays, so that pricing it at other sizes or cuts takes no walk over it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.fx import Node

from fxshard.core import collectives, ops
from fxshard.core.cluster import Gpu
from fxshard.core.graph import (
    ResultRole,
    Trace,
    info,
    op_name,
    operands,
    requiring_grad,
    results,
    shape,
    value,
)
from fxshard.core.ranges import count, owned
from fxshard.core.sharding import Shard, Sharding, sharding_of, work_sharding
from fxshard.core.sizes import Size, Sizes, evaluate
from fxshard.cost_model.ops import LOOKUPS, Amount, flops, needs
from fxshard.passes.pipeline import (
    Boundaries,
    by_position,
    crosses_stages,
    find_blocks,
    find_boundaries,
    find_regions,
)

Array = NDArray[Any]


class Amounts:
    """Quantities at positions in the graph, each a product of sizes of which every rank has a share."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._shapes: dict[tuple[Size, ...], int] = {}
        self._cuts: dict[Any, int] = {None: 0}
        self._rows: list[tuple[int, int, int, float]] = []
        self._table: Array | None = None

    def add(self, position: int, amount: Amount, where: Sharding | None = None) -> None:
        sizes = self._shapes.setdefault(amount[0], len(self._shapes))
        share = (
            self._cuts.setdefault((where.n, where.ranges), len(self._cuts)) if isinstance(where, Shard) else 0
        )
        self._rows.append((position, sizes, share, amount[1]))

    def at(self, sizes: Sizes, positions: int) -> Array:
        """[position, rank]"""
        if self._table is None:
            self._table = np.array(self._rows, float).reshape(-1, 4)
        position, shapes, cuts = self._table[:, :3].T.astype(int)
        elements = np.array(
            [np.prod([max(float(evaluate(n, sizes)), 0) for n in each]) for each in self._shapes]
        )
        shares = np.array(
            [[count(r) / cut[0] for r in cut[1]] if cut else [1] * self._ranks for cut in self._cuts]
        )
        return summed_at(position, (elements[shapes] * self._table[:, 3])[:, None] * shares[cuts], positions)


def summed_at(index: Array, rows: Array, length: int) -> Array:
    """`rows` [n, rank] added up by `index`."""
    return np.stack([np.bincount(index, column, length) for column in rows.T], 1).astype(float)


@dataclass(frozen=True)
class Profile:
    """Arrays are by position in `gaps.nodes`; a pair of arrays lists (tensor, position) pairs."""

    trace: Trace
    ranks: int
    gaps: Boundaries
    blocks: Array  # of each anchor
    block: Array
    region: Array  # the run that is recomputed with its block, or -1
    root: Array  # the position of the node whose memory this one shares
    last_use: Array
    flags: dict[str, Array]
    edges: Array  # operands that are read in full
    keeps: Array  # memory kept for the backward pass
    holds: Array  # memory kept instead when the position's region is recomputed
    amounts: dict[str, Amounts]
    backward_products: Array  # how many products the backward pass makes for each of the forward's


_AMOUNTS = ("bytes", "product_s", "kept", "forward", "backward", "reduced", "gathered", "entered", "routed")
_FLAGS = ("stored", "travels", "learns", "runs", "lookup", "output", "state", "reduces", "gathers", "enters")


def profile_of(trace: Trace, ranks: int, trainable: set[str], gpu: Gpu) -> Profile:
    gaps = find_boundaries(trace, ranks)
    nodes, blocks = gaps.nodes, find_blocks(gaps)
    block = by_position(gaps, blocks)
    regions = find_regions(nodes, block) if trace.grad else {}
    learning = requiring_grad(trace.graph, lambda node: node.target in trainable) if trace.grad else set()
    position = {node: i for i, node in enumerate(nodes)}
    amounts = {name: Amounts(ranks) for name in _AMOUNTS}
    flags: dict[str, list[int]] = {name: [] for name in _FLAGS}
    root, last_use, products = list(range(len(nodes))), list(range(len(nodes))), [0.0] * len(nodes)
    edges, keeps, holds = [], [], []
    for i, node in enumerate(nodes):
        about, xs = info(node), node.all_input_nodes
        if about.value:
            amounts["bytes"].add(i, (about.value.shape, about.value.dtype.itemsize), sharding_of(node))
        for x in xs:
            last_use[position[x]] = i
        for name, is_so in (
            ("stored", about.stored),
            ("travels", crosses_stages(node)),
            ("learns", node in learning),
        ):
            if is_so:
                flags[name].append(i)
        if node in regions:
            holds += [(root[position[x]], i) for x in xs if regions.get(x) != regions[node]]
        if node.op != "call_function":
            continue
        if node.target is collectives.copy_to_tensor_group and node in learning:
            flags["enters"].append(i)
            amounts["entered"].add(i, (shape(node), value(node).dtype.itemsize))
        if about.alias:
            root[i] = root[position[xs[0]]]
            continue
        if node.target in collectives.TOGETHER:
            _add_collective(node, i, amounts, flags)
        else:
            flags["runs"].append(i)
            edges += [(position[x], i) for x in _read_in_full(node, i, amounts, flags)]
        work = _work(node)
        if arithmetic := flops(node):
            amounts["product_s"].add(i, (arithmetic[0], arithmetic[1] / _rate(gpu, value(node).dtype)), work)
            products[i] = _backward_products(node, learning)
        need = needs(node, learning, gpu.kind == "cuda")
        for name in ("forward", "kept", "backward") if node in learning else ("forward",):
            for amount in getattr(need, name):
                amounts[name].add(i, amount, work)
        keeps += [(root[position[x]], i) for x in need.keeps if node in learning]
    for x, role in zip(results(trace.graph), trace.roles):
        flags["state" if role is ResultRole.CACHE else "output"].append(
            root[position[x]] if role is ResultRole.CACHE else position[x]
        )

    def pairs(found: list[tuple[int, int]]) -> Array:
        return np.array(found, int).reshape(-1, 2).T

    marks = {
        name: np.bincount(np.array(found, int), minlength=len(nodes)) > 0 for name, found in flags.items()
    }
    region = np.array([regions.get(node, -1) for node in nodes])
    return Profile(
        trace, ranks, gaps, np.array(blocks, int), np.array(block), region, np.array(root),
        np.array(last_use), marks, pairs(edges), pairs(keeps), pairs(holds), amounts, np.array(products),
    )  # fmt: skip


def _work(node: Node) -> Sharding:
    if node.target is ops.class_statistics:
        return sharding_of(operands(node)[0])
    return work_sharding(node) or sharding_of(node)


def _rate(gpu: Gpu, dtype: torch.dtype) -> float:
    half = {torch.float16: gpu.fp16_flops_per_s, torch.bfloat16: gpu.bf16_flops_per_s}
    return half.get(dtype) or gpu.fp32_flops_per_s / (2 if dtype == torch.float64 else 1)


def _backward_products(node: Node, learning: set[Node]) -> float:
    if node not in learning:
        return 0
    if op_name(node.target) == "scaled_dot_product_attention":
        return 2.5  # the scores are made again
    return min(2, sum(x in learning for x in operands(node) if len(shape(x)) > 1))


def _read_in_full(node: Node, i: int, amounts: dict[str, Amounts], flags: dict[str, list[int]]) -> list[Node]:
    if op_name(node.target) in LOOKUPS:
        flags["lookup"].append(i)
        return []
    if node.target is ops.expert_linear:  # a token reads only its own experts
        _x, experts, weight = operands(node)
        each = (*shape(experts), *shape(weight)[1:]), value(weight).dtype.itemsize
        amounts["routed"].add(i, each, sharding_of(weight))
    return node.all_input_nodes


def _add_collective(node: Node, i: int, amounts: dict[str, Amounts], flags: dict[str, list[int]]) -> None:
    whole = shape(node), value(node).dtype.itemsize
    if node.target is collectives.all_reduce:
        flags["reduces"].append(i)
        amounts["reduced"].add(i, whole)
        return
    split: Any = sharding_of(operands(node)[0])
    flags["gathers"].append(i)
    amounts["gathered"].add(i, (whole[0], whole[1] * max(map(count, owned(split.ranges))) / split.n))
