"""Records ops on proxy tensors: any call as it is, and the few that rewrites are built from."""

from collections.abc import Sequence

import torch
from torch.fx import Node

from fxshard.core import torch_private
from fxshard.core.graph import aten, leaves
from fxshard.core.torch_private import OpOverload
from fxshard.frontend.trace.aliases import Arguments, Dim, Function, Number, Tree
from fxshard.frontend.trace.proxy_tensor import PARENT, Origin, ProxyTensor, as_view, read, view, wrap
from fxshard.frontend.trace.recorder import CPU, Recorder, Spec, symbolic, viewed_operand


def record(
    recorder: Recorder, op: Function, *args: Tree, infer: Function | None = None, **kwargs: Tree
) -> Tree:
    """Record a call as it is. Results that share an operand's memory become views of it."""
    results = recorder.call(op, as_nodes(args), kwargs, infer)
    tensors = [leaf for leaf in leaves(args) if isinstance(leaf, ProxyTensor)]

    def as_proxy(node: Node, result_index: int | None) -> ProxyTensor:
        viewed = viewed_operand(node)
        if viewed is None:
            return wrap(recorder, node)
        # Operands of one shape share a fake tensor, so that of several the viewed one can't be told.
        if result_index is not None and len(tensors) == len(results):
            viewed = result_index
        parent = tensors[viewed]
        origin_args = torch_private.tree_map_only(
            ProxyTensor, lambda x: PARENT if x is parent else read(x), list(args)
        )
        return as_view(wrap(recorder, node), Origin(parent, op, tuple(origin_args), kwargs, result_index))

    if isinstance(results, list):
        return [as_proxy(node, index) for index, node in enumerate(results)]
    return as_proxy(results, None)


def as_nodes(arg: object) -> Tree:
    """Return an argument with each proxy tensor replaced by the node of its present value."""
    if isinstance(arg, list | tuple):
        return [as_nodes(item) for item in arg]
    return read(arg) if isinstance(arg, ProxyTensor) else arg


def result_spec(recorder: Recorder, op: OpOverload, named: Arguments) -> Tree:
    """Return the spec of a call's result, or a list of them, without recording the call."""
    parameters = torch_private.schema(op).arguments
    args = [as_nodes(named[parameter.name]) for parameter in parameters if not parameter.kwarg_only]
    kwargs = {parameter.name: named[parameter.name] for parameter in parameters if parameter.kwarg_only}
    return recorder.infer(op, args, kwargs)


def reshape(x: ProxyTensor, size: Sequence[Dim], always: bool = False) -> ProxyTensor:
    """Return `x` in another shape. That is a view where the strides allow one, or if `always` is set."""
    if symbolic(size) == symbolic(x.shape):
        return x
    return view(x, aten.reshape.default, (list(size),), always or x.recorder.can_view(x.spec, size))


def expand(x: ProxyTensor, size: Sequence[Dim]) -> ProxyTensor:
    """Return `x` broadcast to a shape."""
    x = reshape(x, [1] * (len(size) - x.dim()) + list(x.shape), always=True)
    return x if symbolic(size) == symbolic(x.shape) else view(x, aten.expand.default, (list(size),))


def cast(x: ProxyTensor, dtype: torch.dtype) -> ProxyTensor:
    return x if x.dtype == dtype else record(x.recorder, aten.to.dtype, x, dtype)


def fresh(x: ProxyTensor, spec: Spec | None = None) -> ProxyTensor:
    """Return the same value in memory of its own, which is contiguous unless `spec` says otherwise.

    The graph is functional, so it needs no copy.
    """
    recorder = x.recorder
    recorder.copied.add(node := read(x))
    copy = wrap(recorder, recorder.laid_out(node, spec or recorder.spec_of(x.shape, x.dtype)))
    copy.is_copy = True
    return copy


def full(recorder: Recorder, size: Sequence[Dim], fill: Number, dtype: torch.dtype) -> ProxyTensor:
    return record(recorder, aten.full.default, list(size), fill, dtype=dtype, device=CPU)
