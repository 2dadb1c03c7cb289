"""What the collectives of sequence parallelism cost: reduce-scatters, gathers of shares, and all-to-alls.

In each of them a rank sends one message to every other rank, so it takes

    (tp - 1) * (message / link rate + latency) + the time to pack or to join tp messages
"""

from typing import NamedTuple

import numpy as np

from fxshard.core.sizes import Sizes
from fxshard.cost_model.arrays import Array
from fxshard.cost_model.group_gpus import memory_rates
from fxshard.cost_model.host_time import NodeTimes, Seconds, launched
from fxshard.cost_model.like_nodes import LikeNodes
from fxshard.cost_model.parallel_config import ParallelConfig

_COPY_PASSES = 2  # a read and a write of each message
_FIXED_LAUNCHES = 3  # the autograd function, the buffer and the collective; each message takes one more


class PassCosts(NamedTuple):
    """The exchanges of one pass."""

    sent_bytes: Array  # by [set of like nodes, tp_rank]
    seconds: Seconds | None  # by position, unless the graph has no exchange

    def added_to(self, seconds: Seconds) -> Seconds:
        return seconds if self.seconds is None else seconds.plus(self.seconds)


class ExchangeCosts(NamedTuple):
    """The exchanges of one microbatch."""

    forward: PassCosts
    backward: PassCosts
    repeated: PassCosts  # the gathers that the backward pass makes again
    recomputed: PassCosts  # those that only a recomputed region needs

    def added_to(self, times: NodeTimes) -> NodeTimes:
        return times._replace(
            forward=self.forward.added_to(times.forward),
            backward=self.repeated.added_to(self.backward.added_to(times.backward)),
            recompute=self.recomputed.added_to(times.recompute),
        )

    def sent_bytes(self, forward_passes: int) -> Array:
        """Return what is sent without recomputation."""
        return forward_passes * self.forward.sent_bytes + self.backward.sent_bytes + self.repeated.sent_bytes


def exchange_costs(like: LikeNodes, sizes: Sizes, config: ParallelConfig) -> ExchangeCosts:
    """Return the costs at one microbatch's sizes."""
    amounts, tp = like.graph.amounts, like.graph.tp

    if not like.graph.flags.is_exchange.any() and not amounts.backward_exchange_bytes:
        return ExchangeCosts(*[PassCosts(np.zeros((len(like.first), tp)), None)] * len(ExchangeCosts._fields))

    def of_pass(message_bytes: Array) -> PassCosts:
        sent_bytes, is_exchange = (tp - 1) * message_bytes, message_bytes[:, 0] > 0
        if not is_exchange.any():
            return PassCosts(sent_bytes, None)
        work_s = config.links.tensor_group.seconds(sent_bytes, is_exchange[:, None] * (tp - 1))
        work_s = work_s + _COPY_PASSES * tp * message_bytes / memory_rates(config.gpus)
        launches = np.where(is_exchange, _FIXED_LAUNCHES + tp, 0)
        return PassCosts(sent_bytes, launched(config, work_s, launches).at(like.set_of))

    by_pass = (
        amounts.exchange_bytes,
        amounts.backward_exchange_bytes,
        amounts.repeated_exchange_bytes,
        amounts.recomputed_exchange_bytes,
    )
    return ExchangeCosts(*(of_pass(messages.at(sizes)) for messages in by_pass))
