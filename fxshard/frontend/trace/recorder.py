"""Builds the graph: one node for each op, with shapes from fake tensors and values where they are known."""

import math
import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import sympy
import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from fxshard.core import torch_private
from fxshard.core.graph import (
    DEVICE,
    Info,
    Stored,
    Value,
    add_node,
    ancestors,
    aten,
    info,
    is_custom,
    is_opaque,
    is_random,
    leaves,
    may_draw,
    requiring_grad,
    starts_autograd,
    substitute,
)
from fxshard.core.sizes import Size, concrete, evaluate, plain
from fxshard.core.torch_private import OpOverload
from fxshard.frontend.trace.aliases import Arguments, Dim, Function, Number, SymbolicNumber, Tree
from fxshard.frontend.trace.quick_shapes import Operand, quick_result
from fxshard.frontend.trace.source_lines import Method

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
CPU = torch.device("cpu")


class NeedsValues(BaseException):
    """What happens next depends on values that follow from the weights.

    No `Exception`, or a model that catches those would be traced along its fallback.
    """


@dataclass(frozen=True, eq=False)
class Spec:
    """The shape, strides and dtype of a tensor.

    There is one object for each combination, so that the ops of a repeated block are looked up, not inferred.
    """

    fake: torch.Tensor
    value: Value
    size: tuple[Dim, ...]
    stride: tuple[Dim, ...]


class _Inferred(NamedTuple):
    """What is inferred for one result of an op."""

    spec: Spec
    viewed: int | None = None  # the position, among the op's tensors, of the one whose memory it shares


class FailedCall(NamedTuple):
    """An op that raised on fake tensors, with its arguments as the graph would hold them."""

    op: Function
    args: Sequence[Tree]
    kwargs: Arguments
    error: Exception


_INFERRED = "inferred"  # the key in `node.meta`, on the recorded nodes that stand for one tensor


def node_spec(node: Node) -> Spec:
    """Return the spec of a recorded node."""
    return node.meta[_INFERRED].spec


def viewed_operand(node: Node) -> int | None:
    """Return the position of the operand that a recorded node is a view of, or None."""
    return node.meta[_INFERRED].viewed


def takes_symbol(number: int | float) -> bool:
    """Return whether a number can be symbolic. Sizes of 0 and 1 broadcast and lay out differently."""
    return math.isfinite(number) if isinstance(number, float) else number not in (0, 1)


def symbolic(arg: object) -> Tree:
    """Return an argument as the graph holds it, with sympy expressions for symbolic numbers."""
    if isinstance(arg, SYMBOLIC):
        return plain(torch_private.expression(arg))
    if isinstance(arg, list | tuple):
        return [symbolic(item) for item in arg]
    return DEVICE if isinstance(arg, torch.device) else arg


def on_values(arg: Tree, values: dict[Node, Tree], sizes: dict[str, int]) -> Tree:
    """Return an argument of the graph as a real call on the CPU takes it."""
    if isinstance(arg, Node):
        return values[arg]
    if isinstance(arg, list | tuple):
        return [on_values(item, values, sizes) for item in arg]
    return CPU if arg is DEVICE else evaluate(arg, sizes)


def run_node(node: Node, values: dict[Node, Tree], sizes: dict[str, int]) -> Tree:
    """Compute a node on the CPU from the values of its operands."""
    assert callable(node.target)
    kwargs = {key: on_values(arg, values, sizes) for key, arg in node.kwargs.items()}
    return node.target(*on_values(node.args, values, sizes), **kwargs)


class Recorder:
    """Holds the graph of one trace as it grows, with its symbols and all that it has assumed."""

    def __init__(self, device_type: str) -> None:
        self.device_type = device_type  # of the ranks
        self.graph = Graph()
        self.shapes = ShapeEnv(duck_shape=False)
        self.fake_mode = torch_private.FakeTensorMode(shape_env=self.shapes)
        self.fake_mode.cache_enabled = False  # ours is enough, and filling it would double the time
        self.modules = [""]  # the paths of the modules being called
        self.sizes: dict[str, Size] = {}  # the example's value of each symbol
        self.values: dict[Node, Tree] = {}  # the example's, of inputs and constants and what was asked for
        self.constants: dict[str, torch.Tensor] = {}
        self.measured: dict[str, tuple[Node, int | None]] = {}  # as in `Trace`
        self.expected: list[tuple[Node, object]] = []  # values on which the model branched
        self.value_readers: set[Method] = set()  # the methods that have turned a tensor into Python values
        self.conditions: list[sympy.Basic] = []  # guards on sizes that leave their symbols in the graph
        self.chunk_counts: dict[Size, Size] = {}  # what the model sees of each; see whole_chunks.py
        self.definitions: dict[Size, Size] = {}  # of the symbols for those counts
        self.loop_counts: set[str] = set()  # symbols that stay out of the trace; see expert_loops/
        self.has_folded_loops = False  # see loops.py
        self.collected: dict[Node, Dim] = {}  # how many tensors a node of a folded loop stands for in a list
        self.literals: set[Node] = set()  # the constants that the model has made from Python's numbers
        self.copied: set[Node] = set()  # those that also stand for a copy, which the graph leaves out
        self.without_gradient: set[Node] = set()  # those that have none, whichever weights are trainable
        self.has_host_tensors = False  # whether the model has moved a tensor off its device
        self.batch_symbol: str | None = None  # that of the number of rows, if it has one
        self.keeps_batch_symbol = False  # even if the model loops over the rows, as to place their images
        self.leaves_with_rows: set[int] = set()  # the inputs whose first dim is the batch's
        self.ragged_sizes: list[Dim] = []  # of inputs such as images
        self.grad = False  # whether the call runs with gradients on
        self.trainable: frozenset[str] = frozenset()  # the names of the weights that require grad
        self.depends_on_trainable = False  # whether anything has asked which tensors require grad
        self.failed_call: FailedCall | None = None  # the last op whose result could not be inferred
        self.storage_bytes: dict[Spec, Dim] = {}  # as torch has worked them out for proxy tensors
        self._has_fixed_sizes = False
        self._specs: dict[Hashable, Spec] = {}
        self._inferred: dict[Hashable, _Inferred | list[_Inferred]] = {}
        self._measures: dict[tuple[Node, int | None], Tree] = {}
        self._viewable: dict[Hashable, bool] = {}
        self._recorded: dict[Hashable, Node | list[Node]] = {}

    def symbol(self, example: int | float) -> Number:
        """Return a new symbolic number, or the example itself if it can't have a symbol."""
        if not takes_symbol(example):
            return example
        origin = torch_private.symbol_source(f"size{len(self.sizes)}")
        is_size = type(example) is int and example > 1
        create = self.shapes.create_symbol if is_size else self.shapes.create_unspecified_symbol
        symbol = create(example, origin, DimDynamic.DYNAMIC)
        self.sizes[symbol.name] = example
        if isinstance(example, float):
            return self.shapes.create_symfloatnode(symbol, hint=example, source=origin)
        return self.shapes.create_symintnode(symbol, hint=example, source=origin)

    def number(self, size: Size) -> Dim:
        """Return a size of the graph as the model sees it."""
        if isinstance(size, int):
            return size
        return self.shapes.create_symintnode(size, hint=evaluate(size, self.sizes))

    def pin(self, number: SymbolicNumber) -> int | float:
        """Return a symbolic number's example. The trace then stands only for calls that have this value."""
        example = torch_private.example_of(number)
        expression = torch_private.expression(number)
        if isinstance(number, torch.SymBool):
            self.conditions.append(expression if example else sympy.Not(expression))
        else:
            self.conditions.append(sympy.Eq(expression, example, evaluate=False))
        return example

    def rows_to_loop_over(self, size: Dim) -> int | None:
        """Return the example's rows if `size` is the batch's, which keeps its symbol in a Python loop."""
        return int(self.pin(size)) if isinstance(size, torch.SymInt) and self._is_kept_batch(size) else None

    def _is_kept_batch(self, size: Dim) -> bool:
        if not self.keeps_batch_symbol or not isinstance(size, torch.SymInt):
            return False
        batch = [each for each in torch_private.symbols_of(self.shapes) if each.name == self.batch_symbol]
        return self.shapes.replace(torch_private.expression(size)) in map(self.shapes.replace, batch)

    def _follows_from_rows(self, node: Node) -> bool:
        """Return whether a node is computed from the rows' own inputs alone, as a count of tokens is."""
        leaves_read = {info(step).leaf for step in ancestors([node]) if step.op == "placeholder"}
        return self.keeps_batch_symbol and bool(leaves_read) and leaves_read <= self.leaves_with_rows

    def fix_ragged_sizes(self) -> None:
        """Give up the symbols of inputs such as images, as the model reads numbers such as their grid.

        Its loops and slices then fix these sizes sooner or later, and until then symbols only take time.
        """
        while self.ragged_sizes:
            if not self._is_kept_batch(size := self.ragged_sizes.pop()):
                int(size)
            self._has_fixed_sizes = True

    def spec(self, fake: torch.Tensor) -> Spec:
        """Return the one spec that stands for a fake tensor."""
        if self._has_fixed_sizes:
            fake = self._without_fixed_symbols(fake)
        size, stride = tuple(fake.shape), fake.stride()
        key = (tuple(symbolic(size)), tuple(symbolic(stride)), fake.dtype)
        if key not in self._specs:
            self._specs[key] = Spec(fake, Value(key[0], fake.dtype), size, stride)
        return self._specs[key]

    def _without_fixed_symbols(self, fake: torch.Tensor) -> torch.Tensor:
        """Return a fake tensor with numbers for the sizes that guards have fixed, which infers faster."""

        def is_fixed(size: Dim) -> bool:
            return (
                isinstance(size, torch.SymInt)
                and self.shapes.replace(torch_private.expression(size)).is_number
            )

        layout = fake.shape, fake.stride()
        if not any(map(is_fixed, leaves(layout))):
            return fake
        size, stride = ([int(n) if is_fixed(n) else n for n in part] for part in layout)
        with torch_private.untraced(), self.fake_mode:
            return torch.empty_strided(size, stride, dtype=fake.dtype)

    def spec_of(self, size: Sequence[Dim], dtype: torch.dtype, order: tuple[int, ...] | None = None) -> Spec:
        """Return the spec of a contiguous tensor, or of one whose dims lie in memory in another `order`."""
        key = (tuple(symbolic(size)), dtype, order)
        if key not in self._specs:
            with torch_private.untraced(), self.fake_mode:
                if order is None:
                    fake = torch.empty(size, dtype=dtype)
                else:
                    strides = [
                        math.prod(size[inner] for inner in order[at + 1 :]) for at in range(len(order))
                    ]
                    by_dim = [strides[order.index(dim)] for dim in range(len(order))]
                    fake = torch.empty_strided(size, by_dim, dtype=dtype)
                self._specs[key] = self.spec(fake)
        return self._specs[key]

    def add(
        self,
        target: Function | str,
        args: Sequence[Tree],
        kwargs: Arguments,
        spec: Spec | None,
        viewed: int | None = None,
        *,
        parameter_free: bool = False,
        alias: bool = False,
        stored: Stored | None = None,
        leaf: int | None = None,
    ) -> Node:
        """Append a node whose spec is known, or None if it is no single tensor. The keywords are `Info`'s."""
        node_info = Info(spec.value if spec else None, self.modules[-1], parameter_free, alias, stored, leaf)
        node = add_node(self.graph, target, tuple(args), node_info, **kwargs)
        if spec is not None:
            node.meta[_INFERRED] = _Inferred(spec, viewed)
        if self.grad and (parameter_free or self._passes_no_gradient(node)):
            self.without_gradient.add(node)
        return node

    def _passes_no_gradient(self, node: Node) -> bool:
        if node.op != "call_function" or is_opaque(node.target):
            return False
        return node.target is aten.detach.default or self.without_gradient.issuperset(node.all_input_nodes)

    def spec_with_strides(self, example: torch.Tensor) -> Spec:
        """Return the spec of a tensor with exactly the example's sizes and strides."""
        with torch_private.untraced(), self.fake_mode:
            return self.spec(torch.empty_strided(example.shape, example.stride(), dtype=example.dtype))

    def can_view(self, spec: Spec, size: Sequence[Dim]) -> bool:
        """Return whether a reshape is a view for the example. On symbolic sizes torch may not see that."""
        key = spec, tuple(symbolic(size))
        if key not in self._viewable:
            old, strides, new = (
                concrete(symbolic(sizes), self.sizes) for sizes in (spec.size, spec.stride, size)
            )
            with torch_private.untraced():
                example = torch.empty_strided(old, strides, device="meta")
                self._viewable[key] = torch_private.share_storage(example, example.reshape(new))
        return self._viewable[key]

    def laid_out(self, node: Node, spec: Spec) -> Node:
        """Return a node's value with the strides that it has in a real run.

        The graph leaves out copies, but strides decide which later results are views. The node that is
        added here serves that inference alone, and `finish` drops it.
        """
        if node_spec(node) is spec:
            return node
        return self.add(
            aten.alias.default, (node,), {}, spec, parameter_free=info(node).parameter_free, alias=True
        )

    def constant(self, tensor: torch.Tensor, name: str | None = None) -> Node:
        """Append a node that reads a real tensor."""
        name = name or f"constant_{len(self.constants)}"
        node = self.add(
            name,
            (),
            {},
            self.spec_of(tensor.shape, tensor.dtype),
            parameter_free=True,
            stored=Stored.CONSTANT,
        )
        self.constants[name], self.values[node] = tensor, tensor.cpu()
        return node

    def call(
        self, op: Function, args: Sequence[Tree], kwargs: Arguments, infer: Function | None = None
    ) -> Tree:
        """Record `op` on nodes, and return its node, or a list of them if it has several results.

        `infer` stands in for the op on fake tensors.
        """
        graph_args = symbolic(args)
        graph_kwargs = {name: symbolic(arg) for name, arg in kwargs.items()}
        inputs = [leaf for leaf in leaves(graph_args) if isinstance(leaf, Node)]
        key = (op, _key(graph_args), *((name, _key(arg)) for name, arg in graph_kwargs.items()))
        if key not in self._inferred:
            self._inferred[key] = self._infer(op, args, kwargs, inputs, infer)
        if may_draw(op, tuple(graph_args), graph_kwargs):
            return self._add_call(op, graph_args, graph_kwargs, inputs, self._inferred[key])
        # Masks and position tables are often built again by every block, and casts by every consumer.
        same_call = (key, *inputs)
        if same_call not in self._recorded:
            self._recorded[same_call] = self._add_call(
                op, graph_args, graph_kwargs, inputs, self._inferred[key]
            )
        return self._recorded[same_call]

    def _add_call(
        self,
        op: Function,
        args: Sequence[Tree],
        kwargs: Arguments,
        inputs: list[Node],
        inferred: _Inferred | list[_Inferred],
    ) -> Node | list[Node]:
        parameter_free = all(info(node).parameter_free for node in inputs)
        if isinstance(inferred, _Inferred):
            spec, viewed = inferred
            return self.add(op, args, kwargs, spec, viewed, parameter_free=parameter_free, alias=viewed == 0)
        results = self.add(op, args, kwargs, None, parameter_free=parameter_free)
        return [
            self.add(operator.getitem, (results, index), {}, spec, viewed, parameter_free=parameter_free)
            for index, (spec, viewed) in enumerate(inferred)
        ]

    def forget_calls(self) -> None:
        """Let later calls make nodes of their own, even where an earlier one has computed the same."""
        self._recorded.clear()

    def infer(self, op: Function, args: Sequence[Tree], kwargs: Arguments) -> Tree:
        """Return the spec that `op`'s result would have, or a list of them, without recording it."""
        key = (op, _key(symbolic(args)), *((name, _key(symbolic(arg))) for name, arg in kwargs.items()))
        if key not in self._inferred:
            self._inferred[key] = self._infer(op, args, kwargs, [])
        inferred = self._inferred[key]
        return inferred.spec if isinstance(inferred, _Inferred) else [result.spec for result in inferred]

    def _infer(
        self,
        op: Function,
        args: Sequence[Tree],
        kwargs: Arguments,
        inputs: list[Node],
        infer: Function | None = None,
    ) -> _Inferred | list[_Inferred]:
        """Run an op on fake tensors, or `infer` in its place."""
        if infer is None and (quick := quick_result(op, [_as_operand(arg) for arg in args], kwargs)):
            return _Inferred(self.spec_of(quick.size, quick.dtype, quick.order), 0 if quick.is_view else None)
        try:
            with torch_private.inferring_shapes(self.fake_mode), torch.autocast("cpu", enabled=False):
                fakes = (infer or op)(*substitute(tuple(args), lambda node: node_spec(node).fake), **kwargs)
        except Exception as error:
            graph_kwargs = {name: symbolic(arg) for name, arg in kwargs.items()}
            self.failed_call = FailedCall(op, symbolic(args), graph_kwargs, error)
            raise

        def describe(fake: torch.Tensor) -> _Inferred:
            shared = [torch_private.share_storage(fake, node_spec(node).fake) for node in inputs]
            return _Inferred(self.spec(fake), shared.index(True) if any(shared) else _declared_view(op))

        return describe(fakes) if isinstance(fakes, torch.Tensor) else [describe(fake) for fake in fakes]

    def example(self, node: Node, random: float | None = None) -> Tree:
        """Return the value that a node has for the example. `random` replaces every uniform draw."""
        if not info(node).parameter_free:
            raise NeedsValues("it reads a value that depends on the weights")
        values = self.values if random is None else dict(self.values)
        needed = [] if node in values else sorted(ancestors([node]) - values.keys())
        with torch_private.untraced(), torch.autocast("cpu", enabled=False):
            for step in needed:
                if not is_random(step.target, step.args, step.kwargs):
                    values[step] = run_node(step, values, self.sizes)
                elif random is not None and step.target is aten.rand.default:
                    values[step] = torch.full(on_values(step.args[0], values, self.sizes), random)
                else:
                    raise NeedsValues("it reads a random value")
        return values[node]

    def fixed_number(self, node: Node) -> int | float | None:
        """Return the value of a scalar that is the same in every call, or None if it may differ."""

        def is_fixed(step: Node) -> bool:
            if step.op != "call_function":
                return step in self.literals
            settings = leaves([step.args, list(step.kwargs.values())])
            has_symbols = any(isinstance(setting, sympy.Basic) for setting in settings)
            return not has_symbols and not may_draw(step.target, step.args, step.kwargs)

        if not info(node).parameter_free or not all(map(is_fixed, ancestors([node]))):
            return None
        with torch_private.untraced():
            return self.example(node).item()

    def requires_grad(self, node: Node) -> bool:
        """Return whether autograd would follow this node."""
        if not self.grad or info(node).parameter_free:
            return False
        self.depends_on_trainable = True
        return node in requiring_grad(self.graph, partial(starts_autograd, trainable=set(self.trainable)))

    def measure(self, node: Node, dim: int | None, example: int | float) -> Tree:
        """Return a number that follows from the inputs' values: a node's length in `dim`, or its item."""
        if dim is None and isinstance(example, int) and not self._follows_from_rows(node):
            self.fix_ragged_sizes()
        if (node, dim) in self._measures and not self._has_fixed_sizes:
            return self._measures[node, dim]
        size = self._measures[node, dim] = example if self._has_fixed_sizes else self.symbol(example)
        if not isinstance(size, SYMBOLIC):
            op, args = (aten.item.default, [node]) if dim is None else (aten.sym_size.int, [node, dim])
            self.expected.append((self.add(op, args, {}, None, parameter_free=True), size))
        else:
            self.measured[torch_private.expression(size).name] = (node, dim)
        return size


def _as_operand(arg: Tree) -> Tree:
    if not isinstance(arg, Node):
        return arg
    spec = node_spec(arg)
    return Operand(spec.size, spec.stride, spec.value.dtype)


def _declared_view(op: Function) -> int | None:
    """Return the position of the operand that a custom op's schema says its results are views of.

    Its shape function may not show that. ATen's do, also where the schema says only "maybe" or nothing.
    """
    if not isinstance(op, OpOverload) or not is_custom(op):
        return None
    tensors = [
        argument
        for argument in torch_private.schema(op).arguments
        if isinstance(argument.type, torch.TensorType)
    ]
    return next(
        (position for position, argument in enumerate(tensors) if argument.alias_info is not None), None
    )


def _key(arg: object) -> Hashable:
    """Return all that the spec of an op's result can depend on in an argument."""
    if isinstance(arg, Node):
        return node_spec(arg)
    if isinstance(arg, list):
        return tuple(_key(item) for item in arg)
    # 1, 1.0 and True are equal, but promote differently.
    return arg if isinstance(arg, sympy.Basic) else (type(arg), arg)
