"""The state of sharding propagation: the graph that is being built, and what became of each traced node."""

from collections.abc import Mapping, Sequence

from torch.fx import Node

from fxshard.core.graph import TAKE_A_SHAPE, info, substitute
from fxshard.core.sharding import LOCAL_SHAPE, PerRank, Shard, Sharding
from fxshard.passes.reshard import Resharder


class ShardedBuilder(Resharder):
    """Builds the graph of a tensor group from a trace, one node after another."""

    def __init__(self, tp: int, grad: bool, stored: Mapping[str, Sharding]) -> None:
        super().__init__(tp, grad)
        self.stored = stored  # the shardings of weights and cache entries
        self.copies: dict[Node, Node] = {}  # by the traced node

    def copy(
        self,
        node: Node,
        inputs: Sequence[Node],
        sharding: Sharding,
        changed_args: Mapping[int, PerRank] | None = None,
    ) -> Node:
        """Add a traced node's op with other operands, and with this sharding of its result."""
        remaining = iter(inputs)
        args = substitute(node.args, lambda _: next(remaining))
        if isinstance(sharding, Shard) and node.target in TAKE_A_SHAPE:
            changed_args = {1: LOCAL_SHAPE}
        if changed_args:
            args = tuple(changed_args.get(position, arg) for position, arg in enumerate(args))
        return self.add(node.target, args, info(node), sharding, **node.kwargs)
