"""The dispatch mode that turns each op a model runs into nodes."""

import importlib.resources
import os
import traceback
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node

from fxshard.core import ops, torch_private
from fxshard.core.graph import ancestors, arguments, aten, info, is_custom, is_random, leaves, op_name
from fxshard.frontend.trace.canonicalize import REWRITES, cast, nodes, record
from fxshard.frontend.trace.proxy_tensor import ProxyTensor, read, root_of, view, wrap, write
from fxshard.frontend.trace.recorder import NeedsValues, Recorder, run_node, symbolic

_READS = {"item", "_local_scalar_dense", "is_nonzero", "equal", "allclose"}
_SIZED_BY_VALUES = {
    "nonzero", "nonzero_numpy", "argwhere", "masked_select", "unique_consecutive", "_unique2",
    "unique_dim", "bincount", "repeat_interleave",
}  # fmt: skip
_ABOUT_LAYOUT = {
    "sym_size", "sym_stride", "sym_numel", "sym_storage_offset", "is_contiguous", "sym_is_contiguous",
    "is_same_size", "result_type", "is_floating_point", "_has_compatible_shallow_copy_type",
}  # fmt: skip
_BY_ADDRESS = {"as_strided", "set", "resize", "resize_as"}
# Tracing runs under the CPU's autocast; CUDA's also runs these in float32.
_FLOAT32_ON_CUDA = {
    "layer_norm", "group_norm", "softmax", "log_softmax", "sum", "cumsum", "pow", "exp", "log", "rsqrt",
    "reciprocal", "softplus", "linalg_vector_norm",
}  # fmt: skip
PACKAGE_FOLDER = Path(str(importlib.resources.files("fxshard")))
LIBRARIES = tuple(f"{folder}{os.sep}" for folder in (Path(torch.__file__).parent, PACKAGE_FOLDER))


def place(stack: traceback.StackSummary) -> str:
    """The innermost line that is the model's own."""
    own = [frame for frame in stack if not frame.filename.startswith(LIBRARIES)] or stack
    return f"{Path(own[-1].filename).name}:{own[-1].lineno} (`{own[-1].line}`)"


@cache
def _functional(op: Any) -> Any:
    """The op that returns what `op` writes in place."""
    if is_custom(op):
        raise NeedsValues(f"{op} writes in place")
    name = op_name(op)
    packet = getattr(aten, f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_"), None)

    def signature(each: Any) -> list[str]:
        return [str(argument.type) for argument in torch_private.schema(each).arguments]

    for overload in packet.overloads() if packet else ():
        candidate = getattr(packet, overload)
        if signature(candidate) == signature(op) and not torch_private.schema(candidate).is_mutable:
            return candidate
    if hasattr(aten, f"{name}functional"):
        return getattr(aten, f"{name}functional").default
    raise NeedsValues(f"{op} writes in place and has no functional form")


class TracingMode(torch_private.TorchDispatchMode):
    def __init__(self, recorder: Recorder, grad: bool, cuda_autocast: bool) -> None:
        super().__init__()
        self.recorder, self.grad, self.cuda_autocast = recorder, grad, cuda_autocast
        self.checks: list[Node] = []  # of values that the trace assumed
        self.notes: dict[tuple[str, str], None] = {}
        self._lifted: dict[int, tuple[torch.Tensor, ProxyTensor]] = {}

    def lift(self, arg: Any) -> Any:
        """Real tensors, such as a module's plain attributes, become constants."""
        if isinstance(arg, list | tuple):
            return [self.lift(item) for item in arg]
        if isinstance(arg, ProxyTensor) and arg.recorder is not self.recorder:
            arg = arg.after_its_trace()
        if not isinstance(arg, torch.Tensor) or isinstance(arg, ProxyTensor):
            return arg
        if arg.is_meta or arg.requires_grad:
            raise NeedsValues("it uses a weight that is not registered as a parameter")
        if id(arg) not in self._lifted:
            self._lifted[id(arg)] = arg, wrap(self.recorder, self.recorder.constant(arg))
        return self._lifted[id(arg)][1]

    def written_constants(self) -> dict[str, ProxyTensor]:
        """Return the twins of the real tensors that the model wrote to, by their names as constants."""
        names = {id(real): name for name, real in self.recorder.constants.items()}
        return {names[id(real)]: twin for real, twin in self._lifted.values() if twin.writes}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            self.grad and torch_private.inside_custom_function()
        ):  # its `apply` was bound before the trace began
            raise NeedsValues("it calls a function that has a backward pass of its own")
        args = self.lift(args)
        kwargs = {key: self.lift(arg) for key, arg in (kwargs or {}).items()}
        signature = torch_private.schema(op)
        if not signature.is_mutable:
            return self._call(op, args, kwargs)
        if "out" in kwargs or any(argument.is_write for argument in signature.arguments[1:]):
            raise NeedsValues(f"{op} writes to an argument")
        if torch.Tag.inplace_view in op.tags and op is not aten.detach_.default:
            raise NeedsValues(f"{op} changes a tensor's shape in place")
        self.write(args[0], read(cast(self._call(_functional(op), args, kwargs), args[0].dtype)))
        return args[0]

    def write(self, x: ProxyTensor, node: Node) -> None:
        # Under no_grad a write changes the values and leaves the gradient's path, which no graph can say.
        if self.grad and not torch.is_grad_enabled() and root_of(x).requires_grad:
            raise NeedsValues("it writes under no_grad to a tensor that has a gradient")
        write(x, node)

    def _call(self, op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        name, recorder = op_name(op), self.recorder
        if name in _ABOUT_LAYOUT:
            return op(
                *torch_private.tree_map_only(Node, lambda node: node.meta["spec"].fake, nodes(args)), **kwargs
            )
        if name in _READS:
            return self._read(op, nodes(args), kwargs)
        if name in _BY_ADDRESS or any(isinstance(arg, torch.Generator) for arg in (*args, *kwargs.values())):
            raise NeedsValues(f"{op} depends on memory addresses or on a generator of its own")
        if any(isinstance(leaf, ProxyTensor) for leaf in leaves(list(kwargs.values()))):
            raise NeedsValues(f"{op} takes a tensor by keyword")
        if self.cuda_autocast and name in _FLOAT32_ON_CUDA and torch.is_autocast_enabled("cpu"):
            args = [_each_float(arg, lambda x: cast(x, torch.float32)) for arg in args]
        args = self.operands(args)
        if name in REWRITES:
            result = REWRITES[name](recorder, op, arguments(op, tuple(args), kwargs))
            if result is not NotImplemented:
                return result
        by_mask = name == "index" and any(i is not None and i.dtype == torch.bool for i in args[1])
        if by_mask or name in _SIZED_BY_VALUES or op is aten.where.default:
            return self._sized_by_values(op, args, kwargs)
        if name == "one_hot" and len(args) == 1:
            raise NeedsValues("one_hot takes its size from the values")
        made = record(recorder, op, *args, **kwargs)
        return tuple(made) if len(torch_private.schema(op).returns) > 1 else made

    def operands(self, args: list[Any]) -> list[Any]:
        """Under the model's own `no_grad` they are detached, since the graph runs with gradients on."""
        if self.grad and not torch.is_grad_enabled():
            return [_each_float(arg, self._detached) for arg in args]
        return args

    def _detached(self, x: ProxyTensor) -> ProxyTensor:
        return x if x.node is not None and info(x.node).parameter_free else view(x, aten.detach.default, ())

    def _read(self, op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """A tensor's value as a Python number: the example's, and a guard."""
        recorder = self.recorder
        inputs = [arg for arg in args if isinstance(arg, Node)]
        if not all(info(node).parameter_free for node in inputs):
            return self._assume_finite(op, inputs[0])
        if any(is_random(node.target, node.args, node.kwargs) for node in ancestors(inputs)):
            return self._most_likely(op, inputs)
        found = op(*(recorder.example(arg) if isinstance(arg, Node) else arg for arg in args), **kwargs)
        if type(found) in (int, float):
            return recorder.measure(inputs[0], None, found)
        recorder.expected.append((recorder.add(op, args, kwargs, None, parameter_free=True), found))
        return found

    def _most_likely(self, op: Any, inputs: list[Node]) -> bool:
        """A branch on a random draw, as in LayerDrop, always goes its likelier way."""
        if len(inputs) > 1 or info(inputs[0]).value.dtype != torch.bool:  # type: ignore[union-attr]
            raise NeedsValues("it reads a random value")
        low, middle, high = (bool(self.recorder.example(inputs[0], draw)) for draw in (0.0, 0.5, 1 - 2**-24))
        if low != high:
            message = f"The random branch at {place(traceback.extract_stack())} always goes its likelier way."
            self.notes["randomness-off", message] = None
        return middle

    def _assume_finite(self, op: Any, node: Node) -> bool:
        """A test for overflow is traced for finite values, and checked when the graph runs."""
        answer = _if_finite(node)
        if answer is None or op_name(op) in ("equal", "allclose"):
            raise NeedsValues("it branches on a value that depends on the weights")
        where = place(traceback.extract_stack())
        self.checks.append(self.recorder.add(ops.expect, (node, answer, where), {}, None))
        return answer

    def _sized_by_values(self, op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        recorder = self.recorder
        held = symbolic(nodes(args))
        inputs = [leaf for leaf in leaves(held) if isinstance(leaf, Node)]
        free = all(info(node).parameter_free for node in inputs)
        if op_name(op) in ("nonzero_numpy", "where"):
            found = self._sized_by_values(aten.nonzero.default, args, {})
            return [record(recorder, aten.select.int, found, 1, dim) for dim in range(args[0].dim())]
        if op_name(op) in ("index", "masked_select"):
            return self._by_mask(op, *args)
        if not free:
            raise NeedsValues(f"the size of {op_name(op)}'s result depends on the weights")
        node = recorder.add(op, held, kwargs, None, parameter_free=True)
        found = run_node(node, {each: recorder.example(each) for each in inputs}, recorder.sizes)
        if not isinstance(found, torch.Tensor) or (found.dim() != 1 and op is not aten.nonzero.default):
            raise NeedsValues(f"the size of {op_name(op)}'s result depends on the values")
        size = [recorder.measure(node, 0, len(found)), *found.shape[1:]]
        return wrap(
            recorder, recorder.add(op, held, kwargs, recorder.spec_of(size, found.dtype), parameter_free=True)
        )

    def _by_mask(self, op: Any, x: ProxyTensor, selector: Any) -> Any:
        """Selecting by a mask is indexing by the mask's nonzero positions."""
        if op_name(op) == "masked_select":
            x, mask = REWRITES["broadcast_tensors"](
                self.recorder, aten.broadcast_tensors.default, {"tensors": [x, selector]}
            )
            selector = [mask]
        indices: list[Any] = []
        for index in selector:
            by_mask = index is not None and index.dtype == torch.bool
            indices += self._sized_by_values(aten.where.default, [index], {}) if by_mask else [index]
        return record(self.recorder, aten.index.Tensor, x, indices)


def active_tracing() -> TracingMode | None:
    """Return this thread's trace. Other threads and opaque modules' trial runs see the patches too."""
    mode = torch_private.active_mode()
    return mode if isinstance(mode, TracingMode) else None


def _each_float(arg: Any, change: Any) -> Any:
    if isinstance(arg, list):
        return [_each_float(item, change) for item in arg]
    return change(arg) if isinstance(arg, ProxyTensor) and arg.is_floating_point() else arg


def _if_finite(node: Node) -> bool | None:
    """What a flag is when all values are finite, if that decides it."""
    name = op_name(node.target) if node.op == "call_function" else ""
    if name in ("isfinite", "isinf", "isnan"):
        return name == "isfinite"
    answers = [_if_finite(each) for each in node.all_input_nodes] if name in _LOGIC else [None]
    return None if None in answers else _LOGIC[name](answers)


_LOGIC: dict[str, Any] = {
    **dict.fromkeys(("any", "__or__", "bitwise_or", "logical_or"), any),
    **dict.fromkeys(("all", "__and__", "bitwise_and", "logical_and"), all),
    **dict.fromkeys(("bitwise_not", "logical_not"), lambda answers: not answers[0]),
}
