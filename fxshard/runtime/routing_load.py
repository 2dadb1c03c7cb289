"""Warns when a router sends a GPU so many more rows than budgeted that it may run out of memory.

The host knows the counts of each dispatch anyway, so this never waits for a device.
"""

from collections import defaultdict
from collections.abc import Callable
from math import ceil

from fxshard.core.expert_parallel import BUDGETED_IMBALANCE, budgeted_rows
from fxshard.core.ops.dispatch import Arrival
from fxshard.core.plan import Plan

_WARNING = (
    f"The router sends a GPU more than {BUDGETED_IMBALANCE} times its even share of the tokens, which is "
    "what the plan budgets, and the GPU may run out of memory. Make smaller calls, or plan with more "
    "microbatches or with expert_parallel=False."
)


class RoutingLoad:
    """Adds up what the owners of experts receive in one call."""

    def __init__(self, plan: Plan, warn: Callable[[str], None]) -> None:
        self._plan, self._warn = plan, warn
        # By the owner's rank, the microbatch and the dispatch, and then by the replica that reports it.
        self._rows: dict[tuple[int, int, int], dict[int, int]] = defaultdict(dict)

    def start_anew(self) -> None:
        """Begin to count another call."""
        self._rows.clear()

    def add(self, sender: int, microbatch: int, arrival: Arrival) -> None:
        """Count rows at an owner. Those of a dispatch that runs again, as in recomputation, count once.

        In one process each `sender` reports its own rows. Under torchrun an owner reports all that it gets.
        """
        plan = self._plan
        dp_rank, stage, tp_rank = plan.pipeline.coordinates[sender]
        owner = plan.ranks[plan.pipeline.rank_at(arrival.owner, stage, tp_rank)]
        by_sender = self._rows[owner.rank, microbatch, arrival.dispatch]
        by_sender[dp_rank] = arrival.rows
        # Some of the activations grow with the rows. As an upper bound, all are taken to.
        excess = sum(by_sender.values()) / max(self._budgeted_rows(arrival), 1) - 1
        if excess > 0 and owner.peak_bytes + excess * owner.memory.activations > owner.limit_bytes:
            self._warn(_WARNING)

    def _budgeted_rows(self, arrival: Arrival) -> int:
        """A call that is larger than planned is held to its own even share, as its router is not at fault."""
        plan, workload = self._plan, self._plan.request.workload
        planned_tokens = ceil(workload.batch * workload.beams * workload.seq / plan.microbatches)
        tokens = max(planned_tokens, arrival.tokens * plan.replicas)
        return budgeted_rows(tokens, arrival.slots, arrival.own_experts, arrival.experts)
