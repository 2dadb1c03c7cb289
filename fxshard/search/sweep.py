"""Plans one traced workload for several counts of GPUs.

The counts share a search space. So the graph is lowered once for each kind of tensor group, and what was
solved for fewer GPUs is there when more could leave some idle.
"""

import logging
from collections.abc import Callable, Sequence

from fxshard.core.errors import FxshardError
from fxshard.core.plan import ModelInfo, Plan
from fxshard.core.request import Request
from fxshard.frontend.workload import TracedWorkload
from fxshard.search.planner import brief_plan, make_plan
from fxshard.search.space import SearchSpace

log = logging.getLogger("fxshard")


def plan_each(
    model: ModelInfo,
    traced: TracedWorkload,
    requests: Sequence[Request],
    retrace: Callable[[Request], TracedWorkload],
    limit: int | None,
) -> dict[int, Plan | FxshardError]:
    """Return for each request's count its plan, or why it has none. The requests are by rising count.

    If no count fits, the largest gets advice. `retrace` and `limit` are as for `make_plan`.
    """
    space = SearchSpace(traced, requests[-1])
    outcomes: dict[int, Plan | FxshardError] = {}
    for request in requests:
        log.info("Planning for --gpus %d", request.cluster.gpus)
        try:
            outcomes[request.cluster.gpus] = brief_plan(model, space, request, limit)
        except FxshardError as error:
            outcomes[request.cluster.gpus] = error
    planned = [request for request in requests if isinstance(outcomes[request.cluster.gpus], Plan)]
    if planned and not any(isinstance(plan, Plan) and plan.fits for plan in outcomes.values()):
        outcomes[planned[-1].cluster.gpus] = make_plan(model, space, planned[-1], retrace, limit)
    return outcomes
