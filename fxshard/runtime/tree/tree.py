"""Keeps a split model's proxies and the meta model that is traced in step.

    what the user holds    proxies, whose parameters are slices and whose hooks are all there
    what is traced         the meta model: the same modules, with meta parameters and only the hooks that
                           can be traced

A module that the user puts into the tree, as PEFT does with its layers, is adopted: it becomes a proxy in
place, so that whoever made it can go on changing it. Its parameters stay as they are until the tree is next
used. Then the tree settles, and the engine places them on the ranks.
"""

import contextlib
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from fxshard.core import torch_private
from fxshard.core.errors import FxshardError
from fxshard.core.torch_private import BUFFERS, CALL_HOOKS, CHILDREN, PARAMETERS
from fxshard.frontend.hf_private import ORIGIN_ATTRIBUTES
from fxshard.frontend.load.hooks import Hook, UserHook, is_traced
from fxshard.frontend.load.source import Source
from fxshard.runtime.engine import Engine
from fxshard.runtime.params.restructuring import counterpart
from fxshard.runtime.params.store import IDLE_PARAMETER
from fxshard.runtime.tree.python_forward import PythonForward
from fxshard.runtime.tree.stand_ins import Sealed
from fxshard.runtime.tree.watched_dicts import WatchedDict
from fxshard.runtime.tree.weight_edits import take_up_structure
from fxshard.runtime.tree.whole_weight import WholeWeight, whole_weight

TREE, ORIGINAL = "_tree", "_original"  # the attributes that make a module a proxy
ProxyClasses = Callable[
    [type[nn.Module], bool], type[nn.Module]
]  # from a class, and whether it is the root's

# The meta model and its proxy have these very objects in common.
_SHARED = (BUFFERS, torch_private.UNSAVED_BUFFERS, *torch_private.HOOK_OPTIONS)


class Tree:
    """All that the proxies of one model share. It holds them weakly, so a dropped model is freed at once."""

    def __init__(self, engine: Engine, source: Source, example_inputs: Any, classes: ProxyClasses) -> None:
        self.engine, self.source, self.example_inputs, self._classes = engine, source, example_inputs, classes
        self.is_loading = False
        self.python_forward = PythonForward(engine)
        self.untraceable: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # originals that run as Python
        self._proxies: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        # By the id of a meta parameter: that one, and the user's, which has no place on the ranks yet.
        self._unplaced: dict[int, tuple[nn.Parameter, nn.Parameter]] = {}
        self._added = WeakTensorKeyDictionary()  # the meta parameters that came after compile()
        self._paths: dict[int, str] | None = None  # by the id of an original; None once the tree has changed
        self._inherited: list[tuple[UserHook, dict[int, Hook]]] = []  # each with its proxy's registry
        self._above_python: set[int] | None = set()  # the originals that have Python below them, by id

    def __reduce__(self) -> tuple[object, ...]:
        self.settle()
        return Tree, (self.engine, self.source, self.example_inputs, self._classes)

    # From the meta model to the proxies.

    def proxy(self, original: nn.Module) -> Any:
        if (proxy := self._proxies.get(id(original))) is None:
            proxy = object.__new__(self._classes(type(original), original is self.engine.meta_model))
            self._link(proxy, original)
        return proxy

    def _link(self, proxy: nn.Module, original: nn.Module) -> None:
        self._proxies[id(original)] = proxy
        attributes, originals = vars(proxy), vars(original)
        attributes.update(vars(nn.Module()), **{TREE: self, ORIGINAL: original})
        del attributes["training"]
        attributes.update({name: originals[name] for name in _SHARED})
        # PEFT looks for the base model's name in `__dict__`.
        attributes.update({name: originals[name] for name in ORIGIN_ATTRIBUTES if name in originals})
        attributes[CHILDREN] = WatchedDict(
            {
                name: child if child is None else self.proxy(child)
                for name, child in originals[CHILDREN].items()
            },
            partial(self._set_child, original),
            partial(self._delete_child, original),
        )
        attributes[PARAMETERS] = WatchedDict(
            self._parameters_of(original),
            partial(self._set_parameter, original),
            partial(self._delete_parameter, original),
        )
        for kind in CALL_HOOKS:
            traced = originals[kind]
            attributes[kind] = WatchedDict(
                {key: self.outward(hook) for key, hook in traced.items()},
                partial(self._set_hook, traced, kind),
                partial(self._delete_hook, traced),
                partial(_move_hook, traced),
            )
        if not self.engine.backend.is_distributed:
            reason = "A hook on a split model's state dict would never run. Register it before compile()."
            attributes.update({kind: Sealed(reason) for kind in torch_private.STATE_DICT_HOOKS})

    def _parameters_of(self, original: nn.Module) -> dict[str, nn.Parameter | None]:
        """Return a proxy's parameters: whole ones first, and then slices under names like `weight.rank0`."""
        wholes: dict[str, nn.Parameter | None] = {}
        slices: dict[str, nn.Parameter | None] = {}
        for name, weight in torch_private.own_parameters(original).items():
            if weight is None or id(weight) in self._unplaced:
                wholes[name] = None if weight is None else self._unplaced[id(weight)][1]
                continue
            for weight_slice in self.engine.store.slices_of[self.engine.name_of(weight)]:
                (slices if weight_slice.suffix else wholes)[name + weight_slice.suffix] = (
                    weight_slice.parameter
                )
        engine = self.engine
        if (
            original is engine.meta_model
            and engine.store.idle_parameters.keys() == engine.backend.devices.keys()
        ):
            (wholes[IDLE_PARAMETER],) = engine.store.idle_parameters.values()
        return wholes | slices

    def weight(self, original: nn.Parameter) -> Tensor:
        """Return a weight as a whole tensor: its parameter, where every process has one that is whole."""
        if id(original) in self._unplaced:
            return self._unplaced[id(original)][1]
        engine = self.engine
        name = engine.name_of(original)
        placement = engine.plan.weights[name]
        is_everywhere = not engine.backend.is_distributed or engine.plan.pipeline.are_all_ranks(
            placement.stages
        )
        if placement.dim is None and placement.keeping.is_plain and is_everywhere:
            return engine.store.slices_of[name][0].parameter
        return whole_weight(engine, original)

    def outward(self, item: Any) -> Any:
        """Return what the user sees of one of the meta model's attributes."""
        return _translated(item, self._outward_part)

    def _outward_part(self, part: nn.Module | Tensor) -> object:
        if isinstance(part, nn.Module):
            is_ours = id(part) in self._proxies or any(part is x for x in self.engine.meta_model.modules())
            return self.proxy(part) if is_ours else part
        return self.weight(part) if isinstance(part, nn.Parameter) and part.is_meta else part

    # From the proxies to the meta model.

    def inward(self, item: Any) -> Any:
        """Return what the meta model gets for an attribute that the user sets."""
        return _translated(item, self._inward_part)

    def _inward_part(self, part: nn.Module | Tensor) -> object:
        if isinstance(part, nn.Module):
            return vars(part)[ORIGINAL] if vars(part).get(TREE) is self else part
        return part.source.original if isinstance(part, WholeWeight) else part

    def _set_child(self, original: nn.Module, name: str, child: nn.Module | None) -> None:
        for module in () if child is None else child.modules():
            self._check_can_adopt(module)
        torch_private.children(original)[name] = None if child is None else self._adopted(child)
        self._paths = None

    def _delete_child(self, original: nn.Module, name: str) -> None:
        torch_private.children(original).pop(name, None)
        self._paths = None

    def _check_can_adopt(self, module: nn.Module) -> None:
        if vars(module).get(TREE, self) is not self:
            raise FxshardError("A part of one split model can't be put into another. Use a deepcopy() of it.")
        if TREE in vars(module):
            for weight in vars(module)[ORIGINAL].parameters(recurse=False):
                if id(weight) not in self._unplaced:
                    self.engine.name_of(weight)  # which raises if its values are gone
        elif any(x.is_meta for x in (*module.parameters(recurse=False), *module.buffers(recurse=False))):
            raise FxshardError(
                f"A {type(module).__name__} on the meta device has no values to run with. "
                "With PEFT, pass low_cpu_mem_usage=False."
            )

    def _adopted(self, module: nn.Module) -> nn.Module:
        """Make a module into a proxy, unless it is one, and return its original."""
        if TREE in vars(module):
            return vars(module)[ORIGINAL]
        attributes, original = dict(vars(module)), object.__new__(type(module))
        vars(module).clear()
        vars(module).update({TREE: self, ORIGINAL: original})  # its methods and children may refer to it
        hooks = {kind: attributes.pop(kind) for kind in CALL_HOOKS}
        children, parameters = attributes.pop(CHILDREN), attributes.pop(PARAMETERS)
        originals = vars(original)
        originals[CHILDREN] = {name: x if x is None else self._adopted(x) for name, x in children.items()}
        originals[PARAMETERS] = {name: self._meta_twin(weight) for name, weight in parameters.items()}
        originals |= {kind: OrderedDict() for kind in CALL_HOOKS}
        originals |= {name: self.inward(item) for name, item in attributes.items()}
        originals[BUFFERS] = {name: x if x is None else x.cpu() for name, x in attributes[BUFFERS].items()}
        module.__class__ = self._classes(type(original), False)
        self._link(module, original)
        for kind, registry in hooks.items():
            self.inherit(module, [UserHook("", kind, key, registry) for key in registry])
        return original

    def _meta_twin(self, weight: nn.Parameter | None) -> nn.Parameter | None:
        """Return the meta model's parameter for one of the user's. That may be one that it has already."""
        if weight is None:
            return None
        if isinstance(weight, WholeWeight):
            return self.engine.originals[weight.source.name]
        for twin, unplaced in self._unplaced.values():
            if unplaced is weight:
                return twin
        for weight_slice in self.engine.store.slices.values():
            if weight_slice.parameter is weight:
                if weight_slice.sliced:
                    raise FxshardError(
                        f"A slice of {weight_slice.name} can't be used as a weight of its own."
                    )
                return self.engine.originals[weight_slice.name]
        twin = nn.Parameter(torch.empty_like(weight, device="meta"), weight.requires_grad)
        self._unplaced[id(twin)] = twin, weight
        self._added[twin] = True
        return twin

    def _set_parameter(self, original: nn.Module, name: str, weight: nn.Parameter | None) -> None:
        old = torch_private.own_parameters(original).get(name)
        if "." in name or not isinstance(weight, nn.Parameter | None):
            raise self._irreplaceable(name)
        if old is not None and old not in self._added and weight is not self.weight(old):
            raise self._irreplaceable(self.engine.name_of(old))
        torch_private.own_parameters(original)[name] = self._meta_twin(weight)
        self._paths = None

    def _delete_parameter(self, original: nn.Module, name: str) -> None:
        if "." in name:
            raise self._irreplaceable(name)
        torch_private.own_parameters(original).pop(name, None)
        self._paths = None

    @staticmethod
    def _irreplaceable(name: str) -> FxshardError:
        return FxshardError(
            f"The weight {name} can't be replaced after compile(). "
            "Copy new values into it, or replace its module."
        )

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Take a parameter that is assigned to a weight to mean its values.

        Elsewhere that is refused: whoever assigned it may train it, or may later put the old one back.
        """
        self.is_loading = True
        try:
            yield
        finally:
            self.is_loading = False

    def was_added(self, original: nn.Parameter) -> bool:
        return original in self._added

    def may_be_deleted(self, original: nn.Module, name: str) -> bool:
        """Return whether a weight can go, which it can where its module does not need it.

        Reparametrisations delete a weight and compute it in a hook, which would lose its shards.
        """
        weight = torch_private.own_parameters(original)[name]
        is_optional = isinstance(original, nn.ParameterDict | nn.ParameterList)
        return weight is None or id(weight) in self._unplaced or is_optional

    def unplaced(self, original: nn.Module) -> list[nn.Parameter]:
        """Return those of a module's parameters that are still as the user made them."""
        return [self._unplaced[id(x)][1] for x in original.parameters() if id(x) in self._unplaced]

    # Settling.

    def settle(self) -> None:
        """Have the engine take up the modules and weights that were added, moved or removed."""
        if self._paths is not None:
            return
        with self.engine.exclusive(), torch.inference_mode(False):
            has_changed = take_up_structure(
                self.engine, {key: weight for key, (_, weight) in self._unplaced.items()}
            )
            in_model = {id(weight) for weight in self.engine.originals.values()}
            self._unplaced = {key: pair for key, pair in self._unplaced.items() if key not in in_model}
            modules = dict(self.engine.meta_model.named_modules())
            for original in modules.values():
                if has_changed and (proxy := self._proxies.get(id(original))) is not None:
                    vars(proxy)[PARAMETERS].reset(self._parameters_of(original))
            self._paths = {id(original): path for path, original in modules.items()}
            self._above_python = None

    def settle_if_slicing(self) -> None:
        """Settle before the parameters are listed, if that will put slices in place of a new one.

        A stage under torchrun lists only its own, so what it copies into a new weight must stay there.
        """
        if self._paths is not None or not self._unplaced:
            return
        engine = self.engine
        weights = dict(engine.meta_model.named_parameters())
        planned = {id(weight): engine.plan.weights[name] for name, weight in engine.originals.items()}
        lacks_some = engine.backend.is_distributed and not engine.plan.pipeline.is_one_mesh
        sliced = {
            name
            for name, x in weights.items()
            if (placement := planned.get(id(x)))
            if lacks_some or placement.dim is not None or not placement.keeping.is_plain
        }
        if any(
            counterpart(name, engine.meta_model, sliced)
            for name, x in weights.items()
            if id(x) not in planned
        ):
            self.settle()

    def path_of(self, original: nn.Module) -> str:
        self.settle()
        assert self._paths is not None
        if id(original) not in self._paths:
            raise FxshardError(f"This {type(original).__name__} was taken out of the split model.")
        return self._paths[id(original)]

    # Hooks.

    def _set_hook(self, traced: dict[int, Hook], kind: str, key: int, hook: Hook) -> None:
        if is_traced(inward := self.inward(hook), kind, self.engine.meta_model):
            traced[key] = inward
        else:
            traced.pop(key, None)
        self.note_python_changed()

    def _delete_hook(self, traced: dict[int, Hook], key: int) -> None:
        traced.pop(key, None)
        self.note_python_changed()

    def inherit(self, root: nn.Module, hooks: Iterable[UserHook]) -> None:
        """Give the proxies the hooks that the user had put on the original. Their handles go on working."""
        for hook in hooks:
            registry = vars(root.get_submodule(hook.path))[hook.kind]
            registry[hook.key] = hook.hook
            for key in hook.registry:  # the traced hooks were there first, but the order is the original's
                if key in registry:
                    registry.move_to_end(key)
            self._inherited.append((hook, registry))

    def drop_removed_hooks(self) -> None:
        for position in reversed(range(len(self._inherited))):
            hook, registry = self._inherited[position]
            if hook.key not in hook.registry:
                registry.pop(hook.key, None)
                del self._inherited[position]

    def note_python_changed(self) -> None:
        self._above_python = None

    def has_python_below(self, original: nn.Module) -> bool:
        """Return whether some module under this one has a hook or a `forward` that no trace has."""
        if self._above_python is None:
            in_python = {key for key, proxy in self._proxies.items() if needs_python(proxy)}
            modules = self.engine.meta_model.modules() if in_python else ()
            self._above_python = {
                id(module)
                for module in modules
                if any(id(below) in in_python for child in module.children() for below in child.modules())
            }
        return id(original) in self._above_python


def needs_python(proxy: nn.Module) -> bool:
    """Return whether a proxy has a `forward` of its own, or a hook that its original has not."""
    return "forward" in vars(proxy) or has_python_hooks(proxy)


def has_python_hooks(proxy: nn.Module) -> bool:
    attributes = vars(proxy)
    originals = vars(attributes[ORIGINAL])
    return any(len(attributes[kind]) != len(originals[kind]) for kind in CALL_HOOKS)


def _move_hook(traced: "OrderedDict[int, Hook]", key: int, last: bool) -> None:
    if key in traced:
        traced.move_to_end(key, last)


def _translated(item: Any, translate: Callable[[nn.Module | Tensor], object]) -> Any:
    """Return an item with the modules and tensors in it translated. One that has none is returned itself."""
    if isinstance(item, nn.Module | Tensor):
        return translate(item)
    if isinstance(item, types.MethodType) and isinstance(item.__self__, nn.Module):
        owner = translate(item.__self__)
        return item if owner is item.__self__ else types.MethodType(item.__func__, owner)
    if type(item) in (list, tuple) and item and isinstance(item[0], nn.Module):
        return type(item)(_translated(part, translate) for part in item)
    return item
