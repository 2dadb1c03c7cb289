"""Carries over to the ranks what the user has done to the names and dtypes of the meta model's weights."""

from collections.abc import Callable, Mapping

import torch
from torch import nn

from fxshard.core.errors import FxshardError
from fxshard.runtime.engine import Engine
from fxshard.runtime.params.restructuring import counterpart, restructured
from fxshard.runtime.params.store import NewWeight

_MOST_GROWTH = 1.05  # of the weights' bytes, by a change of dtype; it lets small modules become float32


def take_up_structure(engine: Engine, unplaced: Mapping[int, nn.Parameter]) -> bool:
    """Follow the weights that were renamed, added or removed, and return whether any was.

    `unplaced` has the values of the new ones, by the id of each one's meta parameter.
    """
    weights = dict(engine.meta_model.named_parameters())
    new_names = {engine.name_of(x): name for name, x in weights.items() if engine.has_weight(x)}
    added = {name: unplaced[id(x)] for name, x in weights.items() if not engine.has_weight(x)}
    if not added and new_names == {name: name for name in engine.originals}:
        engine.note_weights()  # a weight may have gained or lost a second name
        return False
    backend = engine.backend.with_plan(restructured(engine.plan, engine.meta_model, new_names))
    placed, new_weights = set(new_names.values()), {}
    for name, parameter in added.items():
        like = counterpart(name, engine.meta_model, placed)
        if like is not None:  # once it is placed, each rank could cast only what it has of it
            parameter.data = parameter.data.to(weights[like].dtype)
        parameter.detach().copy_(backend.first_ranks(parameter.detach()))
        weights[name].requires_grad_(False).data = torch.empty_like(parameter, device="meta")
        weights[name].requires_grad_(parameter.requires_grad)
        new_weights[name] = NewWeight(parameter, like)
    engine.store.restructure(backend.plan, new_names, new_weights)
    engine.backend = backend
    engine.start_anew(unbudgeted=added)
    return True


def convert(engine: Engine, module: nn.Module, converted: Callable[[torch.dtype], torch.dtype]) -> None:
    """Give the weights and buffers under one of the meta model's modules the dtypes that `to` would."""
    under_module = set(map(id, module.parameters()))
    dtypes = {
        name: dtype
        for name, weight in engine.originals.items()
        if id(weight) in under_module and (dtype := converted(weight.dtype)) != weight.dtype
    }
    if not dtypes:
        return
    model = engine.plan.model
    planned_bytes = model.parameters * getattr(torch, model.dtypes[0]).itemsize
    old_bytes = sum(weight.numel() * weight.itemsize for weight in engine.originals.values())
    new_bytes = sum(x.numel() * dtypes.get(name, x.dtype).itemsize for name, x in engine.originals.items())
    if new_bytes > _MOST_GROWTH * max(planned_bytes, old_bytes):
        raise FxshardError("Wider weights would not fit the plan. Pass dtype= to compile().")
    with engine.exclusive(), torch.inference_mode(False):
        engine.store.convert(dtypes)
        module.to(next(iter(dtypes.values())))
        engine.start_anew()
