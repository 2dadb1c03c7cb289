"""What a user should know about sequence parallelism in the chosen layout."""

from collections.abc import Iterator

from torch.fx import Node

from fxshard.core.graph import info, op_name_for_users, operands
from fxshard.core.plan import Finding
from fxshard.core.reshards import RESHARDS, TENSOR_RESHARDS
from fxshard.core.sharding import PartialGrad, Replicate, SymbolicShard, sharding_of
from fxshard.cost_model.parallel_config import ParallelConfig
from fxshard.search.space import SearchSpace


def sequence_parallel_findings(space: SearchSpace, config: ParallelConfig) -> Iterator[Finding]:
    if not config.sequence_parallel:
        if config.request.pins.sequence_parallel:
            yield Finding("nothing-divided", "sequence_parallel divides nothing, since tp is 1.")
        return
    nodes = space.cost_model(config).graph.nodes
    if not any(isinstance(sharding_of(node), SymbolicShard) for node in nodes):
        yield Finding(
            "nothing-divided", "sequence_parallel divides nothing, since no sharded product gives a sequence."
        )
    first_module: dict[str, str] = {}
    for node in filter(_runs_whole_after_a_gather, nodes):
        first_module.setdefault(op_name_for_users(node.target), info(node).module or "the model")
    for name, module in first_module.items():
        yield Finding(
            "gathered-positions",
            f"{name}, as in {module}, can't run on a share of the positions: every GPU of a tensor group "
            "gathers them, and runs all of it.",
        )


def _runs_whole_after_a_gather(node: Node) -> bool:
    is_whole = isinstance(sharding_of(node), Replicate | PartialGrad)
    is_collective = any(node.target in on_axis for on_axis in RESHARDS.values())
    return is_whole and not is_collective and any(map(_is_gathered_shares, operands(node)))


def _is_gathered_shares(x: Node) -> bool:
    return x.target in TENSOR_RESHARDS and isinstance(sharding_of(operands(x)[0]), SymbolicShard)
