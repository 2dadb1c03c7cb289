"""The tensors that a model sees while it is traced, and how writes to their views become functional.

They claim to be ordinary CPU tensors, so a model takes the branches of a real run, fast paths included.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from fxshard.core import private
from fxshard.core.graph import aten, info
from fxshard.frontend.recorder import CPU, NeedsValues, Recorder, Spec


class Traced(torch.Tensor):
    recorder: Recorder
    node: Node | None  # None for a weight or cache entry, which `stored` reads before each use
    stored: Callable[[], Node]
    root: "Traced | None"  # for a view: the tensor whose memory it shares
    origin: tuple["Traced", Any, tuple[Any, ...]]  # for a view: its parent, and the op that made it
    writes: int  # of a root: how many it had; of a view: how many of those its node reflects

    __torch_function__ = private.NO_TORCH_FUNCTION

    @staticmethod
    def __new__(cls: Any, recorder: Recorder, spec: Spec, node: Node | None) -> "Traced":
        self = private.tensor_without_data(cls, spec.size, spec.stride, spec.value.dtype, CPU)
        self.recorder, self.node, self.root, self.writes = recorder, node, None, 0
        return self

    def __init__(self, recorder: Recorder, spec: Spec, node: Node | None) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError("a traced tensor was kept beyond its trace")

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Traced({tuple(self.shape)}, {self.dtype})"

    def known(self) -> torch.Tensor:
        """The example's value; the graph then holds only for inputs that give the same."""
        node = read(self)
        example = self.recorder.example(node)
        self.recorder.expected.append((node, example))
        return example

    def tolist(self) -> Any:
        return self.known().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        example = self.known()
        with private.untraced():
            return example.clone().numpy()

    @property  # type: ignore[override]
    def requires_grad(self) -> bool:
        """As in a real run, since a model may hook or branch on it."""
        if self.node is None and self.root is None:
            return vars(self).get("learns", False)
        return super().requires_grad or self.recorder.learns(read(self))

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.requires_grad_(wanted)

    @property
    def grad_fn(self) -> None:  # type: ignore[override]
        if not self.is_leaf:
            raise NeedsValues("it looks at autograd's graph")

    @property
    def is_leaf(self) -> bool:  # type: ignore[override]
        return self.node is None or self.node.op != "call_function" or not self.recorder.learns(read(self))

    def data_ptr(self) -> int:
        """Good for telling tensors apart."""
        if self.root is not None:
            raise NeedsValues("it reads the address of a view")
        return id(self)

    def register_hook(self, hook: Any) -> Any:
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


def wrap(recorder: Recorder, node: Node) -> Traced:
    return Traced(recorder, node.meta["spec"], node)


def view(parent: Traced, op: Any, args: tuple[Any, ...], always: bool = True) -> Traced:
    """`op(parent, *args)`. Unless `always`, it is a view only if the strides allow one."""
    node = parent.recorder.call(op, (read(parent), *args), {})
    result = wrap(parent.recorder, node)
    if always or info(node).alias:
        result.root = parent if parent.root is None else parent.root
        result.origin, result.writes = (parent, op, args), result.root.writes
    return result


def read(tensor: Traced) -> Node:
    if tensor.root is not None and tensor.writes != tensor.root.writes:
        parent, op, args = tensor.origin
        tensor.node, tensor.writes = tensor.recorder.call(op, (read(parent), *args), {}), tensor.root.writes
    return tensor.stored() if tensor.node is None else tensor.node


def write(tensor: Traced, node: Node) -> None:
    """Give a tensor a new value, and with it every tensor that shares its memory."""
    if tensor.root is None:
        if isinstance(tensor, torch.nn.Parameter):
            raise NeedsValues("it writes to a weight")
        tensor.node = node
        tensor.writes += 1
        return
    parent, op, args = tensor.origin
    call = tensor.recorder.call
    if op is aten.slice.Tensor:
        whole = call(aten.slice_scatter.default, (read(parent), node, *args), {})
    elif op is aten.select.int:
        whole = call(aten.select_scatter.default, (read(parent), node, *args), {})
    elif op is aten.diagonal.default:
        whole = call(aten.diagonal_scatter.default, (read(parent), node, *args), {})
    elif op is aten.permute.default:
        whole = call(op, (node, [args[0].index(dim) for dim in range(parent.dim())]), {})
    elif op in (aten.reshape.default, aten.expand.default) and tensor.numel() == parent.numel():
        whole = call(aten.reshape.default, (node, list(parent.shape)), {})
    elif op is aten.detach.default and (info(node).free or not torch.is_grad_enabled()):
        whole = node
    else:
        raise NeedsValues(f"it writes through a view made by {op}")
    write(parent, whole)
