"""The tensors that a model sees while it is traced, and how writes to their views become functional.

They claim to be ordinary CPU tensors, so a model takes the branches of a real run, fast paths included.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

import numpy as np
import torch
from torch.fx import Node

from fxshard.core import torch_private
from fxshard.core.errors import FxshardError
from fxshard.core.graph import aten, info, op_name
from fxshard.core.torch_private import OpOverload
from fxshard.frontend.trace.aliases import Arguments, Dim, Function, Tree
from fxshard.frontend.trace.recorder import CPU, NeedsValues, Recorder, Spec, node_spec
from fxshard.frontend.trace.source_lines import running_methods


class Origin(NamedTuple):
    """How a view is made from its parent, so that it can be made again after a write."""

    parent: "ProxyTensor"
    op: Function
    args: tuple[Tree, ...]  # as the recorder takes them, with PARENT in the parent's place
    kwargs: Arguments
    result: int | None = None  # which of the op's results it is, if there are several

    def applied_to(self, node: Node) -> Node:
        """Record the same view of another node."""

        def filled(arg: object) -> Tree:
            if isinstance(arg, list):
                return [filled(item) for item in arg]
            return node if arg is PARENT else arg

        results = self.parent.recorder.call(self.op, filled(list(self.args)), self.kwargs)
        return results if self.result is None else results[self.result]


PARENT = object()  # marks the parent's place among an origin's arguments


class ProxyTensor(torch.Tensor):
    """A tensor without data, which stands for the node that holds its present value."""

    recorder: Recorder
    spec: Spec  # as in a real run; its node may have other strides
    node: Node | None  # None for a weight or cache entry, which `stored` reads before each use
    stored: Callable[[], Node]
    root: "ProxyTensor | None"  # for a view: the tensor whose memory it shares
    origin: Origin  # for a view
    is_copy: bool  # a copy that the graph leaves out, so that its node is that of the original
    is_trainable: bool = False  # for a weight
    # The model has moved it off the ranks' device with `cpu()`. Its node stays there, like all others.
    is_on_host: bool = False
    writes: int  # of a root: how many it had; of a view: how many of those its node reflects

    __torch_function__ = torch_private.NO_TORCH_FUNCTION

    def __new__(cls, recorder: Recorder, spec: Spec, node: Node | None) -> "ProxyTensor":
        nbytes = recorder.storage_bytes.get(spec)
        self = torch_private.tensor_without_data(cls, spec.size, spec.stride, spec.value.dtype, CPU, nbytes)
        if nbytes is None:
            recorder.storage_bytes[spec] = self.untyped_storage().nbytes()
        self.recorder, self.node, self.root, self.writes = recorder, node, None, 0
        self.spec, self.is_copy = spec, False
        return self

    def __init__(self, *_: object) -> None:
        """Do nothing. `torch.Tensor(x)` calls this too, with its own argument, on what it returns."""

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: Sequence[type], args: Sequence[Tree] = (), kwargs: Arguments | None = None
    ) -> Tree:
        args, kwargs = torch_private.tree_map_only(
            ProxyTensor, ProxyTensor.after_its_trace, (args, kwargs or {})
        )
        return op(*args, **kwargs)

    def after_its_trace(self) -> torch.Tensor:
        """Return the value of a tensor that the model has kept outside itself, as in a table of masks."""
        try:
            return self.recorder.example(read(self))
        except NeedsValues:
            raise FxshardError(
                "This tensor was stored while the model was traced, so it has no values. Return it from "
                "forward() instead."
            ) from None

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"Traced({tuple(self.shape)}, {self.dtype})"

    def __format__(self, spec: str) -> str:
        """Give a constant scalar its digits, as a real tensor has them. They may be part of a key."""
        number = None if self.dim() else self.recorder.fixed_number(read(self))
        return super().__format__(spec) if number is None else format(number, spec)

    def guarded_value(self) -> torch.Tensor:
        """Return the example's value. The graph then holds only for inputs that give the same."""
        node = read(self)
        with torch_private.untraced():  # the caller may write to its tensor later
            example = self.recorder.example(node).clone()
        self.recorder.expected.append((node, example))
        self.recorder.value_readers |= running_methods()
        self.recorder.fix_ragged_sizes()
        return example

    def cpu(self, memory_format: torch.memory_format = torch.preserve_format) -> torch.Tensor:
        """Note the move, which no op shows, since this tensor claims to be on the CPU already."""
        is_moved = self.recorder.device_type != "cpu" and not self.is_on_host
        result = self.to(CPU, copy=is_moved, memory_format=memory_format)
        if isinstance(result, ProxyTensor):
            result.is_on_host = is_moved or self.is_on_host
            self.recorder.has_host_tensors |= is_moved
        return result

    def tolist(self) -> Tree:
        example = self.guarded_value()
        with torch_private.untraced():
            return example.tolist()

    def numpy(self, *, force: bool = False) -> np.ndarray:
        example = self.guarded_value()
        with torch_private.untraced():
            array = example.clone().numpy()
        # A write to it could not reach an input or a buffer.
        array.flags.writeable = read(root_of(self)).op == "call_function"
        return array

    @property
    def requires_grad(self) -> bool:
        """What a real run would say, since a model may hook or branch on it."""
        if self.node is None and self.root is None:
            self.recorder.depends_on_trainable = True
            return self.is_trainable
        return super().requires_grad or self.recorder.requires_grad(read(self))

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.requires_grad_(wanted)

    @property
    def grad_fn(self) -> None:  # type: ignore[override]
        if not self.is_leaf:
            raise NeedsValues("it looks at autograd's graph")

    @property
    def is_leaf(self) -> bool:  # type: ignore[override]
        return (
            self.node is None
            or self.node.op != "call_function"
            or not self.recorder.requires_grad(read(self))
        )

    def data_ptr(self) -> int:
        """Return a number that serves to tell tensors apart, and for nothing else."""
        if self.root is not None:
            raise NeedsValues("it reads the address of a view")
        return id(self)

    def register_hook(self, hook: Function) -> NoReturn:
        raise NeedsValues("it hooks a gradient")

    def retain_grad(self) -> None:
        pass

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, new: torch.Tensor) -> None:
        if new is not self:  # `Module.to` assigns even where it changes nothing
            raise NeedsValues("it replaces a tensor's data")


def wrap(recorder: Recorder, node: Node) -> ProxyTensor:
    """Return a proxy tensor for a node, with memory of its own."""
    return ProxyTensor(recorder, node_spec(node), node)


def root_of(tensor: ProxyTensor) -> ProxyTensor:
    """Return the tensor that owns this one's memory."""
    return tensor if tensor.root is None else tensor.root


def as_view(result: ProxyTensor, origin: Origin) -> ProxyTensor:
    """Make a proxy tensor share the memory of its origin's parent."""
    result.root, result.origin = root_of(origin.parent), origin
    result.writes = result.root.writes
    return result


def view(parent: ProxyTensor, op: Function, args: tuple[Tree, ...], always: bool = True) -> ProxyTensor:
    """Record `op(parent, *args)`. Unless `always`, the result is a view only if the strides allow one."""
    node = parent.recorder.call(op, (read(parent), *args), {})
    result = wrap(parent.recorder, node)
    return as_view(result, Origin(parent, op, (PARENT, *args), {})) if always or info(node).alias else result


def read(tensor: ProxyTensor) -> Node:
    """Return the node of a tensor's present value. A view is made again if its root was written since."""
    if tensor.root is not None and tensor.writes != tensor.root.writes:
        if _has_own_gradient(tensor):
            raise NeedsValues("it writes to a tensor whose detached alias has been given a gradient")
        tensor.node, tensor.writes = tensor.origin.applied_to(read(tensor.origin.parent)), tensor.root.writes
    return tensor.stored() if tensor.node is None else tensor.node


def _has_own_gradient(tensor: ProxyTensor) -> bool:
    """Return whether a view is a detached alias, to which something with a gradient was written."""
    if tensor.origin.op is not aten.detach.default or tensor.node is None:
        return False
    return tensor.node.target is not aten.detach.default and tensor.recorder.requires_grad(tensor.node)


def write(tensor: ProxyTensor, node: Node) -> None:
    """Give a tensor a new value, and with it every tensor that shares its memory."""
    if tensor.root is not None:
        write(tensor.origin.parent, _parent_after_write(tensor, node))
        if tensor.origin.op is aten.detach.default:
            # The parent gets only the values. The gradient of what is written flows through this alias.
            tensor.node, tensor.writes = tensor.recorder.laid_out(node, tensor.spec), tensor.root.writes
        return
    if isinstance(tensor, torch.nn.Parameter):
        raise NeedsValues("it writes to a weight")
    tensor.node = tensor.recorder.laid_out(node, tensor.spec)
    tensor.writes += 1


# How a write to a view reaches its parent: by a scatter op, or by the view's inverse.
_SCATTERS = {
    aten.slice.Tensor: aten.slice_scatter.default,
    aten.select.int: aten.select_scatter.default,
    aten.diagonal.default: aten.diagonal_scatter.default,
}
_INVERSES = {
    aten.view_as_complex.default: aten.view_as_real.default,
    aten.view_as_real.default: aten.view_as_complex.default,
    aten.conj_physical.default: aten.conj_physical.default,
}


def _parent_after_write(tensor: ProxyTensor, node: Node) -> Node:
    """Return the value that a view's parent has once the view holds `node`."""
    origin, call = tensor.origin, tensor.recorder.call
    parent, op, args = origin.parent, origin.op, origin.args[1:]
    if op in _SCATTERS:
        return call(_SCATTERS[op], (read(parent), node, *args), {})
    if op in _INVERSES:
        return call(_INVERSES[op], (call(aten.contiguous.default, (node,), {}),), {})
    if op is aten.permute.default:
        return call(op, (node, [args[0].index(dim) for dim in range(parent.dim())]), {})
    if op in (aten.reshape.default, aten.expand.default) and tensor.numel() == parent.numel():
        return call(aten.reshape.default, (node, list(parent.shape)), {})
    if op is aten.detach.default:
        # The values would change and the gradient's path stay, which no graph can say.
        if parent.recorder.requires_grad(read(parent)):
            raise NeedsValues("it writes through .data or detach() to a tensor that has a gradient")
        return node if info(node).parameter_free else call(op, (node,), {})
    overlaps = op in (aten.expand.default, aten.unfold.default)
    if overlaps or tensor.dtype != parent.dtype or op_name(op) == "_neg_view":
        raise NeedsValues(f"it writes through a view made by {op}")
    return _scattered_into_parent(tensor, node)


def _scattered_into_parent(tensor: ProxyTensor, node: Node) -> Node:
    """Write through a view that picks some of its parent's elements.

    The same view of the elements' positions tells which ones it picks.
    """
    parent, call = tensor.origin.parent, tensor.recorder.call

    def reshaped(x: Node, *size: Dim) -> Node:
        return call(aten.reshape.default, (x, list(size)), {})

    positions = call(aten.arange.default, (parent.numel(),), {"device": CPU})
    picked = tensor.origin.applied_to(reshaped(positions, *parent.shape))
    old = reshaped(read(parent), parent.numel())
    index, new = reshaped(picked, tensor.numel()), reshaped(node, tensor.numel())
    return reshaped(call(aten.scatter.src, (old, 0, index, new), {}), *parent.shape)
