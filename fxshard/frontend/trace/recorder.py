"""Builds the graph: one node for each op, with shapes from fake tensors and values where they are known."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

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
    is_random,
    leaves,
    may_draw,
    requiring_grad,
    starts_autograd,
    substitute,
)
from fxshard.core.sizes import concrete, evaluate, plain

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
CPU = torch.device("cpu")


class NeedsValues(BaseException):
    """What happens next depends on values that follow from the weights.

    No `Exception`, or a model that catches those would be traced along its fallback.
    """


@dataclass(frozen=True, eq=False)
class Spec:
    """One object for each shape, strides and dtype, so that a repeated block's ops are looked up."""

    fake: torch.Tensor
    value: Value
    size: tuple[Any, ...]
    stride: tuple[Any, ...]


def takes_symbol(number: int | float) -> bool:
    """Return whether a number can be symbolic. Sizes of 0 and 1 broadcast and lay out differently."""
    return math.isfinite(number) if isinstance(number, float) else number not in (0, 1)


def symbolic(arg: Any) -> Any:
    """An argument as the graph holds it."""
    if isinstance(arg, SYMBOLIC):
        return plain(torch_private.expression(arg))
    if isinstance(arg, list | tuple):
        return [symbolic(item) for item in arg]
    return DEVICE if isinstance(arg, torch.device) else arg


def on_values(arg: Any, values: dict[Node, Any], sizes: dict[str, int]) -> Any:
    """An argument as a real call on the CPU takes it."""
    if isinstance(arg, Node):
        return values[arg]
    if isinstance(arg, list | tuple):
        return [on_values(item, values, sizes) for item in arg]
    return CPU if arg is DEVICE else evaluate(arg, sizes)


def run_node(node: Node, values: dict[Node, Any], sizes: dict[str, int]) -> Any:
    kwargs = {key: on_values(arg, values, sizes) for key, arg in node.kwargs.items()}
    return node.target(*on_values(node.args, values, sizes), **kwargs)  # type: ignore[operator]


class Recorder:
    def __init__(self) -> None:
        self.graph = Graph()
        self.shapes = ShapeEnv(duck_shape=False)
        self.fake_mode = torch_private.FakeTensorMode(shape_env=self.shapes)
        self.fake_mode.cache_enabled = False  # ours is enough, and filling it would double the time
        self.modules = [""]  # the paths of the modules being called
        self.sizes: dict[str, Any] = {}
        self.values: dict[Node, Any] = {}  # the example's, of inputs and constants and what was asked for
        self.constants: dict[str, torch.Tensor] = {}
        self.measured: dict[str, tuple[Node, int | None]] = {}
        self.expected: list[tuple[Node, Any]] = []  # values on which the model branched
        self.conditions: list[sympy.Basic] = []  # guards on sizes that leave their symbols in the graph
        self.trainable: set[str] | None = None  # the weights' names; None if the call needs no gradients
        self._specs: dict[Any, Spec] = {}
        self._inferred: dict[Any, Any] = {}
        self._viewable: dict[Any, bool] = {}
        self._made: dict[Any, Node] = {}

    def symbol(self, example: int | float) -> Any:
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

    def pin(self, number: Any) -> Any:
        """Return a symbolic number's example. The trace then stands only for calls that have this value."""
        example = torch_private.example_of(number)
        expression = torch_private.expression(number)
        if isinstance(number, torch.SymBool):
            self.conditions.append(expression if example else sympy.Not(expression))
        else:
            self.conditions.append(sympy.Eq(expression, example, evaluate=False))
        return example

    def spec(self, fake: torch.Tensor) -> Spec:
        size, stride = tuple(fake.shape), fake.stride()
        key = (tuple(symbolic(size)), tuple(symbolic(stride)), fake.dtype)
        if key not in self._specs:
            self._specs[key] = Spec(fake, Value(key[0], fake.dtype), size, stride)
        return self._specs[key]

    def spec_of(self, size: Sequence[Any], dtype: torch.dtype) -> Spec:
        key = (tuple(symbolic(size)), dtype)
        if key not in self._specs:
            with torch_private.untraced(), self.fake_mode:
                self._specs[key] = self.spec(torch.empty(size, dtype=dtype))
        return self._specs[key]

    def add(self, target: Any, args: Any, kwargs: Any, spec: Spec | None, **about: Any) -> Node:
        made = Info(spec.value if spec else None, self.modules[-1], **about)
        node = add_node(self.graph, target, tuple(args), made, **kwargs)
        node.meta["spec"] = spec
        return node

    def spec_with_strides(self, example: torch.Tensor) -> Spec:
        """Return the spec of a tensor with exactly the example's sizes and strides."""
        with torch_private.untraced(), self.fake_mode:
            return self.spec(torch.empty_strided(example.shape, example.stride(), dtype=example.dtype))

    def can_view(self, spec: Spec, size: Sequence[Any]) -> bool:
        """Return whether a reshape is a view for the example. On symbolic sizes torch may not see that."""
        key = spec, tuple(symbolic(size))
        if key not in self._viewable:
            old, strides, new = (
                concrete(symbolic(each), self.sizes) for each in (spec.size, spec.stride, size)
            )
            with torch_private.untraced():
                example = torch.empty_strided(old, strides, device="meta")
                self._viewable[key] = torch_private.share_storage(example, example.reshape(new))
        return self._viewable[key]

    def laid_out(self, node: Node, spec: Spec) -> Node:
        """Return a node's value with the strides that it has in a real run.

        The graph leaves out copies, but strides decide which later results are views. The node that is
        added here serves that inference alone, and finishing drops it.
        """
        if node.meta["spec"] is spec:
            return node
        return self.add(
            aten.alias.default, (node,), {}, spec, parameter_free=info(node).parameter_free, alias=True
        )

    def constant(self, tensor: torch.Tensor, name: str | None = None) -> Node:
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

    def call(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], infer: Any = None) -> Any:
        """Record `op` on nodes. `infer` stands in for it on fake tensors. Returns a node for each result."""
        held = symbolic(args)
        named = {key: symbolic(arg) for key, arg in kwargs.items()}
        inputs = [leaf for leaf in leaves(held) if isinstance(leaf, Node)]
        key = (op, _key(held), *((name, _key(arg)) for name, arg in named.items()))
        if key not in self._inferred:
            self._inferred[key] = self._infer(infer or op, args, kwargs, inputs)
        specs, viewed = self._inferred[key]
        free = all(info(node).parameter_free for node in inputs)
        # Masks and position tables are often built again by every block, and casts by every consumer.
        repeat = (key, *inputs) if not may_draw(op, tuple(held), named) else None
        if repeat in self._made:
            return self._made[repeat]
        if isinstance(specs, Spec):
            result: Any = self.add(op, held, named, specs, parameter_free=free, alias=viewed == 0)
            result.meta["viewed"] = viewed
        else:
            several = self.add(op, held, named, None, parameter_free=free)
            result = [
                self.add(operator.getitem, (several, i), {}, s, parameter_free=free)
                for i, s in enumerate(specs)
            ]
            for part, operand in zip(result, viewed):
                part.meta["viewed"] = operand
        if repeat:
            self._made[repeat] = result
        return result

    def forget_calls(self) -> None:
        """Let later calls make nodes of their own, even where an earlier one has computed the same."""
        self._made.clear()

    def infer(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Spec:
        """The result that `op` would have, without recording it."""
        key = (op, _key(symbolic(args)), *((name, _key(symbolic(arg))) for name, arg in kwargs.items()))
        if key not in self._inferred:
            self._inferred[key] = self._infer(op, args, kwargs, [])
        return self._inferred[key][0]

    def _infer(self, op: Callable[..., Any], args: Any, kwargs: Any, inputs: list[Node]) -> Any:
        """Return the results' specs, and for each the position of the operand that it is a view of."""
        with torch_private.inferring_shapes(self.fake_mode), torch.autocast("cpu", enabled=False):
            made = op(*substitute(tuple(args), lambda node: node.meta["spec"].fake), **kwargs)

        def viewed(result: torch.Tensor) -> int | None:
            shared = [torch_private.share_storage(result, node.meta["spec"].fake) for node in inputs]
            return shared.index(True) if any(shared) else _declared_view(op)

        if not isinstance(made, torch.Tensor):
            return [self.spec(each) for each in made], [viewed(each) for each in made]
        return self.spec(made), viewed(made)

    def example(self, node: Node, random: float | None = None) -> Any:
        """The value that a node has for the example. `random` replaces every uniform draw."""
        if not info(node).parameter_free:
            raise NeedsValues("it reads a value that depends on the weights")
        values = self.values if random is None else dict(self.values)
        needed = [] if node in values else sorted(ancestors([node]) - values.keys())
        with torch_private.untraced(), torch.autocast("cpu", enabled=False):
            for each in needed:
                if not is_random(each.target, each.args, each.kwargs):
                    values[each] = run_node(each, values, self.sizes)
                elif random is not None and each.target is aten.rand.default:
                    values[each] = torch.full(on_values(each.args[0], values, self.sizes), random)
                else:
                    raise NeedsValues("it reads a random value")
        return values[node]

    def learns(self, node: Node) -> bool:
        """Whether autograd would follow this node."""
        if self.trainable is None or info(node).parameter_free:
            return False
        return node in requiring_grad(
            self.graph, lambda start: starts_autograd(start, self.trainable or set())
        )

    def measure(self, node: Node, dim: int | None, example: int | float) -> Any:
        """Return a number that follows from the inputs' values: a node's length in `dim`, or its item."""
        size = self.symbol(example)
        if not isinstance(size, SYMBOLIC):
            op, args = (aten.item.default, [node]) if dim is None else (aten.sym_size.int, [node, dim])
            self.expected.append((self.add(op, args, {}, None, parameter_free=True), size))
        else:
            self.measured[torch_private.expression(size).name] = (node, dim)
        return size


def _declared_view(op: Any) -> int | None:
    """Return the position of the operand that a custom op's schema says its results are views of.

    Its shape function may not show that. ATen's do, also where the schema says only "maybe" or nothing.
    """
    if not is_custom(op):
        return None
    tensors = [each for each in torch_private.schema(op).arguments if isinstance(each.type, torch.TensorType)]
    return next((position for position, each in enumerate(tensors) if each.alias_info is not None), None)


def _key(arg: Any) -> Any:
    if isinstance(arg, Node):
        return arg.meta["spec"]
    if isinstance(arg, list):
        return tuple(_key(item) for item in arg)
    # 1, 1.0 and True are equal, but promote differently.
    return arg if isinstance(arg, sympy.Basic) else (type(arg), arg)
