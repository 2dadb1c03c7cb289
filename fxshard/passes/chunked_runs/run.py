"""A chunked run, and the length of its chunks."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch.fx import Node

from fxshard.core import ops
from fxshard.core.graph import ancestors, aten, named, nominal_elements, shape, value
from fxshard.core.sizes import Size, Sizes, evaluate, product
from fxshard.passes.microbatch.losses import NO_REDUCTION
from fxshard.passes.op_table import has_products

# Of a chunk's widest tensor. Smaller chunks would be bound by their launches, and larger ones gain no speed.
LEAST_ELEMENTS, MOST_ELEMENTS = 1 << 22, 1 << 28
_FULL_SPEED_LENGTH = 512  # from about here on, a GPU takes longer to multiply by a matrix than to read it

Moves = tuple[Node, ...]  # ops that pick or reorder positions, in running order


class Input(NamedTuple):
    """A tensor that a run takes by position, and what the run would do to its positions."""

    tensor: Node
    moves: Moves


class Reduction(NamedTuple):
    """The arguments of a cross-entropy that say how the losses of its labels become its result."""

    labels: Node
    class_weights: Node | None
    kind: int
    ignore_index: int

    @staticmethod
    def of(loss: Node) -> "Reduction":
        if loss.target is ops.cross_entropy_of:
            _, labels, kind, ignore_index, _ = loss.args
            assert isinstance(labels, Node) and isinstance(kind, int) and isinstance(ignore_index, int)
            return Reduction(labels, None, kind, ignore_index)
        args = named(loss)
        return Reduction(args["target"], args["weight"], args["reduction"], args["ignore_index"])


@dataclass(frozen=True, eq=False)
class ChunkedRun:
    """Nodes that treat each position by itself. Only the last has users outside the run.

    A position is an index of all dims but the last, which has its features.
    """

    # For each node in running order, the operands that it takes by position.
    taken: dict[Node, dict[Node, Moves]]
    moving: frozenset[Node]  # the nodes that only pick, reorder or regroup positions
    reduction: Reduction | None  # if the run ends in a cross-entropy
    trainable: frozenset[str] = frozenset()  # of the model's weights

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        return tuple(self.taken)

    @property
    def last(self) -> Node:
        return self.nodes[-1]

    @cached_property
    def products(self) -> list[Node]:
        return [node for node in self.nodes if has_products(node)]

    @cached_property
    def inputs(self) -> list[Input]:
        pairs = (pair for taken in self.taken.values() for pair in taken.items())
        return list(dict.fromkeys(Input(x, moves) for x, moves in pairs if x not in self.taken))

    def is_labels(self, x: Node) -> bool:
        return self.reduction is not None and x is self.reduction.labels

    @property
    def position_sizes(self) -> tuple[Size, ...]:
        """The dims that count the positions."""
        return shape(self.reduction.labels) if self.reduction else shape(self.last)[:-1]

    @cached_property
    def widest(self) -> int:
        return max(shape(node)[-1] for node in self.products)

    @cached_property
    def _input_width(self) -> int:
        return max(shape(x)[-1] for node in self.products for x in self.taken[node] if x not in self.taken)

    @cached_property
    def _trained_width(self) -> int:
        """The elements of the matrices that are trained, for each of the widest features."""
        matrices = {x for node in self.products for x in node.all_input_nodes if x not in self.taken[node]}
        trained = (x for x in matrices if any(_reads(each, self.trainable) for each in ancestors([x])))
        return min(sum(nominal_elements(shape(x)) for x in trained) // self.widest, self._input_width)

    @cached_property
    def chunk_length(self) -> int:
        """The positions of a chunk.

        Each chunk adds to the weights' gradients, which takes as long as the products of some hundred
        positions. With twice as many positions as the trained matrices are wide, a chunk hides that, and its
        own memory is of the order of theirs.
        """
        wanted = min(max(2 * self._trained_width, _FULL_SPEED_LENGTH), 2 * self._input_width)
        return max(min(wanted, MOST_ELEMENTS // self.widest), LEAST_ELEMENTS // self.widest, 1)

    @property
    def most_whole(self) -> int:
        """The most positions that run at once. Chunks would free less than their sums of gradients take.

        A position has about three floats for each of the widest features, and the sums `_trained_width`.
        """
        return self.chunk_length + self._trained_width // 3

    def is_long(self, sizes: Sizes) -> bool:
        return evaluate(product(self.position_sizes), sizes) > self.most_whole

    @cached_property
    def is_summed(self) -> bool:
        """Whether the run is a loss whose gradients can be made in its forward pass, and scaled later.

        In float16 they can't, since only the loss's scale keeps them within its range.
        """
        if self.reduction is None or any(value(node).dtype is torch.float16 for node in self.nodes):
            return False
        return self.reduction.kind != NO_REDUCTION or _is_only_summed(self.last)


def _reads(node: Node, weights: frozenset[str]) -> bool:
    return node.op == "get_attr" and node.target in weights


def _is_only_summed(x: Node) -> bool:
    """Return whether all elements of a tensor get the same gradient."""
    if len(x.users) != 1:
        return False
    (user,) = x.users
    if user.target in (aten.to.dtype, aten.reshape.default):
        return _is_only_summed(user)
    sums = aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim
    return user.target in sums and not shape(user)
