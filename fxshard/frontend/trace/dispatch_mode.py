"""The dispatch mode that turns each op a model runs into nodes."""

import operator
import traceback
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch.fx import Node

from fxshard.core import ops, torch_private
from fxshard.core.graph import (
    ancestors,
    arguments,
    aten,
    info,
    is_custom,
    is_differentiable,
    is_random,
    leaves,
    op_name,
    operands,
    value,
)
from fxshard.core.sizes import Size
from fxshard.core.torch_private import OpOverload
from fxshard.frontend.trace.aliases import Arguments, Tree
from fxshard.frontend.trace.autocast import AutocastMode, OpCall
from fxshard.frontend.trace.canonicalize import REWRITES
from fxshard.frontend.trace.expert_loops import ExpertLoops
from fxshard.frontend.trace.opaque.host_tensors import is_on_host, placed, record_with_host_operands
from fxshard.frontend.trace.proxy_ops import as_nodes, cast, record
from fxshard.frontend.trace.proxy_tensor import ProxyTensor, read, root_of, view, wrap, write
from fxshard.frontend.trace.recorder import NeedsValues, Recorder, node_spec, run_node, symbolic
from fxshard.frontend.trace.rescaling import Rescaling, as_rescaling
from fxshard.frontend.trace.size_arithmetic import as_size
from fxshard.frontend.trace.source_lines import model_line

# These ops turn a tensor's values into a Python number or flag.
_READ_A_NUMBER = {"item", "_local_scalar_dense"}
_READ_VALUES = {*_READ_A_NUMBER, "is_nonzero", "equal", "allclose"}
# The length of these ops' results depends on their operands' values.
_SIZED_BY_VALUES = {
    "nonzero", "nonzero_numpy", "argwhere", "masked_select", "unique_consecutive", "_unique2",
    "unique_dim", "bincount", "repeat_interleave",
}  # fmt: skip
# These only describe a tensor, so its fake can answer.
_ABOUT_LAYOUT = {
    "sym_size", "sym_stride", "sym_numel", "sym_storage_offset", "is_contiguous", "sym_is_contiguous",
    "is_same_size", "result_type", "is_floating_point", "_has_compatible_shallow_copy_type",
}  # fmt: skip
# These address a tensor's storage, which a functional graph does not have.
_BY_ADDRESS = {"set", "resize", "resize_as"}
_LARGEST_DRAW = 1 - 2**-24  # of `torch.rand` in float32


@cache
def _functional_form(op: OpOverload) -> OpOverload:
    """Return the op that returns what `op` writes in place."""
    if is_custom(op):
        raise NeedsValues(f"{op} writes in place")
    name = op_name(op)
    packet = getattr(aten, f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_"), None)

    def signature(overload: OpOverload) -> list[str]:
        return [str(argument.type) for argument in torch_private.schema(overload).arguments]

    overloads = [] if packet is None else packet.overloads()
    for overload in overloads:
        candidate = getattr(packet, overload)
        if signature(candidate) == signature(op) and not torch_private.schema(candidate).is_mutable:
            return candidate
    if hasattr(aten, f"{name}functional"):
        return getattr(aten, f"{name}functional").default
    raise NeedsValues(f"{op} writes in place and has no functional form")


class TracingMode(AutocastMode):
    """Records every op that runs under it. Writes become functional, and reads of values become guards."""

    def __init__(self, recorder: Recorder, grad: bool) -> None:
        super().__init__(recorder.device_type)
        self.recorder, self.grad = recorder, grad
        self.checks: list[Node] = []  # of values that the trace assumed
        self.notes: dict[tuple[str, str], None] = {}  # an ordered set of findings, as (kind, message)
        self.rescalings: list[Rescaling] = []  # of weights, which come before the graph runs
        self.expert_loops = ExpertLoops(recorder)
        self._probes: dict[str, Node] = {}  # by the text of their calls
        self._lifted: dict[int, tuple[torch.Tensor, ProxyTensor]] = {}

    def lift(self, arg: object) -> Tree:
        """Return an argument with proxies for its real tensors, which become constants of the graph."""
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

    def __torch_dispatch__(
        self,
        op: OpOverload,
        types: Sequence[type],
        args: Sequence[Tree] = (),
        kwargs: Arguments | None = None,
    ) -> Tree:
        # Such a function gets past the patch on `apply` if that was bound before the trace began.
        if self.grad and torch_private.inside_custom_function():
            raise NeedsValues("it calls a function that has a backward pass of its own")
        args = [self.lift(arg) for arg in args]
        kwargs = {key: self.lift(arg) for key, arg in (kwargs or {}).items()}
        signature = torch_private.schema(op)
        if not signature.is_mutable:
            call = OpCall(op, args, kwargs)
            results = self._call(*self.autocast(call, _cast_operand))
            return placed(call, results) if self.recorder.has_host_tensors else results
        if "out" in kwargs or any(argument.is_write for argument in signature.arguments[1:]):
            raise NeedsValues(f"{op} writes to an argument")
        if op is aten.set_.source_Tensor and args[0] is args[1]:  # as registering a parametrization does
            return args[0]
        if rescaling := as_rescaling(op, args, kwargs):
            self.rescalings += [] if rescaling.changes_nothing else [rescaling]
            return args[0]
        if torch.Tag.inplace_view in op.tags and op is not aten.detach_.default:
            raise NeedsValues(f"{op} changes a tensor's shape in place")
        self.write(args[0], read(cast(self._call(_functional_form(op), args, kwargs), args[0].dtype)))
        return args[0]

    def write(self, x: ProxyTensor, node: Node) -> None:
        # Under no_grad a write changes the values and leaves the gradient's path, which no graph can say.
        if self.grad and not torch.is_grad_enabled() and (root_of(x).requires_grad or x.requires_grad):
            raise NeedsValues("it writes under no_grad to a tensor that has a gradient")
        write(x, node)

    def _call(self, op: OpOverload, args: list[Tree], kwargs: Arguments) -> Tree:
        """Record a functional op, and return what the model gets for it."""
        name, recorder = op_name(op), self.recorder
        if name in _ABOUT_LAYOUT:
            fakes = torch_private.tree_map_only(Node, lambda node: node_spec(node).fake, as_nodes(args))
            return op(*fakes, **kwargs)
        if name in _READ_VALUES:
            return self._read_value(op, as_nodes(args), kwargs)
        if name in _BY_ADDRESS or any(isinstance(arg, torch.Generator) for arg in (*args, *kwargs.values())):
            raise NeedsValues(f"{op} depends on memory addresses or on a generator of its own")
        if any(isinstance(leaf, ProxyTensor) for leaf in leaves(list(kwargs.values()))):
            raise NeedsValues(f"{op} takes a tensor by keyword")
        # A cast that changes nothing gives the tensor itself even under no_grad, as `Module.to` expects.
        if op is aten.to.dtype and args[1:] == [args[0].dtype] and not kwargs:
            return args[0]
        args = self.operands(args)
        if is_custom(op) and any(map(is_on_host, leaves(args))):
            return record_with_host_operands(recorder, OpCall(op, args, kwargs))
        if (result := self.expert_loops.rewrite(op, args, kwargs)) is not NotImplemented:
            return result
        if name in REWRITES:
            result = REWRITES[name](recorder, op, arguments(op, tuple(args), kwargs))
            if result is not NotImplemented:
                return result
        by_mask = name == "index" and any(map(_is_mask, args[1]))
        if by_mask or name in _SIZED_BY_VALUES or op is aten.where.default:
            return self._sized_by_values(op, args, kwargs)
        if name == "_pack_padded_sequence":  # for which a fake tensor gets a wrong shape
            raise NeedsValues("a packed sequence takes its size from the values")
        if name == "one_hot" and len(args) == 1:
            raise NeedsValues("one_hot takes its size from the values")
        results = record(recorder, op, *args, **kwargs)
        return tuple(results) if len(torch_private.schema(op).returns) > 1 else results

    def operands(self, args: list[Tree]) -> list[Tree]:
        """Return the arguments, detached under the model's own `no_grad`, which the graph lacks."""
        if self.grad and not torch.is_grad_enabled():
            return [_map_floats(arg, self._detached) for arg in args]
        return args

    def _detached(self, x: ProxyTensor) -> ProxyTensor:
        is_detached = x.node is not None and read(x) in self.recorder.without_gradient
        return x if is_detached else view(x, aten.detach.default, ())

    def _read_value(self, op: OpOverload, args: list[Tree], kwargs: Arguments) -> Tree:
        """Return a tensor's value as a Python number: a symbol, or the example's with a guard."""
        recorder = self.recorder
        inputs = [arg for arg in args if isinstance(arg, Node)]
        if not all(info(node).parameter_free for node in inputs):
            return self._assume_finite(op, inputs[0])
        if any(is_random(node.target, node.args, node.kwargs) for node in ancestors(inputs)):
            return self._most_likely(op, inputs)
        if op_name(op) in _READ_A_NUMBER and (size := as_size(recorder, inputs[0])) is not None:
            return size
        example = op(*(recorder.example(arg) if isinstance(arg, Node) else arg for arg in args), **kwargs)
        if type(example) in (int, float):
            return recorder.measure(inputs[0], None, example)
        recorder.expected.append((recorder.add(op, args, kwargs, None, parameter_free=True), example))
        return example

    def _most_likely(self, op: OpOverload, inputs: list[Node]) -> bool:
        """Return the likelier way of a branch on a random draw, as in LayerDrop."""
        flag, *others = inputs
        if others or value(flag).dtype != torch.bool:
            raise NeedsValues("it reads a random value")
        at_least, at_median, at_most = (
            bool(self.recorder.example(flag, draw)) for draw in (0.0, 0.5, _LARGEST_DRAW)
        )
        if at_least != at_most:
            line = model_line(traceback.extract_stack())
            self.notes["randomness-off", f"The random branch at {line} always goes its likelier way."] = None
        return at_median

    def _assume_finite(self, op: OpOverload, node: Node) -> bool:
        """Answer a test for overflow as if all is finite, and have the graph check that."""
        answer = _if_finite(node)
        if answer is None or op_name(op) in ("equal", "allclose"):
            raise NeedsValues("it branches on a value that depends on the weights")
        where = model_line(traceback.extract_stack())
        self.checks.append(self.recorder.add(ops.expect, (node, answer, where), {}, None))
        return answer

    def _sized_by_values(self, op: OpOverload, args: list[Tree], kwargs: Arguments) -> Tree:
        """Record an op such as `nonzero`. Its result's length is a symbol, measured anew for each call."""
        recorder, name = self.recorder, op_name(op)
        graph_args = symbolic(as_nodes(args))
        inputs = [leaf for leaf in leaves(graph_args) if isinstance(leaf, Node)]
        if name == "argwhere":
            return self._sized_by_values(aten.nonzero.default, args, {})
        if name in ("nonzero_numpy", "where"):
            positions = self._sized_by_values(aten.nonzero.default, args, {})
            return [record(recorder, aten.select.int, positions, 1, dim) for dim in range(args[0].dim())]
        if name in ("index", "masked_select"):
            return self._by_mask(op, *args)
        if not all(info(node).parameter_free for node in inputs):
            if op is aten.nonzero.default and (places := self.expert_loops.nonzero(inputs[0])) is not None:
                return places
            raise NeedsValues(f"the size of {name}'s result depends on the weights")
        # Each layer may ask the same of one mask. One symbol for them all keeps the sizes simple.
        call = repr((op, graph_args, kwargs))
        if call not in self._probes:
            self._probes[call] = recorder.add(op, graph_args, kwargs, None, parameter_free=True)
        probe = self._probes[call]
        example = run_node(probe, {node: recorder.example(node) for node in inputs}, recorder.sizes)
        if isinstance(example, tuple):  # as from `unique`, with the inverse and the counts
            return tuple(self._measured_result(probe, position, x) for position, x in enumerate(example))
        if not isinstance(example, torch.Tensor) or (example.dim() != 1 and op is not aten.nonzero.default):
            raise NeedsValues(f"the size of {name}'s result depends on the values")
        spec = recorder.spec_of([recorder.measure(probe, 0, len(example)), *example.shape[1:]], example.dtype)
        if _are_exact(inputs):
            op, kwargs = _with_length(op, inputs, kwargs, symbolic(spec.size[0]))
        return wrap(recorder, recorder.add(op, graph_args, kwargs, spec, parameter_free=True))

    def _measured_result(self, results: Node, position: int, example: torch.Tensor) -> ProxyTensor:
        """Record one of the results of an op, with sizes that are measured anew for each call."""
        recorder, args = self.recorder, (results, position)
        probe = recorder.add(operator.getitem, args, {}, None, parameter_free=True)
        size = [recorder.measure(probe, dim, length) for dim, length in enumerate(example.shape)]
        spec = recorder.spec_of(size, example.dtype)
        return wrap(recorder, recorder.add(operator.getitem, args, {}, spec, parameter_free=True))

    def _by_mask(self, op: OpOverload, x: ProxyTensor, selector: Tree) -> ProxyTensor:
        """Record selecting by a mask as indexing by the mask's nonzero positions."""
        if op_name(op) == "masked_select":
            x, mask = self._call(aten.broadcast_tensors.default, [[x, selector]], {})
            selector = [mask]
        indices: list[ProxyTensor | None] = []
        for index in selector:
            if _is_mask(index):
                indices += self._sized_by_values(aten.where.default, [index], {})
            else:
                indices.append(index)
        return record(self.recorder, aten.index.Tensor, x, indices)


def active_tracing() -> TracingMode | None:
    """Return this thread's trace. Other threads and opaque modules' trial runs see the patches too."""
    mode = torch_private.active_mode()
    return mode if isinstance(mode, TracingMode) else None


def _cast_operand(x: ProxyTensor, dtype: torch.dtype) -> ProxyTensor:
    """Return an operand as autocast hands it on, which does not change its device."""
    result = cast(x, dtype)
    result.is_on_host = x.is_on_host
    return result


def _are_exact(nodes: list[Node]) -> bool:
    """Return whether nodes have the same values on every device, as they do if no float is computed."""
    computed = (info(node) for node in ancestors(nodes) if node.op == "call_function")
    return not any(
        facts.value is not None and is_differentiable(facts.value.dtype) and not facts.alias
        for facts in computed
    )


def _with_length(
    op: OpOverload, inputs: list[Node], kwargs: Arguments, length: Size
) -> tuple[OpOverload, Arguments]:
    """Tell an op its result's length, which the guards have measured. A GPU would stop the host for it."""
    if op is aten.nonzero.default and value(inputs[0]).shape:
        return aten.nonzero_static.default, {"size": length}
    return op, kwargs | {"output_size": length} if op_name(op) == "repeat_interleave" else kwargs


def _is_mask(index: ProxyTensor | None) -> bool:
    return index is not None and index.dtype == torch.bool


def _map_floats(arg: object, change: Callable[[ProxyTensor], ProxyTensor]) -> Tree:
    if isinstance(arg, list):
        return [_map_floats(item, change) for item in arg]
    return change(arg) if isinstance(arg, ProxyTensor) and arg.is_floating_point() else arg


def _if_finite(node: Node) -> bool | None:
    """Return what a flag is when all values are finite, or None if that does not decide it."""
    name = op_name(node.target) if node.op == "call_function" else ""
    if name in ("isfinite", "isinf", "isnan"):
        return name == "isfinite"
    if name in ("eq", "ne", "gt") and node.args[1] == 0 and op_name(operands(node)[0].target) == "sum":
        is_counted = _if_finite(operands(operands(node)[0])[0])  # as in `x.isnan().sum() == 0`
        return None if is_counted is None else is_counted != (name == "eq")
    if name not in _LOGIC:
        return None
    answers = [_if_finite(operand) for operand in node.all_input_nodes]
    return None if None in answers else _LOGIC[name](answers)


_LOGIC: dict[str, Callable[[list[bool | None]], bool]] = {
    **dict.fromkeys(("any", "__or__", "bitwise_or", "logical_or"), any),
    **dict.fromkeys(("all", "__and__", "bitwise_and", "logical_and"), all),
    **dict.fromkeys(("bitwise_not", "logical_not"), lambda answers: not answers[0]),
}
