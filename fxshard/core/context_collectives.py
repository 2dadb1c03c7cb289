"""The collectives of a context group on torch.distributed. They are steps of core/reshards.py.

The group's ranks are replicas, whose gradients of the weights are summed. So of a tensor that all have
whole, each has only a summand of the gradient, and every backward pass is its collective's transpose. Only a
graph's results differ: every rank is given their whole gradient, as in a tensor group.

Each function takes a tensor, the arguments of its route, and the group. Emitted code calls them.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from fxshard.core import collectives, exchanges, routes
from fxshard.core.ops.context import Context
from fxshard.core.routes import Route

Group = ProcessGroup | None  # None is a group of one


@dataclass(frozen=True, repr=False)
class ContextGroup:
    """As an argument, this stands for the rank's context group."""

    cp: int

    def __repr__(self) -> str:
        return "context_group"


def _all_to_all(route: Route, xs: Sequence[Tensor], group: Group) -> list[Tensor]:
    """Return the tensors that this rank wants. What it has of them itself goes through no buffer."""
    own, like, ranks = 0 if group is None else group.rank(), xs[0], range(len(route.have))
    outgoing = [route.parts(xs, own, peer) for peer in ranks]
    by_sender, outgoing[own] = [outgoing[own] if peer == own else [] for peer in ranks], []
    if route.sends and group is not None:
        arriving = [
            [math.prod(route.shape(like, box)) for _, _, box in route.messages(peer, own) if peer != own]
            for peer in ranks
        ]
        received = exchanges.swap(like, outgoing, list(map(sum, arriving)), group)
        for peer, (flat, sizes) in enumerate(zip(received, arriving)):
            by_sender[peer] += flat.split(sizes) if sizes else ()
    return route.assembled(own, like, by_sender)


class _AlongRoute(torch.autograd.Function):
    """Saves an empty tensor, so that all ranks recompute a region this far, and before they send back."""

    @staticmethod
    def forward(ctx: Context, route: Route, group: Group, *xs: Tensor) -> tuple[Tensor, ...]:
        ctx.route, ctx.group = route, group
        ctx.save_for_backward(torch.empty(0, device="cpu"))
        return tuple(_all_to_all(route, xs, group))

    @staticmethod
    def backward(ctx: Context, *grads: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors
        return None, None, *_all_to_all(ctx.route.reversed(), grads, ctx.group)


def _along(
    make_route: Callable[..., Route], xs: Sequence[Tensor], group: Group, *settings: object
) -> tuple[Tensor, ...]:
    return _AlongRoute.apply(make_route(1 if group is None else group.size(), *settings), group, *xs)


def gather_positions(
    x: Tensor, dim: int, dim_sizes: Sequence[int], start: int, count: int, group: Group
) -> Tensor:
    """Return some or all positions of a divided tensor, whose `dim` is (outer, length, inner) when whole."""
    return _along(routes.gathering, [x], group, dim, dim_sizes, start, count)[0]


def gather_result(x: Tensor, dim: int, dim_sizes: Sequence[int], group: Group) -> Tensor:
    """Return all positions of a divided tensor, of which every rank will be given the whole gradient."""
    return _along(routes.gathering_result, [x], group, dim, dim_sizes)[0]


def shift_positions(x: Tensor, dim: int, length: int, start: int, count: int, group: Group) -> Tensor:
    """Return the rank's own positions of a slice. Only those at the ends of its run change hands."""
    return _along(routes.shifting, [x], group, dim, length, start, count)[0]


def sum_over_positions(x: Tensor, group: Group) -> Tensor:
    """Return the total of the ranks' sums over their own positions."""
    return _along(routes.summing, [x], group)[0]


def copy_to_context_group(x: Tensor, group: Group) -> Tensor:
    """Return a whole tensor, and give every rank the sum of its gradient's summands."""
    return _along(routes.summing_gradients, [x], group)[0]


def count_gradient_once(x: Tensor, cp_rank: int) -> Tensor:
    """Return a tensor of which every rank is given the whole gradient. Only the first passes that on."""
    return collectives.keep_first_gradient(x, cp_rank, None)


def scatter_queries(
    x: Tensor, groups: Sequence[int], length: int, is_causal: bool, group: Group
) -> tuple[Tensor, ...]:
    """Return the queries of each of the rank's blocks of attention."""
    return _along(routes.to_queries, [x], group, groups, length, is_causal)


def scatter_keys(x: Tensor, groups: Sequence[int], length: int, group: Group) -> Tensor:
    """Return all positions of the heads of keys, or of values, that the rank's blocks read."""
    return _along(routes.to_keys, [x], group, groups, length)[0]


def gather_heads(
    blocks: Sequence[Tensor], groups: Sequence[int], length: int, is_causal: bool, group: Group
) -> Tensor:
    """Return attention's result at the rank's own positions, given that of its blocks."""
    return _along(routes.from_queries, blocks, group, groups, length, is_causal)[0]
