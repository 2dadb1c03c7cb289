"""Puts a split model together: a backend for its processes, its weights, an engine, and the module tree."""

from dataclasses import replace
from typing import Any

import torch

from fxshard.core.plan import Plan
from fxshard.frontend.load.source import Source
from fxshard.runtime.backends.base import Backend
from fxshard.runtime.backends.distributed import DistributedBackend
from fxshard.runtime.backends.local import LocalBackend
from fxshard.runtime.engine import Engine
from fxshard.runtime.free_memory import check_free_memory
from fxshard.runtime.model import ShardedModel
from fxshard.runtime.other_loops import refuse_other_loops
from fxshard.runtime.params.eight_bit import watch_overrides
from fxshard.runtime.params.loss_scaling import watch_scalers
from fxshard.runtime.params.optimizer_check import watch_optimizers
from fxshard.runtime.tree.classes import proxy_class
from fxshard.runtime.tree.tree import Tree
from fxshard.runtime.world import World


def sharded_model(
    source: Source, plan: Plan, world: World, devices: dict[int, torch.device], example_inputs: Any
) -> ShardedModel:
    """Choose the backend, load this process's shards, and return the model that the user holds."""
    backend: Backend
    if world.rank is None:
        backend = LocalBackend(plan, world, devices)
    else:
        backend = DistributedBackend(plan, world, devices, source.meta_model)
        refuse_other_loops()
    check_free_memory(plan, world, devices)
    engine = Engine(backend, source.meta_model, backend.load_parameters(source))
    watch_optimizers()
    watch_overrides()
    watch_scalers()
    # A reader would keep the original's weights alive.
    tree = Tree(engine, replace(source, read=None, read_encoded=None, hooks=()), example_inputs, proxy_class)
    model = tree.proxy(source.meta_model)
    tree.inherit(model, source.hooks)
    return model
