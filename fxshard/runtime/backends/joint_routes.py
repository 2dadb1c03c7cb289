"""A context group's collectives for ranks that share a process. They take the routes of core/routes.py."""

from collections.abc import Callable, Sequence
from itertools import chain, islice

from torch import Tensor

from fxshard.core import context_collectives
from fxshard.core.ops.context import Context
from fxshard.core.reshards import CONTEXT_RESHARDS
from fxshard.core.routes import Route
from fxshard.runtime.backends.joint_collectives import Gradients, Joint

OfRank = Tensor | Sequence[Tensor]  # In attention a rank has a tensor for each of its blocks.


def _by_rank(tensors: Sequence[Tensor], counts: Sequence[Sequence[object]]) -> list[tuple[Tensor, ...]]:
    remaining = iter(tensors)
    return [tuple(islice(remaining, len(boxes))) for boxes in counts]


def _delivered(route: Route, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return what all ranks want, given all that they have. Those on one device share equal tensors."""
    by_sender, made, delivered = _by_rank(tensors, route.have), {}, []
    for receiver, (own, *_) in enumerate(by_sender):
        key = (own.device, route.want[receiver]) if route.sends else receiver
        if key not in made:
            parts = [route.parts(xs, sender, receiver) for sender, xs in enumerate(by_sender)]
            made[key] = route.assembled(receiver, own, parts)
        delivered += [x.detach() for x in made[key]]
    return delivered


class _AlongRoute(Joint):
    @staticmethod
    def forward(ctx: Context, route: Route, *tensors: Tensor) -> Sequence[Tensor]:
        ctx.route = route
        return Joint.remember(ctx, tuple(_delivered(route, tensors)))

    @staticmethod
    def backward(ctx: Context, *grads: Tensor | None) -> Gradients:
        if complete := Joint.complete(ctx, grads):
            return None, *_AlongRoute.apply(ctx.route.reversed(), *complete)
        return (None,) * len(ctx.needs_input_grad)


def _joint(collective: object, make_route: Callable[..., Route]) -> Callable[..., Sequence[OfRank]]:
    def along_route(by_rank: Sequence[OfRank], *settings: object) -> Sequence[OfRank]:
        route = make_route(len(by_rank), *settings)
        tensors = chain.from_iterable([x] if isinstance(x, Tensor) else x for x in by_rank)
        outputs = _AlongRoute.apply(route, *tensors)
        return _by_rank(outputs, route.want) if collective is context_collectives.scatter_queries else outputs

    return along_route


JOINT = {target: _joint(target, each.route) for target, each in CONTEXT_RESHARDS.items() if each.route}
