"""A module of the split model, which stands for one of the meta model's.

A proxy is an instance of its original's class, so that class's methods run on it. Its attributes and buffers
are the original's, its weights read as whole tensors, and calling it runs the original's graph on the ranks.

A hook of the user's must see real tensors in every call, which no graph can give it. So the modules above a
hook run their `forward` as Python, and each of their children that has none below it is a call of its own.
"""

import copy
import dataclasses
import functools
import types
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, Self, SupportsIndex

import torch
from torch import Tensor, nn
from transformers import GenerationMixin

from fxshard.core import torch_private
from fxshard.core.errors import FxshardError, Untraceable
from fxshard.core.torch_private import BUFFERS, CALL_HOOKS, CHILDREN, PARAMETERS
from fxshard.frontend import hf_private
from fxshard.frontend.trace.python_state import SCALARS, Snapshot
from fxshard.runtime.engine import Engine
from fxshard.runtime.params.peft_state import state_for_peft
from fxshard.runtime.params.state_dict import (
    SLICES_OF,
    full_state_dict,
    has_whole_parameters,
    holder_of,
    load,
)
from fxshard.runtime.params.store import IDLE_PARAMETER
from fxshard.runtime.tree import weight_edits
from fxshard.runtime.tree.callers import is_called_by_peft
from fxshard.runtime.tree.stand_ins import KeptOutside, NotThere
from fxshard.runtime.tree.tree import ORIGINAL, TREE, Tree, needs_python
from fxshard.runtime.tree.whole_weight import WholeTensor

_DATA = (*SCALARS, Tensor, list, tuple, dict, set, types.FunctionType, functools.partial)
_NAMES_OF_TORCH = frozenset([*vars(nn.Module), *vars(nn.Module())]) - {"training"}
_NAMES_OF_GENERATION = frozenset(name for name, x in vars(GenerationMixin).items() if callable(x))


class Loaded(NamedTuple):
    """What `load_state_dict` returns."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Proxy(torch_private.ModuleWithPublicHooks):
    """Stands for `_original`, a module of the meta model."""

    _tree: Tree
    _original: nn.Module
    _own_names: ClassVar[frozenset[str]]  # that are the proxy's, whatever the original has under them

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        ours = [vars(base) for base in cls.__mro__ if base.__module__.startswith("fxshard.")]
        cls._own_names = frozenset(
            name for names in ours for name in (*names, *names.get("__annotations__", ()))
        )

    @property
    def _engine(self) -> Engine:
        self._tree.settle()
        return self._tree.engine

    @property
    def _path(self) -> str:
        return self._tree.path_of(self._original)

    # Calls.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._runs_python():
            return self._on_ranks(args, kwargs, with_hooks=True)
        # A class's own `__call__` is traced along with `forward`, so it runs here only if that does.
        call = super().__call__ if self._has_python_below() else types.MethodType(nn.Module.__call__, self)
        return call(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self._has_python_below():
            return self._on_ranks(args, kwargs, with_hooks=False)
        engine, original = self._engine, self._original
        own_forward = self._tree.outward(vars(original).get("forward"))
        args, kwargs = engine.on_result_device(args, kwargs)
        with self._tree.python_forward.running():
            return (own_forward or types.MethodType(type(original).forward, self))(*args, **kwargs)

    def _on_ranks(self, args: tuple[Any, ...], kwargs: dict[str, Any], with_hooks: bool) -> Any:
        args, kwargs = tuple(map(_with_values, args)), {key: _with_values(x) for key, x in kwargs.items()}
        if torch_private.has_global_hooks():
            self._engine.programs.warn_once(
                "A hook for all modules does not run in a split model. Register it on each module."
            )
        try:
            return self._engine.call(args, kwargs, self._path, with_hooks=with_hooks)
        except Untraceable as error:
            if self._is_a_model():
                raise
            self._tree.untraceable.add(self._original)
            self._engine.programs.warn_once(f"{self._path} runs as Python, with whole weights. {error}")
        return self(*args, **kwargs) if with_hooks else Proxy.forward(self, *args, **kwargs)

    def _runs_python(self) -> bool:
        """Return whether a call must run hooks, or some module's `forward`, as Python."""
        return self._has_python_below() or needs_python(self) or hf_private.is_capturing_outputs()

    def _has_python_below(self) -> bool:
        tree = self._tree
        tree.settle()
        tree.drop_removed_hooks()
        if tree.has_python_below(self._original) or self._original in tree.untraceable:
            return True
        # A forward that runs as Python collects hidden states through hooks, which must then run too.
        return hf_private.is_capturing_outputs() and any(
            vars(module)[kind]
            for child in self.children()
            for module in child.modules()
            for kind in CALL_HOOKS
        )

    # Attributes.

    def __getattribute__(self, name: str) -> Any:
        attributes = object.__getattribute__(self, "__dict__")
        if name not in attributes and ORIGINAL in attributes and name in vars(attributes[ORIGINAL]):
            tree, original = attributes[TREE], attributes[ORIGINAL]
            if tree.engine.programs.state.is_dropped(original, name):
                raise AttributeError(name)
            if name not in type(self)._own_names:
                return tree.python_forward.as_read(tree.outward(vars(original)[name]))
        return object.__getattribute__(self, name)

    def __getattr__(self, name: str) -> Any:
        attributes = vars(self)
        if ORIGINAL not in attributes:
            raise AttributeError(name)
        tree, original = attributes[TREE], attributes[ORIGINAL]
        if (weight := torch_private.own_parameters(original).get(name)) is not None:
            return tree.weight(weight)
        if name in attributes[BUFFERS]:
            return tree.python_forward.as_read(attributes[BUFFERS][name])
        if tree.engine.programs.state.is_dropped(original, name):
            raise NotThere(
                f"forward() stores a tensor in {self._dotted(name)}, and a split model does not keep it. "
                "Return it from forward(), or hold it in a buffer."
            )
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        attributes, original = vars(self), self._original
        if name == "__class__":
            raise FxshardError("A module's class can't be changed after compile(). Replace the module.")
        if name in (CHILDREN, PARAMETERS):  # as containers do to renumber their entries
            entries = dict(value)
            attributes[name].clear()
            attributes[name].update(entries)
        elif self._is_kept_outside(name, value):
            self._keep_outside(name, value)
        elif name in torch_private.own_parameters(original) or isinstance(value, nn.Parameter):
            self._set_weight(name, value)
        elif name in attributes[CHILDREN] or isinstance(value, nn.Module):
            self.add_module(name, value)
        elif self._belongs_to_proxy(name):
            self._override(name, value)
        else:
            self._pass_on(name, value)

    def _is_kept_outside(self, name: str, value: object) -> bool:
        """Return whether a new attribute is no part of the model, such as a trainer or a separate head.

        Tracing would have to copy it and follow its state.
        """
        original = self._original
        if isinstance(vars(original).get(name), KeptOutside):
            return True
        if self._belongs_to_proxy(name) or hasattr(original, name):
            return False
        if isinstance(value, nn.Module | nn.Parameter):
            is_container = isinstance(original, nn.Sequential | nn.ModuleList | nn.ModuleDict)
            return original is self._tree.engine.meta_model and not is_container
        return not _is_data(self._tree.inward(value))

    def _keep_outside(self, name: str, value: object) -> None:
        attributes = vars(self)
        attributes[name] = value
        vars(self._original)[name] = KeptOutside(self._dotted(name))
        if isinstance(value, nn.Module | nn.Parameter):
            attributes[CHILDREN if isinstance(value, nn.Module) else PARAMETERS].put(name, value)
            self._tree.engine.programs.warn_once(
                f"{name} was added after compile(), so it is among parameters() but no part of the split "
                "model. Saving, make_optimizer() and the norm under torchrun leave it out."
            )

    def _set_weight(self, name: str, weight: nn.Parameter | None) -> None:
        old = getattr(self, name, None)
        if self._tree.is_loading and weight is not None and old is not None and old.shape == weight.shape:
            old.data.copy_(weight.detach())
        elif weight is None or weight is not old:  # `weight += 1` assigns the same object
            vars(self)[PARAMETERS][name] = weight
            vars(self._original).pop(name, None)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        if not isinstance(module, nn.Module | None):
            raise FxshardError(
                f"{self._dotted(name)} is a module, and can't be given a {type(module).__name__}."
            )
        if module is not None and self._is_kept_outside(name, module):
            self._keep_outside(name, module)
            return
        vars(self)[CHILDREN][name] = module
        vars(self._original).pop(name, None)

    def _belongs_to_proxy(self, name: str) -> bool:
        """Return whether a name is fxshard's, torch's or of transformers' loop, and so in no trace."""
        if name in _NAMES_OF_TORCH or name in _NAMES_OF_GENERATION:
            return True
        return name in type(self)._own_names and (
            name not in vars(self._original) or hasattr(type(self), name)
        )

    def _override(self, name: str, value: object) -> None:
        """Set one of the proxy's own attributes, such as a wrapper around `forward`."""
        object.__setattr__(self, name, value)
        if name == "forward":
            if value == types.MethodType(type(self).forward, self):  # which is how a wrapper is undone
                del vars(self)[name]
            self._tree.note_python_changed()

    def _pass_on(self, name: str, value: Any) -> None:
        tree = self._tree
        value = tree.python_forward.as_stored(tree.inward(value))
        if any(isinstance(item, Proxy) for item in Snapshot(value, through_code=False).items.values()):
            raise FxshardError(
                f"{self._dotted(name)} can't refer to the split model. Set it before compile()."
            )
        setattr(self._original, name, value)
        if name in hf_private.ORIGIN_ATTRIBUTES:
            vars(self)[name] = value
        tree.engine.programs.state.restore(self._original, name)

    def __delattr__(self, name: str) -> None:
        attributes, original = vars(self), self._original
        is_outside = isinstance(vars(original).get(name), KeptOutside)
        if name in torch_private.own_parameters(original) and not self._tree.may_be_deleted(original, name):
            raise FxshardError(
                f"The weight {self._dotted(name)} can't be deleted after compile(). Do that before."
            )
        if name in attributes[CHILDREN] or name in attributes[PARAMETERS]:
            del attributes[CHILDREN if name in attributes[CHILDREN] else PARAMETERS][name]
        elif name not in attributes:
            delattr(original, name)
        attributes.pop(name, None)
        if is_outside:
            del vars(original)[name]
        self._tree.note_python_changed()

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *dir(self._original)})

    def _dotted(self, name: str) -> str:
        paths = (path for path, x in self._tree.engine.meta_model.named_modules() if x is self._original)
        return f"{next(paths, '')}.{name}".removeprefix(".")

    # What nn.Module does with a module's parts.

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        if self._is_a_model():
            self._tree.settle_if_slicing()
        return super().named_modules(*args, **kwargs)

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        """List the slices. PEFT seeks `target_parameters` among a module's own, and gets whole weights."""
        if recurse or not is_called_by_peft():
            return super().named_parameters(prefix, recurse, remove_duplicate)
        return ((name, self._tree.outward(x)) for name, x in self._original.named_parameters(prefix, False))

    def get_parameter(self, target: str) -> nn.Parameter:
        """Return a parameter by its name in `named_parameters`, or else a weight by its original name."""
        listed = dict(self.named_parameters(remove_duplicate=False))
        return listed[target] if target in listed else super().get_parameter(target)

    def named_slices(self, prefix: str = "") -> Iterator[tuple[str, nn.Parameter]]:
        """Yield what `named_parameters` does, but each slice under the name that its weight has."""
        suffixes = {id(each.parameter): each.suffix for each in self._engine.store.slices.values()}
        for name, parameter in self.named_parameters(prefix):
            yield name.removesuffix(suffixes.get(id(parameter), "")), parameter

    def train(self, mode: bool = True) -> Self:
        if not isinstance(mode, bool):
            raise FxshardError(f"train() takes True or False, not {mode!r}.")
        self._original.train(mode)
        for child in self.children():
            if not isinstance(child, Proxy):
                child.train(mode)
        return self

    def convert_tensors(self, convert: Callable[[Tensor], Tensor]) -> None:
        """Leave the ranks on their devices, and give the weights any other dtype."""

        def converted(dtype: torch.dtype) -> torch.dtype:
            return convert(torch.empty(0, dtype=dtype, device="cpu")).dtype

        unplaced = self._tree.unplaced(self._original)
        for weight in unplaced:
            weight.data = weight.data.to(converted(weight.dtype))
        if len(unplaced) < len(list(self._original.parameters())):
            weight_edits.convert(self._tree.engine, self._original, converted)

    def extra_repr(self) -> str:
        return self._original.extra_repr()

    def __repr__(self) -> str:
        return repr(self._original)

    def state_dict(
        self, *args: Any, destination: Any = None, prefix: str = "", keep_vars: bool = False
    ) -> Any:
        """Return copies of the original's tensors in one process, and this rank's slices under torchrun."""
        if args:  # which torch still takes
            return self.state_dict(**dict(zip(("destination", "prefix", "keep_vars"), args)))
        engine = self._engine
        wholes = state_for_peft(engine, self._path)
        if wholes is None and engine.backend.is_distributed:
            state = nn.Module.state_dict(self, destination=destination, prefix=prefix, keep_vars=keep_vars)
            state.pop(prefix + IDLE_PARAMETER, None)
            if not has_whole_parameters(engine.plan):
                torch_private.state_metadata(state).get(prefix[:-1], {})[SLICES_OF] = holder_of(engine)
            return state
        if wholes is None:
            wholes = full_state_dict(engine, self._path)
            engine.lost_writes.watch(wholes.values())
        state = OrderedDict() if destination is None else destination  # accelerate unties only that class
        state.update({prefix + key: tensor for key, tensor in wholes.items()})
        return state

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Take the original's keys and shapes, or what `state_dict` gave on this rank of this plan."""
        if not isinstance(state_dict, Mapping):
            raise FxshardError(
                f"load_state_dict() takes a dict of tensors, not a {type(state_dict).__name__}."
            )
        holder = torch_private.state_metadata(state_dict).get("", {}).get(SLICES_OF)
        return Loaded(*load(self._engine, self._path, state_dict, holder, strict))

    def load_own_state(
        self, state: Mapping[str, Any], prefix: str, metadata: Mapping[str, Any]
    ) -> tuple[list[str], list[str]]:
        """Load this module's own tensors for a module that contains the split model. It visits the rest."""
        submodules = torch_private.children(self._original)
        keys = {key: key.removeprefix(prefix) for key in state if key.startswith(prefix)}
        own_state = {
            name: state[key] for key, name in keys.items() if name.partition(".")[0] not in submodules
        }
        holder = metadata.get(SLICES_OF)
        lacking, extra = load(self._engine, self._path, own_state, holder, strict=False, recurse=False)
        return [prefix + name for name in lacking], [prefix + name for name in extra]

    # Copies.

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        if self._engine.backend.is_distributed:
            raise FxshardError(
                "Under torchrun a split model can't be pickled, since a rank has only its shards. "
                "Use save_checkpoint() or save_pretrained()."
            )
        return Tree.proxy, (self._tree, self._original), self.__getstate__()

    def __getstate__(self) -> dict[str, dict[str, Any]]:
        """Return what the user has attached to this proxy and those below it, such as hooks, by path."""
        made_anew = {TREE, ORIGINAL, "graphs", *vars(nn.Module())} - {
            *CALL_HOOKS,
            torch_private.BACKWARD_HOOK_KIND,
        }
        return {
            path: {name: item for name, item in vars(module).items() if name not in made_anew}
            for path, module in self.named_modules()
            if isinstance(module, Proxy)
        }

    def __setstate__(self, attached: dict[str, dict[str, Any]]) -> None:
        for path, attributes in attached.items():
            module = self.get_submodule(path)
            for name, item in attributes.items():
                if name in CALL_HOOKS:
                    vars(module)[name].reset(item)
                elif isinstance(item, nn.Module | nn.Parameter):
                    setattr(module, name, item)
                else:
                    vars(module)[name] = item
        self._tree.note_python_changed()

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        """Return a copy with weights of its own. That of a part of a model is an ordinary module."""
        if not self._is_a_model() and id(self._tree) not in memo:
            return self._plain_copy(memo)
        tree, original = copy.deepcopy((self._tree, self._original), memo)
        copied = memo[id(self)] = tree.proxy(original)
        copied.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return copied

    def _is_a_model(self) -> bool:
        """Return whether this is the whole model or a transformers model in it, and no mere layer."""
        return False

    def _plain_copy(self, memo: dict[int, Any]) -> nn.Module:
        tree = self._tree
        weights = {id(x): copy.deepcopy(tree.weight(x), memo) for x in self._original.parameters()}
        copied = copy.deepcopy(self._original, weights)
        memo |= {id(self.get_submodule(path)): module for path, module in copied.named_modules()}
        for path, attached in copy.deepcopy(self.__getstate__(), memo).items():
            vars(copied.get_submodule(path)).update(attached)
        return copied.to(tree.engine.backend.device)


def _with_values(argument: object) -> object:
    return argument.gathered() if isinstance(argument, WholeTensor) else argument


def _is_data(value: object) -> bool:
    """Return whether a value is made of plain data, such as a config, or is a method of the meta model."""
    if isinstance(value, types.MethodType) and isinstance(value.__self__, nn.Module):
        return True
    items = Snapshot(value, through_code=False).items.values()
    return all(isinstance(item, _DATA) or dataclasses.is_dataclass(item) for item in items)
