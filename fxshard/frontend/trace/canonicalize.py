"""Rewrites ATen's many spellings into the few that the passes have rules for.

Each function takes a call's arguments by schema name, and returns NotImplemented to record it as it is.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxshard.core import ops, torch_private
from fxshard.core.graph import aten, leaves
from fxshard.frontend.trace.proxy_tensor import PARENT, Origin, ProxyTensor, as_view, read, view, wrap, write
from fxshard.frontend.trace.recorder import CPU, NeedsValues, Recorder, Spec, symbolic

Arguments = dict[str, Any]
_CHANNELS_LAST = (torch.channels_last, torch.channels_last_3d)
REWRITES: dict[str, Callable[[Recorder, Any, Arguments], Any]] = {}


def rewrites(names: str) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        REWRITES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def record(recorder: Recorder, op: Any, *args: Any, infer: Any = None, **kwargs: Any) -> Any:
    """Record a call as it is. Results that share an operand's memory become views of it."""
    made = recorder.call(op, nodes(args), kwargs, infer)
    tensors = [leaf for leaf in leaves(args) if isinstance(leaf, ProxyTensor)]

    def traced(node: Node, index: int | None) -> ProxyTensor:
        if node.meta["viewed"] is None:
            return wrap(recorder, node)
        # Operands of one shape share a fake tensor, so that of several the viewed one can't be told.
        parent = tensors[node.meta["viewed"] if index is None or len(tensors) != len(made) else index]
        others = torch_private.tree_map_only(
            ProxyTensor, lambda x: PARENT if x is parent else read(x), list(args)
        )
        return as_view(wrap(recorder, node), Origin(parent, op, tuple(others), kwargs, index))

    return [traced(node, i) for i, node in enumerate(made)] if isinstance(made, list) else traced(made, None)


def nodes(arg: Any) -> Any:
    if isinstance(arg, list | tuple):
        return [nodes(item) for item in arg]
    return read(arg) if isinstance(arg, ProxyTensor) else arg


def _result(recorder: Recorder, op: Any, a: Arguments) -> Any:
    """The spec of a call's result. Nodes that reading its operands adds are dropped as dead."""
    specs = torch_private.schema(op).arguments
    args = [nodes(a[spec.name]) for spec in specs if not spec.kwarg_only]
    return recorder.infer(op, args, {spec.name: a[spec.name] for spec in specs if spec.kwarg_only})


def reshape(x: ProxyTensor, size: Sequence[Any], always: bool = False) -> ProxyTensor:
    if symbolic(size) == symbolic(x.shape):
        return x
    return view(x, aten.reshape.default, (list(size),), always or x.recorder.can_view(x.spec, size))


def expand(x: ProxyTensor, size: Sequence[Any]) -> ProxyTensor:
    x = reshape(x, [1] * (len(size) - x.dim()) + list(x.shape), always=True)
    return x if symbolic(size) == symbolic(x.shape) else view(x, aten.expand.default, (list(size),))


def cast(x: ProxyTensor, dtype: torch.dtype) -> ProxyTensor:
    return x if x.dtype == dtype else record(x.recorder, aten.to.dtype, x, dtype)


def fresh(x: ProxyTensor, spec: Spec | None = None) -> ProxyTensor:
    """Return the same value in memory of its own, which is contiguous unless `spec` says otherwise.

    The graph is functional, so it needs no copy.
    """
    recorder = x.recorder
    copy = wrap(recorder, recorder.laid_out(read(x), spec or recorder.spec_of(x.shape, x.dtype)))
    copy.is_copy = True
    return copy


@rewrites("view _unsafe_view reshape")
def _view(recorder: Recorder, op: Any, a: Arguments) -> Any:
    if "dtype" in a:
        return NotImplemented
    size = _result(
        recorder, aten.reshape.default, {"self": a["self"], "shape": a.get("size", a.get("shape"))}
    ).size
    return reshape(a["self"], size, always=op is aten.view.default)


@rewrites("view_as reshape_as flatten unflatten squeeze unsqueeze ravel")
def _reshape(recorder: Recorder, op: Any, a: Arguments) -> Any:
    return reshape(a["self"], _result(recorder, op, a).size)


@rewrites("expand expand_as broadcast_to")
def _expand(recorder: Recorder, op: Any, a: Arguments) -> Any:
    return expand(a["self"], _result(recorder, op, a).size)


@rewrites("broadcast_tensors")
def _broadcast(recorder: Recorder, op: Any, a: Arguments) -> Any:
    return [expand(x, spec.size) for x, spec in zip(a["tensors"], _result(recorder, op, a))]


@rewrites("permute transpose swapaxes swapdims t numpy_T mT movedim moveaxis")
def _permute(recorder: Recorder, op: Any, a: Arguments) -> Any:
    x, *rest = a.values()
    # The order is read off a tensor whose dimensions all differ in size.
    order = [size - 2 for size in op(torch.empty(tuple(range(2, x.dim() + 2)), device="meta"), *rest).shape]
    return x if order == sorted(order) else view(x, aten.permute.default, (order,))


def _slice(x: ProxyTensor, dim: int, start: Any, end: Any, step: Any = 1) -> ProxyTensor:
    dim %= x.dim()
    size = x.shape[dim]
    if all(isinstance(each, int | None) for each in (start, end, step, size)):
        start, end, step = slice(start, end, step).indices(size)
        end = max(start, end)
    start = 0 if start is None else start
    to_the_end = end is None or (isinstance(end, int) and end >= 2**62) or statically_known_true(end == size)
    if symbolic([start, step]) == [0, 1] and to_the_end:
        return x
    return view(x, aten.slice.Tensor, (dim, start, end, step))


@rewrites("slice")
def _slicing(recorder: Recorder, op: Any, a: Arguments) -> Any:
    return _slice(*a.values())


@rewrites("narrow")
def _narrow(recorder: Recorder, op: Any, a: Arguments) -> Any:
    x, dim, start, length = a.values()
    start = start + x.shape[dim] if start < 0 else start
    return _slice(x, dim, start, start + length)


@rewrites("split split_with_sizes chunk tensor_split unsafe_split unsafe_chunk")
def _split(recorder: Recorder, op: Any, a: Arguments) -> Any:
    edges = [0, *itertools.accumulate(spec.size[a["dim"]] for spec in _result(recorder, op, a))]
    return [_slice(a["self"], a["dim"], start, end) for start, end in itertools.pairwise(edges)]


@rewrites("select")
def _select(recorder: Recorder, op: Any, a: Arguments) -> Any:
    return view(a["self"], op, (a["dim"] % a["self"].dim(), a["index"]))


@rewrites("unbind")
def _unbind(recorder: Recorder, op: Any, a: Arguments) -> Any:
    x, dim = a["self"], a["dim"] % a["self"].dim()
    return [view(x, aten.select.int, (dim, i)) for i in range(x.shape[dim])]


@rewrites("diagonal unfold")
def _other_view(recorder: Recorder, op: Any, a: Arguments) -> Any:
    x, *rest = a.values()
    return view(x, op, tuple(rest))


@rewrites("conj _conj")
def _conjugate(recorder: Recorder, op: Any, a: Arguments) -> Any:
    """torch only flags a conjugate, and some ops refuse that flag. The graph computes it at once."""
    x = a["self"]
    return view(x, aten.conj_physical.default, ()) if x.dtype.is_complex else x


@rewrites("mH adjoint matrix_H")
def _adjoint(recorder: Recorder, op: Any, a: Arguments) -> Any:
    return _conjugate(recorder, op, {"self": _permute(recorder, op, a)})


@rewrites("real imag")
def _complex_part(recorder: Recorder, op: Any, a: Arguments) -> Any:
    x = a["self"]
    if not x.dtype.is_complex:
        return NotImplemented
    pairs = view(x, aten.view_as_real.default, ())
    return view(pairs, aten.select.int, (x.dim(), int(op is aten.imag.default)))


@rewrites("cat concat concatenate")
def _cat(recorder: Recorder, op: Any, a: Arguments) -> Any:
    # A cache starts as a one-dimensional empty tensor, which `cat` ignores.
    parts = [x for x in a["tensors"] if symbolic(x.shape) != [0]] or a["tensors"]
    return record(recorder, aten.cat.default, parts, a["dim"] % parts[0].dim())


@rewrites("stack")
def _stack(recorder: Recorder, op: Any, a: Arguments) -> Any:
    dim = a["dim"] % (a["tensors"][0].dim() + 1)
    parts = [reshape(x, [*x.shape[:dim], 1, *x.shape[dim:]]) for x in a["tensors"]]
    return record(recorder, aten.cat.default, parts, dim)


def _repeated(x: ProxyTensor, factors: list[list[tuple[Any, Any]]]) -> ProxyTensor:
    """Each dimension is a list of factors, as (size now, size after repeating)."""
    flat = [factor for dim in factors for factor in dim if symbolic(factor[1]) != 1]
    x = expand(reshape(x, [now for now, _ in flat]), [after for _, after in flat])
    return fresh(reshape(x, [a[1] * b[1] for a, b in factors]))


@rewrites("repeat tile")
def _repeat(recorder: Recorder, op: Any, a: Arguments) -> Any:
    x, times = a.values()
    times = [1] * (x.dim() - len(times)) + list(times)
    size = [1] * (len(times) - x.dim()) + list(x.shape)
    return _repeated(x, [[(1, n), (each, each)] for n, each in zip(times, size)])


@rewrites("repeat_interleave")
def _repeat_interleave(recorder: Recorder, op: Any, a: Arguments) -> Any:
    if isinstance(a["repeats"], torch.Tensor) or a["dim"] is None:
        return NotImplemented
    x, dim = a["self"], a["dim"] % a["self"].dim()
    return _repeated(x, [[(n, n), (1, a["repeats"] if i == dim else 1)] for i, n in enumerate(x.shape)])


@rewrites("index")
def _index(recorder: Recorder, op: Any, a: Arguments) -> Any:
    """Indexing with a list of consecutive numbers is a slice."""
    *before, last = a["indices"]
    example = recorder.values.get(read(last)) if read(last).op == "get_attr" else None
    if any(each is not None for each in before) or example is None or example.dim() != 1:
        return NotImplemented
    size = a["self"].shape[len(before)]
    if example.dtype != torch.long or not isinstance(size, int) or not len(example):
        return NotImplemented
    chosen = [i + size if i < 0 else i for i in example.tolist()]
    if chosen != list(range(max(chosen[0], 0), min(chosen[-1] + 1, size))):
        return NotImplemented
    recorder.expected.append((read(last), example.clone()))  # it may be a buffer, which can be loaded anew
    return fresh(_slice(a["self"], len(before), chosen[0], chosen[-1] + 1))


@rewrites("index_put")
def _index_put(recorder: Recorder, op: Any, a: Arguments) -> Any:
    """Writing one value under a mask."""
    x, (mask, *others), new = a["self"], a["indices"], a["values"]
    if others or a["accumulate"] or new.dim() or mask.dtype != torch.bool:
        return NotImplemented
    for ours, theirs in zip(x.shape, mask.shape):
        torch_private.require(ours == theirs)
    mask = reshape(mask, [*mask.shape, *[1] * (x.dim() - mask.dim())])
    return record(recorder, aten.where.self, mask, cast(new, x.dtype), x)


@rewrites("to _to_copy type_as")
def _to(recorder: Recorder, op: Any, a: Arguments) -> Any:
    x = a["self"]
    dtype = a["other"].dtype if "other" in a else a["dtype"]
    x = cast(x, dtype if isinstance(dtype, torch.dtype) else x.dtype)
    if not a.get("copy") and op is not aten._to_copy.default:
        return x
    return fresh(x, recorder.infer(aten.clone.default, [read(x)], {}))


@rewrites("alias resolve_conj resolve_neg")
def _same(recorder: Recorder, op: Any, a: Arguments) -> Any:
    return a["self"]


@rewrites("clone lift_fresh lift_fresh_copy")
def _clone(recorder: Recorder, op: Any, a: Arguments) -> Any:
    """`lift_fresh` takes a tensor that the model has just made from data, and makes again in each call."""
    stays = a["self"].is_contiguous() and a.get("memory_format") not in _CHANNELS_LAST
    return fresh(a["self"], a["self"].spec) if stays or op is not aten.clone.default else NotImplemented


@rewrites("detach")
def _detach(recorder: Recorder, op: Any, a: Arguments) -> Any:
    return view(a["self"], aten.detach.default, ())


@rewrites("dropout feature_dropout alpha_dropout")
def _dropout(recorder: Recorder, op: Any, a: Arguments) -> Any:
    return NotImplemented if a["train"] and a["p"] > 0 else a["input"]


def full(recorder: Recorder, size: Sequence[Any], fill: Any, dtype: torch.dtype) -> ProxyTensor:
    return record(recorder, aten.full.default, list(size), fill, dtype=dtype, device=CPU)


@rewrites(
    "zeros_like ones_like full_like empty_like new_zeros new_ones new_full new_empty "
    "empty zeros ones empty_strided new_empty_strided"
)
def _new(recorder: Recorder, op: Any, a: Arguments) -> Any:
    """These take only a shape from their operand, so their result depends on no weight."""
    dtype = a["dtype"] or (a["self"].dtype if "self" in a else torch.get_default_dtype())
    size = a["size"] if "size" in a else a["self"].shape
    made = full(recorder, size, a.get("fill_value", int("ones" in str(op))), dtype)
    if "_like" in str(op) and not a["self"].is_contiguous():  # it takes its operand's order of dimensions
        return wrap(recorder, recorder.laid_out(read(made), _result(recorder, op, a)))
    return made


@rewrites("rand_like randn_like")
def _random_like(recorder: Recorder, op: Any, a: Arguments) -> Any:
    draw = aten.rand.default if op is aten.rand_like.default else aten.randn.default
    return record(recorder, draw, list(a["self"].shape), dtype=a["dtype"] or a["self"].dtype, device=CPU)


@rewrites("copy fill zero")
def _overwrite(recorder: Recorder, op: Any, a: Arguments) -> Any:
    x, new = a["self"], a.get("src", a.get("value", 0))
    if not isinstance(new, ProxyTensor):
        return full(recorder, x.shape, new, x.dtype)
    _result(recorder, aten.add.Tensor, {"self": x, "other": new, "alpha": 1})  # guards the sizes
    return expand(cast(new, x.dtype), x.shape)


@rewrites("mm bmm linalg_matmul")
def _matmul(recorder: Recorder, op: Any, a: Arguments) -> Any:
    return record(recorder, aten.matmul.default, *a.values()) if len(a) == 2 else NotImplemented


@rewrites("batch_norm")
def _batch_norm(recorder: Recorder, op: Any, a: Arguments) -> Any:
    if not a["training"] or a["running_mean"] is None:
        return NotImplemented
    result, *statistics = record(
        recorder,
        ops.batch_norm_step,
        *(a[name] for name in ("input", "weight", "bias", "running_mean", "running_var", "momentum", "eps")),
        infer=lambda x, weight, bias, mean, var, *_: [torch.empty_like(each) for each in (x, mean, var)],
    )
    for name, new in zip(("running_mean", "running_var"), statistics):
        write(a[name], read(new))
    return result


@rewrites("instance_norm")
def _instance_norm(recorder: Recorder, op: Any, a: Arguments) -> Any:
    if a["use_input_stats"] and a["running_mean"] is not None:  # a write that its schema does not declare
        raise NeedsValues("instance_norm updates its running statistics; set track_running_stats=False")
    return NotImplemented


@rewrites("embedding")
def _embedding(recorder: Recorder, op: Any, a: Arguments) -> Any:
    """Gradients are always dense."""
    return record(recorder, op, *list(a.values())[:-1]) if a["sparse"] else NotImplemented


@rewrites("cross_entropy_loss")
def _cross_entropy(recorder: Recorder, op: Any, a: Arguments) -> Any:
    """For soft targets, some versions of torch's shape function fix the size of the batch."""
    x, target = a["self"], a["target"]
    if not a["reduction"] or target.dtype != x.dtype or symbolic(target.shape) != symbolic(x.shape):
        return NotImplemented
    return record(recorder, op, *a.values(), infer=lambda x, *_: x.new_empty(()))


def _attention_result(query: Any, key: Any, value: Any, mask: Any, *args: Any, **kwargs: Any) -> Any:
    """Running a CPU kernel's shape function would tie the graph to that kernel's conditions."""
    torch_private.require(query.shape[-1] == key.shape[-1])
    torch_private.require(key.shape[-2] == value.shape[-2])
    leading = list(query.shape[:-2])
    for x in (key, value):
        theirs = [*x.shape[:-3], 1] if kwargs["enable_gqa"] else x.shape[:-2]
        leading = list(torch.broadcast_shapes(leading, theirs))
    if mask is not None:
        mask.expand(*leading, query.shape[-2], key.shape[-2])
    if len(leading) == 2:  # the fused kernels return heads side by side
        return query.new_empty(leading[0], query.shape[-2], leading[1], value.shape[-1]).transpose(1, 2)
    return query.new_empty(*leading, query.shape[-2], value.shape[-1])


@rewrites("scaled_dot_product_attention")
def _attention(recorder: Recorder, op: Any, a: Arguments) -> Any:
    *args, scale, grouped = a.values()
    for x in args[1:3] if grouped else ():
        int(x.shape[-3])  # a guard, where the heads come from a cache
    if args[3] is not None and args[3].dtype == torch.bool:
        # Each call would make, and keep, its own additive mask. Made here, one serves all layers.
        allowed = full(recorder, [], 0, args[0].dtype)
        args[3] = record(recorder, aten.where.ScalarOther, args[3], allowed, -torch.inf)
    return record(recorder, op, *args, infer=_attention_result, scale=scale, enable_gqa=grouped)


@rewrites("ctc_loss")
def _ctc_loss(recorder: Recorder, op: Any, a: Arguments) -> Any:
    size = [a["log_probs"].shape[1]] if a["reduction"] == 0 else []
    return record(recorder, op, *a.values(), infer=lambda scores, *_: scores.new_empty(size))
