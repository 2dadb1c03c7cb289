"""The state dict that PEFT's own functions get from a split model.

PEFT takes a model's whole `state_dict()` and picks an adapter out of it. Copies of all weights would fill the
host's memory, and one rank's slices would make a broken adapter. So where PEFT is the caller, every weight is
there as a whole tensor that holds no values, and only those that it picks are put together.

PEFT has no hook for this, and users import its functions by name, so the caller is told from the stack.
"""

import inspect
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from types import FrameType

from torch import Tensor, nn

from fxshard.core.errors import FxshardError
from fxshard.runtime.engine import Engine
from fxshard.runtime.params.state_dict import ModuleTensors, holder_in
from fxshard.runtime.torchrun.agreement import SAME_CALLS, agree_on
from fxshard.runtime.tree.tree import Tree
from fxshard.runtime.tree.whole_weight import WholeTensor, whole_weight

_IS_TRIAL = ContextVar("is_trial", default=False)
_PREFIXES = ("", "base_model.", "base_model.model.")  # under which a PEFT model has the one that it wraps
_CHOICES = ("model", "adapter_name", "save_embedding_layers")  # the arguments that decide what PEFT picks


def state_for_peft(engine: Engine, path: str) -> dict[str, Tensor] | None:
    """Return a module's state dict if it is PEFT that has called `state_dict`, and otherwise None."""
    if "peft" not in sys.modules:
        return None
    frames = (frame for frame in _stack() if frame.f_globals is not globals())
    caller = next((frame for frame in frames if frame.f_code.co_name != "state_dict"), None)
    if caller is None or not caller.f_globals.get("__name__", "").startswith("peft."):
        return None
    tensors = ModuleTensors(engine, path)
    values = {name: buffer.clone() for name, buffer in tensors.buffers.items()}
    for name, name_in_plan in tensors.names_in_plan.items():
        values[name] = whole_weight(engine, engine.originals[name_in_plan]).data
    if _picks_an_adapter(caller) and not _IS_TRIAL.get():
        call = "PEFT's save_pretrained() or get_peft_model_state_dict()"
        agree_on(engine.backend.world, "the call", call, SAME_CALLS)
        picked = _picked(caller, engine)
        with engine.backend.watched():
            values.update(tensors.wholes(name for name, x in tensors.names_in_plan.items() if x in picked))
    state = tensors.module.state_dict()
    return {key: values.get(tensors.first_names.get(key, ""), value) for key, value in state.items()}


def refuse_slices_given_to_peft(tree: Tree, original: nn.Module) -> None:
    """Raise if PEFT is picking an adapter out of one rank's state dict, which the user has passed to it."""
    if "peft" not in sys.modules:
        return
    for frame in filter(_picks_an_adapter, _stack()):
        tree.settle()
        state = frame.f_locals.get("state_dict")
        if state is not None and (holder_in(state) or _looks_like_one_ranks(state, tree.engine, original)):
            raise FxshardError(
                "PEFT was given a state dict with one rank's slices, which are no whole adapter. Call "
                "save_pretrained() or get_peft_model_state_dict() on every rank, without state_dict=."
            )


def _looks_like_one_ranks(state: Mapping[str, Tensor], engine: Engine, original: nn.Module) -> bool:
    """Judge a dict without torch's metadata: it has a slice's shape, or nothing of the other stages."""
    store, given = engine.store, {}
    if not store.slices:  # An idle rank's has no weight at all, under any prefix.
        keys = tuple(key for key, _ in original.named_parameters(remove_duplicate=False))
        return bool(keys) and not any(key.endswith(keys) for key in state)
    for key, weight in original.named_parameters(remove_duplicate=False):
        for prefix in _PREFIXES:
            if prefix + key in state:
                given[engine.name_of(weight)] = state[prefix + key].shape
    for name, shape in given.items():
        if any(each.sliced and each.parameter.shape == shape for each in store.slices_of[name]):
            return True
    elsewhere = {name for name in map(engine.name_of, original.parameters()) if not store.slices_of[name]}
    return bool(given) and elsewhere.isdisjoint(given) and any(map(store.requires_grad, elsewhere))


def _picked(caller: FrameType, engine: Engine) -> set[str]:
    """Make PEFT's call once more, as a trial, and return the plan's names for the weights in its result."""
    from peft import get_peft_model_state_dict

    token = _IS_TRIAL.set(True)
    try:
        with warnings.catch_warnings(action="ignore"):
            adapter = get_peft_model_state_dict(**{name: caller.f_locals[name] for name in _CHOICES})
    finally:
        _IS_TRIAL.reset(token)
    sources = (x.source for x in adapter.values() if isinstance(x, WholeTensor))
    return {source.name for source in sources if source.engine is engine}


def _picks_an_adapter(frame: FrameType) -> bool:
    is_peft = frame.f_globals.get("__name__", "").startswith("peft.")
    return is_peft and frame.f_code.co_name == "get_peft_model_state_dict"


def _stack() -> Iterator[FrameType]:
    """Yield the frames that have led here, the innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back
