"""A rank's graph as a GraphModule that holds its weights, for users to read."""

from typing import Any

from torch import nn
from torch.fx import Graph, GraphModule

from fxshard.core import torch_private
from fxshard.core.local_graph import ConstantFeed, feed_of
from fxshard.passes.laps import join_laps
from fxshard.runtime.engine import Engine
from fxshard.runtime.params.store import IDLE_PARAMETER, ParameterStore
from fxshard.runtime.program_cache import CompiledCall


def graph_module(engine: Engine, compiled: CompiledCall, rank: int) -> GraphModule:
    """Return a module with all of the rank's weights, also those that this graph does not read."""
    if rank in engine.plan.idle_ranks:
        return _idle_module(engine.store.idle_parameters[rank])
    _, stage, tp_rank = engine.plan.pipeline.coordinates[rank]
    lowered, weights = compiled.program.lowered, _weights_of(engine.store, rank)
    virtual_stages = range(stage, len(lowered.stages), engine.plan.pp)
    local = join_laps([lowered.rank_graph(each, tp_rank) for each in virtual_stages])
    attributes: dict[str, Any] = {**local.callables, **weights}
    for node in local.graph.find_nodes(op="get_attr"):
        if isinstance(feed_of(node), ConstantFeed):
            constant = compiled.constants[str(node.target)]
            attributes[str(node.target)] = engine.constants.on(constant, engine.backend.devices[rank])
    for node in local.graph.find_nodes(op="placeholder"):
        node.meta["key"] = str(feed_of(node))  # by which callers of a rank's graph tell its arguments
    module = GraphModule(attributes, local.graph, "Rank")
    for name, weight in weights.items():
        _attach(module, name, weight)
    return module


def _idle_module(parameter: nn.Parameter) -> GraphModule:
    graph = Graph()
    graph.output(())
    module = GraphModule({}, graph, "Rank")
    _attach(module, IDLE_PARAMETER, parameter)
    return module


def _weights_of(store: ParameterStore, rank: int) -> dict[str, nn.Parameter]:
    """Return a rank's shards that stay on its device, and what it owns of the divided and fetched ones."""
    store.refresh()
    weights = dict(store.local[rank])
    weights |= {each.name: each.parameter for each in store.slices.values() if each.rank == rank}
    for name, shard in store.working[rank].items():
        if not store.plan.weights[name].keeping.divided and shard is not weights.get(name):
            weights[name] = nn.Parameter(shard, requires_grad=False)
    return weights


def _attach(root: nn.Module, name: str, weight: nn.Parameter) -> None:
    """Put a parameter at a dotted path, making the modules on the way."""
    *parents, attribute = name.split(".")
    for parent in parents:
        root = torch_private.children(root).setdefault(parent, nn.Module())
    torch_private.set_parameter(root, attribute, weight)
