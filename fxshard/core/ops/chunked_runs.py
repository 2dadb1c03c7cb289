"""Runs layers that treat each position by itself on one chunk of positions at a time.

Nothing that the layers make outlives its chunk, so the backward pass runs each chunk again. A loss that is
summed is spared that. Its gradient is one number `g` for all positions, so for any input `x`

    d (g * sum(losses)) / dx = g * sum over the chunks of d sum(the chunk's losses) / dx

and the forward pass makes the sum on the right, which the backward pass only multiplies by `g`.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxshard.core.ops.context import Context
from fxshard.core.ops.rows import label_weight

# It takes each rank's `by_position` and `whole` in turn, and returns a result for each rank.
Layers = Callable[..., Sequence[Tensor]]
Gradients = list[Tensor | None]

_CAST_AT_ONCE = 1 << 20  # elements. For an op on two dtypes, the CPU copies the narrower operand.


class Share(NamedTuple):
    """One rank's arguments of `in_chunks`."""

    shape: Sequence[int]  # of its result, whose elements are in the order of the positions
    dtype: torch.dtype
    by_position: Sequence[Tensor]  # the first dim of each counts the positions
    whole: Sequence[Any]


def in_chunks(
    layers: Layers,
    chunk_length: int,
    most_whole: int,
    is_summed: bool,
    shape: Sequence[int],
    dtype: torch.dtype,
    by_position: Sequence[Tensor],
    whole: Sequence[Any],
) -> Tensor:
    """Return the result of `layers(*by_position, *whole)`. Up to `most_whole` positions run at once.

    With `is_summed`, the caller promises that all elements of the result get the same gradient.
    """
    share = Share(shape, dtype, by_position, whole)
    return together_in_chunks(layers, chunk_length, most_whole, is_summed, [share])[0]


def together_in_chunks(
    layers: Layers, chunk_length: int, most_whole: int, is_summed: bool, shares: Sequence[Share]
) -> Sequence[Tensor]:
    """This is `in_chunks` for several ranks in one process, whose layers may have collectives."""
    inputs = [x for share in shares for x in (*share.by_position, *share.whole)]
    if max(len(share.by_position[0]) for share in shares) <= most_whole:
        return [result.reshape(share.shape) for result, share in zip(layers(*inputs), shares)]
    loop = _Loop.of(layers, chunk_length, shares)
    if is_summed and torch.is_grad_enabled():
        return _GradientsMadeEarly.apply(loop, *inputs)
    results = _RunAgain.apply(loop, *inputs)
    # The inputs are saved by now. So the recomputation of a region that ends here stops before this line.
    with torch.no_grad():
        for chunk in loop.chunks:
            loop.write(results, chunk, layers(*loop.inputs_of(inputs, chunk)))
    return results


def reduce_losses(
    losses: Tensor, target: Tensor, weight: Tensor | None, is_mean: bool, ignore_index: int
) -> Tensor:
    """Return a cross-entropy's sum or its mean, from the loss of each label."""
    total = losses.sum(dtype=_dtype_of_sums(losses))
    return (total / label_weight(target, weight, ignore_index) if is_mean else total).to(losses.dtype)


def _dtype_of_sums(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


class _Result(NamedTuple):
    """What is known of a rank's result before it is computed."""

    shape: Sequence[int]
    dtype: torch.dtype
    device: torch.device
    positions: int

    def by_position(self, x: Tensor) -> Tensor:
        return x.reshape(self.positions, x.numel() // max(self.positions, 1))


@dataclass(frozen=True)
class _Loop:
    """The chunks of one call. It holds no tensor, so that autograd's hooks decide what is kept."""

    layers: Layers
    chunks: list[slice]
    results: list[_Result]  # by rank
    ranks: list[int]  # by input
    is_by_position: list[bool]

    @staticmethod
    def of(layers: Layers, chunk_length: int, shares: Sequence[Share]) -> "_Loop":
        results, ranks, is_by_position = [], [], []
        for rank, (shape, dtype, by_position, whole) in enumerate(shares):
            results.append(_Result(shape, dtype, by_position[0].device, len(by_position[0])))
            ranks += [rank] * (len(by_position) + len(whole))
            is_by_position += [True] * len(by_position) + [False] * len(whole)
        starts = range(0, max(result.positions for result in results), chunk_length)
        chunks = [slice(start, start + chunk_length) for start in starts]
        return _Loop(layers, chunks, results, ranks, is_by_position)

    def new_results(self) -> tuple[Tensor, ...]:
        return tuple(torch.empty(each.shape, dtype=each.dtype, device=each.device) for each in self.results)

    def inputs_of(self, inputs: Sequence[Any], chunk: slice) -> list[Any]:
        return [x[chunk] if is_cut else x for x, is_cut in zip(inputs, self.is_by_position)]

    def write(self, results: Sequence[Tensor], chunk: slice, parts: Sequence[Tensor]) -> None:
        for result, form, part in zip(results, self.results, parts):
            destination = form.by_position(result.detach())[chunk]
            destination.copy_(part.detach().reshape(destination.shape))

    def gradients(
        self,
        inputs: Sequence[Any],
        is_wanted: Sequence[bool],
        of_results: Callable[[slice, Sequence[Tensor]], Sequence[Tensor]],
    ) -> Gradients:
        """Run each chunk forward and backward. `of_results` gives the gradients of a chunk's results."""
        wanted = [index for index, flag in enumerate(is_wanted) if flag]
        totals: Gradients = [None] * len(inputs)

        def add_chunk(chunk: slice) -> None:
            leaves = self.inputs_of(inputs, chunk)
            for index, x in enumerate(leaves):
                if isinstance(x, Tensor):
                    leaves[index] = x.detach().requires_grad_(is_wanted[index])
            with self._recording():
                parts = self.layers(*leaves)
            made = _differentiate(parts, of_results(chunk, parts), [leaves[index] for index in wanted])
            for index, gradient in zip(wanted, made):
                if gradient is not None:
                    totals[index] = self._added(totals[index], gradient, inputs[index], index, chunk)

        for chunk in self.chunks:
            add_chunk(chunk)
        return [None if total is None else total.to(x.dtype) for total, x in zip(totals, inputs)]

    def _added(self, total: Tensor | None, gradient: Tensor, x: Tensor, index: int, chunk: slice) -> Tensor:
        """A weight's gradients are added up in float32, or the later chunks' would be rounded away."""
        if self.is_by_position[index]:
            total = torch.empty_like(x) if total is None else total
            total[chunk] = gradient
            return total
        if total is None:  # A gradient may be a view, or be that of another input too.
            return gradient.to(_dtype_of_sums(x), copy=True)
        if gradient.dtype == total.dtype or total.device.type != "cpu" or not total.dim():
            return total.add_(gradient)
        rows = max(_CAST_AT_ONCE * len(total) // max(total.numel(), 1), 1)
        for destination, source in zip(total.split(rows), gradient.split(rows)):
            destination.add_(source)
        return total

    def differentiable_gradients(
        self, inputs: Sequence[Any], is_wanted: Sequence[bool], of_results: Sequence[Tensor]
    ) -> Gradients:
        """Return gradients that have a graph, for a second derivative. That holds all positions anyway."""
        with self._recording():
            # Views tell apart the inputs that are one tensor, or of which one was made from another.
            views = [x.view_as(x) if flag else x for x, flag in zip(inputs, is_wanted)]
            results = self.layers(*views)
            sources = [x for x, flag in zip(views, is_wanted) if flag]
            made = iter(_differentiate(results, of_results, sources, create_graph=True))
        return [next(made) if flag else None for flag in is_wanted]

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        """Record a graph that is used at once, so that nothing is offloaded or fetched again for it."""
        with contextlib.ExitStack() as modes:
            modes.enter_context(torch.enable_grad())
            modes.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, _unchanged))
            for kind in {result.device.type for result in self.results}:
                if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                    modes.enter_context(torch.autocast(kind, enabled=False))  # The layers have their casts.
            yield


def _unchanged(x: Tensor) -> Tensor:
    return x


def _differentiate(
    results: Sequence[Tensor],
    gradients: Sequence[Tensor],
    inputs: Sequence[Tensor],
    create_graph: bool = False,
) -> Sequence[Tensor | None]:
    pairs = [(x, gradient.reshape(x.shape)) for x, gradient in zip(results, gradients) if x.requires_grad]
    if not pairs:
        return [None] * len(inputs)
    outputs, of_outputs = zip(*pairs)
    return torch.autograd.grad(outputs, inputs, of_outputs, create_graph=create_graph, allow_unused=True)


class _RunAgain(torch.autograd.Function):
    """Saves the inputs, and returns results that are yet to be filled."""

    @staticmethod
    def forward(ctx: Context, loop: _Loop, *inputs: Any) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.loop, ctx.numbers = loop, [None if isinstance(x, Tensor) else x for x in inputs]
        ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in inputs))
        return loop.new_results()

    @staticmethod
    def backward(ctx: Context, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        loop, is_wanted = ctx.loop, ctx.needs_input_grad[1:]
        if all(grad is None for grad in grads):
            return (None,) * len(ctx.needs_input_grad)
        inputs = [number if x is None else x for x, number in zip(ctx.saved_tensors, ctx.numbers)]
        by_position = [
            form.by_position(
                torch.zeros(form.shape, dtype=form.dtype, device=form.device) if grad is None else grad
            )
            for form, grad in zip(loop.results, grads)
        ]
        if torch.is_grad_enabled():
            return None, *loop.differentiable_gradients(inputs, is_wanted, by_position)
        return None, *loop.gradients(inputs, is_wanted, lambda chunk, _: [x[chunk] for x in by_position])


class _GradientsMadeEarly(torch.autograd.Function):
    """Saves the gradients of the results' sum, and none of the inputs."""

    @staticmethod
    def forward(ctx: Context, loop: _Loop, *inputs: Any) -> tuple[Tensor, ...]:
        results = loop.new_results()

        def keep(chunk: slice, parts: Sequence[Tensor]) -> list[Tensor]:
            loop.write(results, chunk, parts)
            return [torch.ones_like(part) for part in parts]

        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*loop.gradients(inputs, ctx.needs_input_grad[1:], keep))
        ctx.ranks, ctx.has_loss = loop.ranks, [result.any() for result in results]
        return results

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Context, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if all(grad is None for grad in grads):
            return (None,) * len(ctx.needs_input_grad)
        scales = list(map(_scale, grads, ctx.has_loss))
        made = zip(ctx.saved_tensors, ctx.ranks)
        return None, *(None if x is None else _times(x, scales[rank]) for x, rank in made)


def _scale(grad: Tensor | None, has_loss: Tensor) -> Tensor:
    """Return the gradient that all positions have. A mean over no labels makes it infinite, to no effect."""
    if grad is None or grad.numel() == 0:
        return has_loss.new_zeros(1, dtype=torch.float32)
    scale = grad[(0,) * grad.dim()].reshape(1).to(_dtype_of_sums(grad))
    return scale.where(has_loss | scale.isfinite(), 0)


def _times(x: Tensor, scale: Tensor) -> Tensor:
    """Return a product in the dtype of `x`, without rounding the scale to it."""
    if x.dtype == scale.dtype or x.device.type != "cpu":
        return torch.mul(x, scale, out=x.new_empty(x.shape or (1,))).view(x.shape)
    flat = x.reshape(-1)
    product = torch.empty_like(flat)
    for source, destination in zip(flat.split(_CAST_AT_ONCE), product.split(_CAST_AT_ONCE)):
        torch.mul(source, scale, out=destination)
    return product.view(x.shape)
