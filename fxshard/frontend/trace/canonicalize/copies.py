"""Rewrites of the ops that make new tensors without arithmetic: joins, repeats, copies, casts and fills."""

from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import torch

from fxshard.core import torch_private
from fxshard.core.graph import aten, info, op_name, set_info
from fxshard.core.sizes import concrete
from fxshard.core.torch_private import OpOverload
from fxshard.frontend.trace.aliases import Arguments, Dim, Tree
from fxshard.frontend.trace.canonicalize.features import put_at_places, put_under_mask
from fxshard.frontend.trace.canonicalize.table import Rewritten, rewrites
from fxshard.frontend.trace.canonicalize.views import sliced
from fxshard.frontend.trace.proxy_ops import (
    cast,
    expand,
    fresh,
    full,
    record,
    reshape,
    result_spec,
)
from fxshard.frontend.trace.proxy_tensor import ProxyTensor, read, wrap
from fxshard.frontend.trace.recorder import CPU, Recorder, symbolic
from fxshard.frontend.trace.whole_chunks import fix_sides_of_windows, in_whole_chunks, join_padded_lengths

_CHANNELS_LAST = (torch.channels_last, torch.channels_last_3d)


@rewrites("cat concat concatenate")
def _cat(recorder: Recorder, op: OpOverload, named: Arguments) -> Rewritten:
    # A cache starts as a one-dimensional empty tensor, which `cat` ignores.
    parts = [x for x in named["tensors"] if symbolic(x.shape) != [0]] or named["tensors"]
    return _joined(recorder, parts, named["dim"] % parts[0].dim(), parts)


@rewrites("stack")
def _stack(recorder: Recorder, op: OpOverload, named: Arguments) -> Rewritten:
    dim = named["dim"] % (named["tensors"][0].dim() + 1)
    parts = [reshape(x, [*x.shape[:dim], 1, *x.shape[dim:]]) for x in named["tensors"]]
    return _joined(recorder, parts, dim, named["tensors"])


def _joined(recorder: Recorder, parts: list[ProxyTensor], dim: int, listed: list[ProxyTensor]) -> ProxyTensor:
    """Record a `cat`. A tensor that a folded loop has `listed` counts for all turns that it stands for."""
    counts = [recorder.collected.get(x.node) if x.node else None for x in listed]
    if all(count is None for count in counts):
        return record(recorder, aten.cat.default, parts, dim)
    size = list(parts[0].shape)
    lengths: list[Tree] = [x.shape[dim] * (1 if count is None else count) for x, count in zip(parts, counts)]
    size[dim] = sum(lengths)
    spec = recorder.spec_of(size, reduce(torch.promote_types, (x.dtype for x in parts)))
    nodes = [read(x) for x in parts]
    for node, x in zip(nodes, listed):  # `stack` makes a view of each
        set_info(node, replace(info(node), repeats=info(read(x)).repeats))
    parameter_free = all(info(node).parameter_free for node in nodes)
    joined = recorder.add(aten.cat.default, (nodes, dim), {}, spec, parameter_free=parameter_free)
    return wrap(recorder, joined)


class _Factor(NamedTuple):
    """One factor of a dim's size, before and after repeating."""

    before: Dim
    after: Dim


def _repeated(x: ProxyTensor, dims: list[tuple[_Factor, _Factor]]) -> ProxyTensor:
    """Repeat `x` by a reshape, an expand and a reshape. Each dim is an outer factor and an inner one."""
    factors = [factor for dim in dims for factor in dim if symbolic(factor.after) != 1]
    x = expand(reshape(x, [factor.before for factor in factors]), [factor.after for factor in factors])
    return fresh(reshape(x, [outer.after * inner.after for outer, inner in dims]))


@rewrites("repeat tile")
def _repeat(recorder: Recorder, op: OpOverload, named: Arguments) -> Rewritten:
    x, times = named.values()
    times = [1] * (x.dim() - len(times)) + list(times)
    size = [1] * (len(times) - x.dim()) + list(x.shape)
    return _repeated(x, [(_Factor(1, count), _Factor(n, n)) for count, n in zip(times, size)])


@rewrites("repeat_interleave")
def _repeat_interleave(recorder: Recorder, op: OpOverload, named: Arguments) -> Rewritten:
    if isinstance(named["repeats"], torch.Tensor) or (named["dim"] is None and named["self"].dim() != 1):
        return NotImplemented
    x, dim = named["self"], (named["dim"] or 0) % named["self"].dim()
    times = [named["repeats"] if other == dim else 1 for other in range(x.dim())]
    return _repeated(x, [(_Factor(n, n), _Factor(1, count)) for count, n in zip(times, x.shape)])


@rewrites("pad constant_pad_nd")
def _pad(recorder: Recorder, op: OpOverload, named: Arguments) -> Rewritten:
    """Give a length that is padded to whole chunks as a multiple of their length."""
    x, amounts = named["self"], named["pad"]
    if named.get("mode", "constant") != "constant" or len(amounts) % 2 or len(amounts) > 2 * x.dim():
        return NotImplemented
    size = list(x.shape)
    for from_end, (before, after) in enumerate(zip(amounts[::2], amounts[1::2]), 1):
        join_padded_lengths(recorder, size[-from_end], before + after)
        size[-from_end] += before + after
    if fix_sides_of_windows(recorder, size):
        return record(recorder, op, x, [int(amount) for amount in amounts], *list(named.values())[2:])
    in_chunks = [in_whole_chunks(recorder, length) for length in size]
    if all(length is None for length in in_chunks):
        return NotImplemented
    size = [length if chunked is None else chunked for length, chunked in zip(size, in_chunks)]
    sizes, strides, amounts = (
        concrete(symbolic(n), recorder.sizes) for n in (x.shape, x.spec.stride, amounts)
    )
    with torch_private.untraced():
        example = aten.constant_pad_nd(torch.empty_strided(sizes, strides, device="meta"), amounts)
        order = sorted(range(x.dim()), key=lambda dim: -example.stride(dim))
    return record(
        recorder, op, *named.values(), infer=lambda *_: torch.empty_permuted(size, order, dtype=x.dtype)
    )


@rewrites("index")
def _index(recorder: Recorder, op: OpOverload, named: Arguments) -> Rewritten:
    """Rewrite indexing by a constant list of consecutive numbers as a slice."""
    *before, last = named["indices"]
    example = recorder.values.get(read(last)) if read(last).op == "get_attr" else None
    if any(index is not None for index in before) or example is None or example.dim() != 1:
        return NotImplemented
    size = named["self"].shape[len(before)]
    if example.dtype != torch.long or not isinstance(size, int) or not len(example):
        return NotImplemented
    chosen = [i + size if i < 0 else i for i in example.tolist()]
    if chosen != list(range(max(chosen[0], 0), min(chosen[-1] + 1, size))):
        return NotImplemented
    recorder.expected.append((read(last), example.clone()))  # it may be a buffer, which can be loaded anew
    return fresh(sliced(named["self"], len(before), chosen[0], chosen[-1] + 1))


@rewrites("index_put")
def _index_put(recorder: Recorder, op: OpOverload, named: Arguments) -> Rewritten:
    """Rewrite a write under a mask: as `where` if all places get the same, or else as features.py does."""
    x, (mask, *others), new_value = named["self"], named["indices"], named["values"]
    if named["accumulate"]:
        return NotImplemented
    if others or mask.dtype != torch.bool:
        return put_at_places(recorder, x, named["indices"], new_value)
    if new_value.dim() > x.dim() - mask.dim():  # Each place gets its own.
        return put_under_mask(recorder, x, mask, new_value)
    if new_value.dim():
        new_value = expand(new_value, x.shape[mask.dim() :])
    for size, mask_size in zip(x.shape, mask.shape):
        torch_private.require(size == mask_size)
    mask = reshape(mask, [*mask.shape, *[1] * (x.dim() - mask.dim())])
    return record(recorder, aten.where.self, mask, cast(new_value, x.dtype), x)


@rewrites("index_copy")
def _index_copy(recorder: Recorder, op: OpOverload, named: Arguments) -> Rewritten:
    """Broadcast the number that fills a new tensor, such as a static cache, so that no rank has all of it."""
    x, *others = named.values()
    if (node := read(x)).target is not aten.full.default or not isinstance(fill := node.args[1], int | float):
        return NotImplemented
    return record(recorder, op, expand(full(recorder, [], fill, x.dtype), x.shape), *others)


@rewrites("masked_fill index_fill")
def _fill_with_tensor(recorder: Recorder, op: OpOverload, named: Arguments) -> Rewritten:
    """Fill with a number or by `where`. Given a tensor on a GPU, these ops wait to read it on the host."""
    x, *places, fill = named.values()
    if not isinstance(fill, ProxyTensor) or fill.dim():
        return NotImplemented
    by_number = aten.masked_fill.Scalar if "mask" in named else aten.index_fill.int_Scalar
    if (number := recorder.fixed_number(read(fill))) is not None:
        return record(recorder, by_number, x, *places, number)
    if "mask" in named:
        mask = named["mask"]
    else:
        mask = record(recorder, by_number, full(recorder, x.shape, False, torch.bool), *places, True)
    filled = record(recorder, aten.where.self, mask, cast(fill, x.dtype), x)
    return fresh(filled, result_spec(recorder, by_number, named | {"value": 0}))


@rewrites("to _to_copy type_as")
def _to(recorder: Recorder, op: OpOverload, named: Arguments) -> Rewritten:
    """Keep only a cast, since the plan decides the device."""
    x = named["self"]
    dtype = named["other"].dtype if "other" in named else named["dtype"]
    x = cast(x, dtype if isinstance(dtype, torch.dtype) else x.dtype)
    if not named.get("copy") and op_name(op) != "_to_copy":
        return x
    return fresh(x, recorder.infer(aten.clone.default, [read(x)], {}))


@rewrites("clone lift_fresh lift_fresh_copy")
def _clone(recorder: Recorder, op: OpOverload, named: Arguments) -> Rewritten:
    """Leave a copy out of the graph, unless it changes the strides.

    `lift_fresh` takes a tensor that the model has just made from data, and makes again in each call.
    """
    if op is not aten.clone.default:
        recorder.literals.add(read(named["self"]))
    keeps_strides = named["self"].is_contiguous() and named.get("memory_format") not in _CHANNELS_LAST
    return (
        fresh(named["self"], named["self"].spec)
        if keeps_strides or op is not aten.clone.default
        else NotImplemented
    )


@rewrites(
    "zeros_like ones_like full_like empty_like new_zeros new_ones new_full new_empty "
    "empty zeros ones empty_strided new_empty_strided"
)
def _filled(recorder: Recorder, op: OpOverload, named: Arguments) -> Rewritten:
    """Rewrite as `full`. These ops take only a shape from their operand, so they are parameter-free."""
    dtype = named["dtype"] or (named["self"].dtype if "self" in named else torch.get_default_dtype())
    size = named["size"] if "size" in named else named["self"].shape
    result = full(recorder, size, named.get("fill_value", 1 if "ones" in str(op) else 0), dtype)
    if "_like" in str(op) and not named["self"].is_contiguous():  # it takes its operand's order of dimensions
        return wrap(recorder, recorder.laid_out(read(result), result_spec(recorder, op, named)))
    return result


@rewrites("rand_like randn_like")
def _random_like(recorder: Recorder, op: OpOverload, named: Arguments) -> Rewritten:
    draw = aten.rand.default if op is aten.rand_like.default else aten.randn.default
    return record(
        recorder, draw, list(named["self"].shape), dtype=named["dtype"] or named["self"].dtype, device=CPU
    )


@rewrites("copy fill zero")
def _overwrite(recorder: Recorder, op: OpOverload, named: Arguments) -> Rewritten:
    """Return the new values alone, in the shape and dtype of the tensor that they replace."""
    x = named["self"]
    new = named["src"] if "src" in named else named.get("value", 0)
    if not isinstance(new, ProxyTensor):
        return full(recorder, x.shape, new, x.dtype)
    result_spec(recorder, aten.add.Tensor, {"self": x, "other": new, "alpha": 1})  # guards the sizes
    return expand(cast(new, x.dtype), x.shape)
