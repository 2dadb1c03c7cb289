"""Plans whose replicas divide the experts of a one-layer mixture, in ways that the search need not choose."""

from dataclasses import replace

import fxshard
from fxshard.core import ops
from fxshard.core.keeping import Keeping
from fxshard.core.ranges import merged
from tests.models import build, split

EXPERTS = "model.layers.0.mlp.experts"
WIDTH = 12  # of an expert; with the hidden size it makes whole blocks of NF4


def mixture(experts=3, **changes):
    return build(
        "mixtral", num_hidden_layers=1, num_local_experts=experts, intermediate_size=WIDTH, **changes
    )


def balanced_mixture(experts=3):
    return mixture(experts, output_router_logits=True, router_aux_loss_coef=0.5)


def with_divided_experts(model, inside=True, mode="train", **layout):
    """Split a model. Two tensor ranks shard unevenly, `inside` the experts or across them."""
    plan = fxshard.plan(model, mode=mode, seq=16, expert_parallel=False, **layout)
    weights = dict(plan.weights)
    for name, dim, halves in [("gate_up_proj", 1, (0, WIDTH)), ("down_proj", 2, (0,))]:
        placement = weights[f"{EXPERTS}.{name}"]
        if plan.widths[placement.stages[0]] == 2:
            within = [merged((half + a, half + b) for half in halves) for a, b in [(0, 5), (5, WIDTH)]]
            across = [((0, 1),), ((1, placement.shape[0]),)]
            placement = replace(
                placement, dim=dim if inside else 0, ranges=tuple(within if inside else across)
            )
        keeping = Keeping(True, False, True, placement.keeping.encoding, 1, expert_parallel=True)
        weights[f"{EXPERTS}.{name}"] = replace(placement, keeping=keeping)
    saved = replace(plan, weights=weights).to_dict()
    return split(model, fxshard.Plan.from_dict(saved)).train()


def dispatches(sharded, rank=0):
    """Return how many of them a rank's graph has, with those in its recomputed regions."""
    graphs = [module.graph for module in sharded.graphs[rank].modules() if hasattr(module, "graph")]
    return sum(len(graph.find_nodes(op="call_function", target=ops.dispatch)) for graph in graphs)
