"""A split weight as the whole tensor that `module.weight` gives.

It holds no values. Each op that reads it gathers them, and each op that writes to it sends them back to the
slices. A view of it is another such tensor, so a write through the view arrives too. To autograd it is
computed from the slices, which is how gradients reach them.

An encoded weight reads decoded, and refuses writes.
"""

import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import Tensor, nn

from fxshard.core import torch_private
from fxshard.core.errors import FxshardError
from fxshard.core.ops.context import Context
from fxshard.core.torch_private import OpOverload, tree_leaves, tree_map_only
from fxshard.runtime.engine import Engine
from fxshard.runtime.params.store import WeightSlice
from fxshard.runtime.tree.callers import is_called_by_peft

View = Callable[[Any], Any]


class _Memory:
    """Stands for the memory that a weight's `.data` and views share with it.

    Assigning to `.data` gives a plain weight other memory, and leaves them the old values.
    """

    old_values: Tensor | None = None


@dataclass(frozen=True, eq=False)
class _Source:
    """Where a whole tensor's values come from."""

    engine: Engine
    original: nn.Parameter  # the meta model's, which stays the same when a weight is renamed
    memory: _Memory | None = None  # None for the weight itself, which always has the present values
    gradients: Mapping[int, Tensor] | None = None  # by the id of each slice, if it is those that are meant
    views: tuple[View, ...] = ()

    @property
    def name(self) -> str:
        return self.engine.name_of(self.original)

    @property
    def slices(self) -> list[WeightSlice]:
        return self.engine.store.slices_of[self.name]

    @property
    def key(self) -> Hashable:
        """What is equal for sources that are views of one whole."""
        is_apart = self.memory is not None and self.memory.old_values is not None
        return id(self.original), id(self.gradients), id(self.memory) if is_apart else None

    def aliased(self) -> "_Source":
        """Return the source of a tensor that shares this one's present memory."""
        if self.memory is not None or self.gradients is not None:
            return self
        return replace(self, memory=self.engine.weight_aliases.setdefault(id(self.original), _Memory()))

    def check_writable(self) -> None:
        if self.engine.plan.weights[self.name].keeping.encoding is not None:
            raise FxshardError(
                f"{self.name} is quantised and frozen, so it can't be written. To merge an adapter, save it, "
                "and merge it with plain PEFT into the model that is not quantised."
            )

    def leave_aliases_behind(self) -> None:
        if (memory := self.engine.weight_aliases.pop(id(self.original), None)) is not None:
            memory.old_values = self.gather().clone()

    def gather(self) -> Tensor:
        engine = self.engine
        if self.memory is not None and self.memory.old_values is not None:
            return self.memory.old_values
        if self.gradients is not None:
            return engine.backend.gather(engine.store, self.name, self._data_of)
        return engine.last_gathered.gather(engine.backend, engine.store, self.name)

    def scatter(self, whole: Tensor) -> None:
        if self.memory is not None and self.memory.old_values is not None:
            return
        self.engine.last_gathered.forget()
        whole = self.engine.backend.first_ranks(whole)
        for weight_slice in self.slices:
            torch_private.copy_and_count(self._data_of(weight_slice.parameter), _part(whole, weight_slice))

    def viewed(self, whole: Tensor) -> Tensor:
        for view in self.views:
            whole = view(whole)
        return whole

    def of_gradients(self) -> "_Source":
        """Return the source of the gradient that the weight has now. A slice without one is given zeros."""
        parameters = [weight_slice.parameter for weight_slice in self.slices]
        gradients = {id(x): torch.zeros_like(x) if x.grad is None else x.grad for x in parameters}
        for parameter in parameters:
            parameter.grad = gradients[id(parameter)]
        return replace(self, gradients=gradients)

    def _data_of(self, parameter: nn.Parameter) -> Tensor:
        return parameter if self.gradients is None else self.gradients[id(parameter)]


def _part(whole: Tensor, weight_slice: WeightSlice) -> Tensor:
    return weight_slice.part_of(whole).to(weight_slice.parameter.device)


class WholeTensor(Tensor):
    """A split weight, its gradient, or a view of either."""

    source: _Source
    __torch_function__ = torch_private.NO_TORCH_FUNCTION

    @classmethod
    def of(cls, source: _Source) -> Self:
        like = source.viewed(source.original.detach())
        device = source.engine.backend.device
        tensor = torch_private.tensor_without_data(cls, like.shape, like.stride(), like.dtype, device)
        tensor.source = source
        return tensor

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]  # torch declares it as an instance method
        cls, op: OpOverload, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> object:
        kwargs = kwargs or {}
        if torch.Tag.inplace_view in op.tags:
            raise FxshardError(f"The shape of {args[0].source.name} can't be changed after compile().")
        if op.is_view and isinstance(args[0], WholeTensor):
            return _lazy_view(args[0].source.aliased(), lambda x: op(x, *args[1:], **kwargs))
        return _run_on_gathered(op, args, kwargs)

    def gathered(self) -> Tensor:
        """Return an ordinary tensor with these values, through which gradients reach the slices."""
        return self.clone()

    def __repr__(self) -> str:  # type: ignore[override]  # torch's takes a keyword of its own
        return repr(self.detach().clone())

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)

    def tolist(self) -> Any:
        return self.detach().clone().tolist()

    def numpy(self, *, force: bool = False) -> np.ndarray:
        array = self.clone().numpy(force=force)
        array.flags.writeable = False  # a write to it would not reach the slices
        return array

    def data_ptr(self) -> int:
        if is_called_by_peft():  # which only compares addresses, to find tied weights
            return id(self.source.original)
        raise FxshardError(
            f"{self.source.name} is split over the ranks, so it has no address. Use a clone()."
        )


def _lazy_view(source: _Source, view: View) -> WholeTensor | list[WholeTensor]:
    """Return the result of a view op, which may be several views, without reading any values."""
    viewed = replace(source, views=(*source.views, view))
    likes = viewed.viewed(source.original.detach())
    if isinstance(likes, Tensor):
        return WholeTensor.of(viewed)
    picks = (operator.itemgetter(index) for index in range(len(likes)))
    return [WholeTensor.of(replace(viewed, views=(*viewed.views, pick))) for pick in picks]


def _run_on_gathered(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
    wholes: dict[Hashable, Tensor] = {}
    stand_for: dict[int, WholeTensor] = {}  # by the id of an operand
    operands: list[Tensor] = []  # which keeps those ids taken

    def whole_of(source: _Source) -> Tensor:
        if source.key not in wholes:
            wholes[source.key] = source.gather()
        return wholes[source.key]

    def operand(x: WholeTensor) -> Tensor:
        operands.append(x.source.viewed(whole_of(x.source)))
        stand_for[id(operands[-1])] = x
        return operands[-1]

    written = list(_written(op, args, kwargs))
    for x in written:  # before the op, which may write to the gathered weight that is kept
        x.source.check_writable()
    real_args, real_kwargs = tree_map_only(WholeTensor, operand, (args, kwargs))
    result = op(*real_args, **real_kwargs)
    for x in written:
        x.source.scatter(whole_of(x.source))
    return tree_map_only(Tensor, lambda x: stand_for.get(id(x), x), result)


def _written(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[WholeTensor]:
    for position, argument in enumerate(torch_private.schema(op).arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            given = args[position] if position < len(args) else kwargs.get(argument.name)
            yield from (x for x in tree_leaves(given) if isinstance(x, WholeTensor))


class WholeWeight(WholeTensor):
    """The weight itself. What is a parameter's own, such as `grad`, is that of its slices."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> object:
        if function is torch.autograd.grad:
            raise FxshardError(
                "The model's calls read a split weight's slices, so autograd.grad() would miss them. "
                "Ask for the gradients of parameters(), or call backward() and read .grad."
            )
        with torch_private.plain_tensors():
            return function(*args, **kwargs or {})

    @property
    def requires_grad(self) -> bool:
        return self.source.engine.store.requires_grad(self.source.name)

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        self.source.engine.store.set_requires_grad(self.source.name, requires_grad)

    def requires_grad_(self, mode: bool = True) -> "WholeWeight":
        self.requires_grad = mode
        return whole_weight(self.source.engine, self.source.original)

    @property
    def data(self) -> Tensor:
        return WholeTensor.of(self.source.aliased())

    @data.setter
    def data(self, values: Tensor) -> None:
        self._check_matches(values)
        if (
            isinstance(values, WholeTensor)
            and values.source.key == self.source.key
            and not values.source.views
        ):
            return  # as after `weight.data += x`
        self.source.check_writable()
        values = values.detach().to(self.device, copy=True)
        self.source.leave_aliases_behind()
        self.source.scatter(values)

    @property
    def grad(self) -> Tensor | None:
        has_one = any(weight_slice.parameter.grad is not None for weight_slice in self.source.slices)
        has_one = self.source.engine.backend.on_any_rank(f"reading {self.source.name}.grad", has_one)
        return WholeTensor.of(self.source.of_gradients()) if has_one else None

    @grad.setter
    def grad(self, values: Tensor | None) -> None:
        if values is not None:
            self.source.check_writable()
            self._check_matches(values)
            values = values.detach().to(self.device, copy=True)
        for weight_slice in self.source.slices:
            weight_slice.parameter.grad = None
        if values is not None:
            self.source.of_gradients().scatter(values)

    @property
    def is_leaf(self) -> bool:  # type: ignore[override]  # torch declares it as writable
        return True

    def _check_matches(self, values: Tensor) -> None:
        if (values.shape, values.dtype) != (self.shape, self.dtype):
            raise FxshardError(
                f"{self.source.name} is a {self.dtype} tensor of shape {tuple(self.shape)}, and can't be "
                f"given a {values.dtype} one of shape {tuple(values.shape)}. Change that before compile()."
            )

    def register_hook(self, hook: object) -> NoReturn:
        raise FxshardError(f"{self.source.name} has a gradient on each rank. Hook the model's parameters().")

    register_post_accumulate_grad_hook = register_hook

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """Yield this process's slices, each under the ending of its name, such as `rank0`."""
        name = self.source.name
        for label, weight_slice in self.source.engine.store.slices.items():
            if weight_slice.name == name:
                yield label.removeprefix(name).removeprefix("."), weight_slice.parameter

    def parameters(self) -> Iterator[nn.Parameter]:
        return (parameter for _, parameter in self.named_parameters())

    def __getattr__(self, name: str) -> nn.Parameter:
        if name.startswith("rank") and name in (slices := dict(self.named_parameters())):
            return slices[name]
        raise AttributeError(name)

    def __deepcopy__(self, memo: dict[int, object]) -> nn.Parameter:
        return nn.Parameter(self.data.clone(), self.requires_grad)


class _FromSlices(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, source: _Source, anchor: Tensor, *slices: Tensor) -> Tensor:
        ctx.slices = source.slices
        return WholeWeight.of(source)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Under torchrun every rank has computed the whole gradient, so nothing is sent."""
        return None, None, *(_part(grad, weight_slice) for weight_slice in ctx.slices)


def whole_weight(engine: Engine, original: nn.Parameter) -> WholeWeight:
    """Return one of the meta model's weights as the user sees it. This reads no values."""
    source = _Source(engine, original)
    requires_grad = engine.store.requires_grad(source.name)
    key = id(original), original.dtype, requires_grad
    if (weight := engine.whole_weights.get(key)) is None:  # while one is held, tied weights are one object
        with torch.inference_mode(False), torch.enable_grad():
            anchor = torch.empty(0, device="cpu", requires_grad=requires_grad)  # for a rank without slices
            weight = _FromSlices.apply(source, anchor, *(each.parameter for each in source.slices))
        torch_private.mark_as_parameter(weight)
        engine.whole_weights[key] = weight
    assert isinstance(weight, WholeWeight)
    return weight
