"""The state of sharding propagation: the graph that is being built, and what became of each traced node."""

from collections.abc import Mapping, Sequence

from torch.fx import Node

from fxshard.core.graph import TAKE_A_SHAPE, info, substitute
from fxshard.core.sharding import LOCAL_SHAPE, PerRank, Shard, Sharding
from fxshard.passes.reshard import Resharder
from fxshard.passes.sections import Section


class ShardedBuilder(Resharder):
    """Builds the graph of a tensor group from a trace, one node after another."""

    def __init__(self, section: Section, grad: bool) -> None:
        super().__init__(section.tp, grad)
        self.copies: dict[Node, Node] = {}  # by the traced node
        self.enter(section)

    def enter(self, section: Section) -> None:
        """Go on with the nodes of a section."""
        self.set_width(section.tp)
        self.stored = section.stored  # the shardings of weights and cache entries
        self.own_nodes = frozenset(section.nodes)  # as they were traced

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
