"""Rewrites of the writes under a mask by which a model puts the features of images or audio among its tokens.

`masked_scatter` and `index_put` hand out vectors in order, so what a row gets depends on the rows before it.
They become `ops.place_features`, whose index says for each token which vector it takes.
"""

import math
from collections.abc import Sequence

import torch
from torch.fx import Node

from fxshard.core import ops
from fxshard.core.graph import aten, info, op_name, operands, shape, value
from fxshard.core.sizes import ratio
from fxshard.core.torch_private import OpOverload
from fxshard.frontend.trace.aliases import Arguments, Dim, Function
from fxshard.frontend.trace.canonicalize.table import Rewritten, rewrites
from fxshard.frontend.trace.proxy_ops import expand, full, record, reshape
from fxshard.frontend.trace.proxy_tensor import ProxyTensor, read, wrap
from fxshard.frontend.trace.recorder import NeedsValues, Recorder, node_spec, symbolic


@rewrites("masked_scatter")
def _masked_scatter(recorder: Recorder, op: OpOverload, named: Arguments) -> Rewritten:
    x, mask, source = named.values()
    if not 2 <= mask.dim() <= x.dim() or not source.dim():
        return NotImplemented
    if symbolic(mask.shape[-1]) != 1 and symbolic(mask.spec.stride[-1]) != 0:  # it may cover parts of vectors
        return NotImplemented
    added = _added_under_mask(read(source), read(x), read(mask)) if mask.dim() == x.dim() else None
    source = _as_vectors(source if added is None else wrap(recorder, added), x.shape[-1])
    if source.dim() < 2 or not _are_features_for(x, mask, source):
        return NotImplemented
    mask = expand(record(recorder, aten.select.int, mask, mask.dim() - 1, 0), x.shape[:-1])
    features = reshape(source, [math.prod(source.shape[:-1]), source.shape[-1]])
    if not _count_fits(recorder, mask, aten.le.Scalar, features):
        return NotImplemented
    return (_placed if added is None else _added)(recorder, x, mask, features)


def put_under_mask(recorder: Recorder, x: ProxyTensor, mask: ProxyTensor, features: ProxyTensor) -> Rewritten:
    """Rewrite `x[mask] = features`, and `x[mask] = x[mask] + features`."""
    if features.dim() != 2 or mask.dim() != x.dim() - 1 or not _are_features_for(x, mask, features):
        return NotImplemented
    if mask.shape != x.shape[:-1] or not _count_fits(recorder, mask, aten.eq.Scalar, features):
        return NotImplemented
    if (added := _added_under_mask(read(features), read(x), read(mask))) is None:
        return _placed(recorder, x, mask, features)
    return _added(recorder, x, mask, wrap(recorder, added))


def put_at_places(
    recorder: Recorder, x: ProxyTensor, indices: list[ProxyTensor | None], features: ProxyTensor
) -> Rewritten:
    """Rewrite `x[torch.where(mask)] = features`, which is another way to write `x[mask] = features`."""
    mask = _mask_behind([None if index is None else read(index) for index in indices])
    return NotImplemented if mask is None else put_under_mask(recorder, x, wrap(recorder, mask), features)


def _as_vectors(source: ProxyTensor, width: Dim) -> ProxyTensor:
    """Return features that the model has flattened as vectors again, if they make whole ones."""
    is_flat = source.dim() == 1 and ratio(symbolic(source.shape[0]), symbolic(width))
    return reshape(source, [source.shape[0] // width, width]) if is_flat else source


def _are_features_for(x: ProxyTensor, mask: ProxyTensor, features: ProxyTensor) -> bool:
    """Return whether `features` are vectors like those of an activation, under a mask that has values."""
    if mask.dtype != torch.bool or not info(read(mask)).parameter_free:
        return False
    if info(read(x)).parameter_free and info(read(features)).parameter_free:
        return False
    are_alike = features.dtype == x.dtype and bool(features.shape[-1] == x.shape[-1])
    return are_alike and x.is_floating_point() and 0 not in symbolic([*x.shape, *features.shape])


def _count_fits(recorder: Recorder, mask: ProxyTensor, compare: Function, features: ProxyTensor) -> bool:
    """Compare the number of places with that of the features, and guard the answer.

    Where they don't fit, the model's own op stays, and fails as it does in the unsplit model.
    """
    fits = record(recorder, compare, record(recorder, aten.sum.default, mask), features.shape[0])
    try:
        answer = recorder.example(read(fits))
    except NeedsValues:  # The mask is random.
        return False
    recorder.expected.append((read(fits), answer))
    return bool(answer)


def _placed(recorder: Recorder, x: ProxyTensor, mask: ProxyTensor, features: ProxyTensor) -> ProxyTensor:
    flags = reshape(mask, [mask.numel()])
    counts = record(recorder, aten.mul.Tensor, record(recorder, aten.cumsum.default, flags, 0), flags)
    index = reshape(record(recorder, aten.sub.Tensor, counts, 1), x.shape[:-1])
    return record(recorder, ops.place_features, x, index, features, infer=lambda x, *_: x.new_empty(x.shape))


def _added(recorder: Recorder, x: ProxyTensor, mask: ProxyTensor, features: ProxyTensor) -> ProxyTensor:
    zeros = expand(full(recorder, [], 0, x.dtype), x.shape)
    return record(recorder, aten.add.Tensor, x, _placed(recorder, zeros, mask, features))


def _added_under_mask(total: Node, x: Node, mask: Node) -> Node | None:
    """Return `features` if a node is `x[mask] + features`."""
    total = _behind_copies(total)
    if total.target is not aten.add.Tensor or total.kwargs or len(operands(total)) != 2:
        return None
    for picked, added in (operands(total), operands(total)[::-1]):
        if _is_picked(_behind_copies(picked), x, mask) and value(added).dtype == value(total).dtype:
            return added if node_spec(added).size == node_spec(total).size else None
    return None


def _is_picked(node: Node, x: Node, mask: Node) -> bool:
    """Return whether a node is `x[mask]`, which is recorded with the columns of the mask's `nonzero`."""
    if node.target is not aten.index.Tensor or _behind_copies(operands(node)[0]) is not _behind_copies(x):
        return False
    columns = node.args[1]
    assert isinstance(columns, list | tuple)
    return _mask_behind(columns) is mask


def _mask_behind(columns: Sequence[object]) -> Node | None:
    """Return the tensor of which these are all the columns of `nonzero`, in their order."""
    tables = set()
    for dim, column in enumerate(columns):
        if not isinstance(column, Node) or column.target is not aten.select.int:
            return None
        if tuple(column.args[1:]) != (1, dim):
            return None
        tables.add(operands(column)[0])
    if len(tables) != 1 or op_name((table := tables.pop()).target) not in ("nonzero", "nonzero_static"):
        return None
    (mask,) = operands(table)
    return mask if len(shape(mask)) == len(columns) else None


def _behind_copies(node: Node) -> Node:
    while node.target in (aten.alias.default, aten.clone.default):
        node = operands(node)[0]
    return node
