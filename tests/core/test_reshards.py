"""The table of reshards, against the routes that a context group really takes."""

import pytest

from fxshard.core import context_collectives as context
from fxshard.core.reshards import CONTEXT_RESHARDS, Sends

CP, LENGTH, GROUPS = 3, 12, (2, 2, 2)
SETTINGS = {
    context.sum_over_positions: (),
    context.copy_to_context_group: (),
    context.gather_positions: (1, (1, LENGTH, 1), 0, LENGTH),
    context.gather_result: (1, (1, LENGTH, 1)),
    context.shift_positions: (1, LENGTH, 1, LENGTH - 1),
    context.scatter_queries: (GROUPS, LENGTH, True),
    context.scatter_keys: ((1,) * 6, LENGTH),
    context.gather_heads: (GROUPS, LENGTH, True),
}
# The cells that all ranks together send. A cell is one position of one head, or a whole summand.
CELLS = {
    Sends.NOTHING: 0,
    Sends.ALL_REDUCE: CP * (CP - 1),
    Sends.ALL_GATHER: LENGTH * (CP - 1),
    Sends.REDUCE_SCATTER: LENGTH * (CP - 1),
    Sends.SHIFT: CP - 1,
    Sends.ALL_TO_ALL: LENGTH * 6 * (CP - 1) // CP,
}


@pytest.mark.parametrize(
    "target", [x for x, each in CONTEXT_RESHARDS.items() if each.route], ids=lambda x: x.__name__
)
def test_a_route_sends_what_the_table_says(target):
    reshard = CONTEXT_RESHARDS[target]
    route = reshard.route(CP, *SETTINGS[target])
    sent = [sum(map(way.cells_sent_by, range(CP))) for way in (route, route.reversed())]
    assert sent == [CELLS[reshard.forward], CELLS[reshard.backward]]
