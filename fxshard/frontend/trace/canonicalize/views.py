"""Rewrites of the ops that return views. Most become `reshape`, `expand`, `permute`, `slice` or `select`."""

import itertools

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxshard.core.graph import aten
from fxshard.core.torch_private import OpOverload
from fxshard.frontend.trace.aliases import Arguments, Dim
from fxshard.frontend.trace.canonicalize.table import Rewritten, rewrites
from fxshard.frontend.trace.proxy_ops import expand, reshape, result_spec
from fxshard.frontend.trace.proxy_tensor import ProxyTensor, read, view
from fxshard.frontend.trace.recorder import Recorder, symbolic
from fxshard.frontend.trace.whole_chunks import fix_sides_cut_into_windows

_END_OF_DIM = 2**62  # torch spells an open end as a number of at least this size


@rewrites("view _unsafe_view reshape")
def _view(recorder: Recorder, op: OpOverload, named: Arguments) -> Rewritten:
    if "dtype" in named:
        return NotImplemented
    as_reshape = {"self": named["self"], "shape": named.get("size", named.get("shape"))}
    size = result_spec(recorder, aten.reshape.default, as_reshape).size
    fix_sides_cut_into_windows(recorder, as_reshape["shape"], size)
    return reshape(named["self"], size, always=op is aten.view.default)


@rewrites("view_as reshape_as flatten unflatten squeeze unsqueeze ravel")
def _reshape(recorder: Recorder, op: OpOverload, named: Arguments) -> Rewritten:
    return reshape(named["self"], result_spec(recorder, op, named).size)


@rewrites("expand expand_as broadcast_to")
def _expand(recorder: Recorder, op: OpOverload, named: Arguments) -> Rewritten:
    return expand(named["self"], result_spec(recorder, op, named).size)


@rewrites("broadcast_tensors")
def _broadcast(recorder: Recorder, op: OpOverload, named: Arguments) -> Rewritten:
    return [expand(x, spec.size) for x, spec in zip(named["tensors"], result_spec(recorder, op, named))]


@rewrites("permute transpose swapaxes swapdims t numpy_T mT movedim moveaxis")
def _permute(recorder: Recorder, op: OpOverload, named: Arguments) -> Rewritten:
    x, *rest = named.values()
    # The order is read off a tensor whose dims all differ in size.
    sizes = list(range(2, x.dim() + 2))
    order = [sizes.index(size) for size in op(torch.empty(sizes, device="meta"), *rest).shape]
    return x if order == sorted(order) else view(x, aten.permute.default, (order,))


def sliced(x: ProxyTensor, dim: int, start: Dim | None, end: Dim | None, step: Dim = 1) -> ProxyTensor:
    """Return a slice of `x`, or `x` itself if the slice takes all of it."""
    dim %= x.dim()
    size = x.shape[dim]
    if all(isinstance(bound, int | None) for bound in (start, end, step, size)):
        start, end, step = slice(start, end, step).indices(size)
        end = max(start, end)
    start = 0 if start is None else start
    to_the_end = (
        end is None or (isinstance(end, int) and end >= _END_OF_DIM) or statically_known_true(end == size)
    )
    if symbolic([start, step]) == [0, 1] and to_the_end:
        return x
    return view(x, aten.slice.Tensor, (dim, start, end, step))


@rewrites("slice")
def _slice(recorder: Recorder, op: OpOverload, named: Arguments) -> Rewritten:
    return sliced(*named.values())


@rewrites("narrow")
def _narrow(recorder: Recorder, op: OpOverload, named: Arguments) -> Rewritten:
    x, dim, start, length = named.values()
    if isinstance(start, ProxyTensor):
        start = recorder.measure(read(start), None, recorder.example(read(start)).item())
    start = start + x.shape[dim] if start < 0 else start
    return sliced(x, dim, start, start + length)


@rewrites("split split_with_sizes chunk tensor_split unsafe_split unsafe_chunk")
def _split(recorder: Recorder, op: OpOverload, named: Arguments) -> Rewritten:
    edges = [0, *itertools.accumulate(spec.size[named["dim"]] for spec in result_spec(recorder, op, named))]
    return [sliced(named["self"], named["dim"], start, end) for start, end in itertools.pairwise(edges)]


@rewrites("select")
def _select(recorder: Recorder, op: OpOverload, named: Arguments) -> Rewritten:
    return view(named["self"], op, (named["dim"] % named["self"].dim(), named["index"]))


@rewrites("unbind")
def _unbind(recorder: Recorder, op: OpOverload, named: Arguments) -> Rewritten:
    x, dim = named["self"], named["dim"] % named["self"].dim()
    return [
        view(x, aten.select.int, (dim, i))
        for i in range(recorder.rows_to_loop_over(x.shape[dim]) or x.shape[dim])
    ]


@rewrites("diagonal unfold")
def _other_view(recorder: Recorder, op: OpOverload, named: Arguments) -> Rewritten:
    x, *rest = named.values()
    return view(x, op, tuple(rest))


@rewrites("conj _conj")
def _conjugate(recorder: Recorder, op: OpOverload, named: Arguments) -> Rewritten:
    """Compute a conjugate at once. torch only flags one, and some ops refuse that flag."""
    x = named["self"]
    return view(x, aten.conj_physical.default, ()) if x.dtype.is_complex else x


@rewrites("mH adjoint matrix_H")
def _adjoint(recorder: Recorder, op: OpOverload, named: Arguments) -> Rewritten:
    return _conjugate(recorder, op, {"self": _permute(recorder, op, named)})


@rewrites("real imag")
def _complex_part(recorder: Recorder, op: OpOverload, named: Arguments) -> Rewritten:
    x = named["self"]
    if not x.dtype.is_complex:
        return NotImplemented
    pairs = view(x, aten.view_as_real.default, ())
    return view(pairs, aten.select.int, (x.dim(), 1 if op is aten.imag.default else 0))


@rewrites("alias resolve_conj resolve_neg")
def _identity(recorder: Recorder, op: OpOverload, named: Arguments) -> Rewritten:
    return named["self"]


@rewrites("detach")
def _detach(recorder: Recorder, op: OpOverload, named: Arguments) -> Rewritten:
    return view(named["self"], aten.detach.default, ())
