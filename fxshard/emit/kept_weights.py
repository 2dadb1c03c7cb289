"""How emitted ranks keep their weights: each whole shard on its device, and quantised where the plan says."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch.fx import Graph

from fxshard.core import ops
from fxshard.core.errors import FxshardError
from fxshard.core.keeping import PLAIN
from fxshard.core.local_graph import LocalInfo, WeightFeed, feed_of, local_info, set_local_info
from fxshard.core.plan import Plan


def with_plain_weights(plan: Plan) -> Plan:
    """Return the plan whose graphs read their weights directly. Refuse one that has no room for them.

    Emitted graphs only run forward, where a working copy is as good as a plain weight, and nothing is saved.
    """
    for name, placement in plan.weights.items():
        if placement.keeping.expert_parallel:
            raise FxshardError(
                f"This plan divides the experts of {name} among the replicas, and an emitted rank holds all "
                "its weights itself. Emit a plan with --no-expert-parallel, or run this one with compile()."
            )
        if not placement.keeping.resident:
            origin = "host memory" if placement.keeping.on_host else "the replicas"
            raise FxshardError(
                f"This plan fetches {name} from {origin} for each use, and an emitted rank holds all its "
                "weights on its device. Emit a plan with --zero 2 or less and --offload none, or run this "
                "one with compile()."
            )
    weights = {name: replace(placement, keeping=PLAIN) for name, placement in plan.weights.items()}
    return replace(plan, weights=weights, offloaded=())


def decode_before_use(
    graph: Graph, plan: Plan, stage: int, tp_rank: int, dtypes: Mapping[str, torch.dtype]
) -> None:
    """Change a rank's graph for plain weights into one that is given the bytes of the encoded ones."""
    for read in graph.find_nodes(op="get_attr"):
        feed = feed_of(read)
        if not isinstance(feed, WeightFeed):
            continue
        placement = plan.placement(feed.name, stage)
        if (encoding := placement.keeping.encoding) is None:
            continue
        ranges = placement.ranges[tp_rank] if placement.ranges else ()
        arguments = read, encoding, placement.shape, placement.dim, ranges, dtypes[feed.name]
        for user in list(read.users):
            with graph.inserting_before(user):
                decoded = graph.call_function(ops.decode, arguments)  # type: ignore[arg-type]
            set_local_info(decoded, LocalInfo(module=local_info(user).module or ""))
            user.replace_input_with(read, decoded)
