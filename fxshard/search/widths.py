"""The vectors of unequal widths that are tried for the stages of one replica.

`r` GPUs can be divided in `2 ** (r - 1)` ways, and each width has to be lowered, which is slow. So the choice
narrows as the count of working GPUs grows:

    up to 6      every vector
    up to 16     for each even width, one that divides the heads or a node: as many stages of it as a node has
                 room for, and the rest as one stage or as narrower even ones; or else near-even stages
    beyond       only widths that divide a node

The vectors depend on the GPUs that work, and not on how many more there are. So a larger cluster has all.
"""

import math
from collections.abc import Collection, Iterator
from itertools import chain

Widths = tuple[int, ...]

_MAX_GPUS_FOR_EVERY_VECTOR = 6
_MAX_GPUS_FOR_ANY_WIDTH = 16


def unequal_widths(replica_gpus: int, working_gpus: int, node_size: int, heads: int) -> list[Widths]:
    """Return the vectors that add up to `replica_gpus`. `heads` is a count that a width should divide."""
    if working_gpus <= _MAX_GPUS_FOR_EVERY_VECTOR:
        vectors = list(_compositions(replica_gpus))
    else:
        vectors = list(
            _filling_nodes(replica_gpus, node_size, heads, working_gpus <= _MAX_GPUS_FOR_ANY_WIDTH)
        )
        if replica_gpus <= node_size:
            vectors += [widths[::-1] for widths in vectors]
    return [widths for widths in dict.fromkeys(vectors) if len(set(widths)) > 1]


def _compositions(gpus: int) -> Iterator[Widths]:
    yield (gpus,)
    for first in range(gpus - 1, 0, -1):
        yield from ((first, *rest) for rest in _compositions(gpus - first))


def _filling_nodes(gpus: int, node_size: int, heads: int, any_width: bool) -> Iterator[Widths]:
    """Yield vectors that divide the GPUs of each node by themselves, so that no stage spans two."""
    full_nodes, rest = divmod(gpus, node_size)
    widths = range(1, min(gpus, node_size) + 1)
    even = [width for width in widths if node_size % width == 0 or (any_width and heads % width == 0)]
    ways = (_of_even_widths, _with_one_rest, _near_even) if any_width else (_of_even_widths,)
    for widest in reversed(even[1:]):
        allowed = [width for width in even if width <= widest]
        for divide in ways:
            yield tuple(chain(divide(node_size, allowed) * full_nodes, divide(rest, allowed)))


def _of_even_widths(gpus: int, allowed: Collection[int]) -> Widths:
    """Return the widest allowed stages that fill the GPUs: 7 GPUs at widths up to 4 give 4 + 2 + 1."""
    widths: Widths = ()
    for width in sorted(allowed, reverse=True):
        stages, gpus = divmod(gpus, width)
        widths += (width,) * stages
    return widths


def _with_one_rest(gpus: int, allowed: Collection[int]) -> Widths:
    """Return the widest stages, and the rest as one: 7 GPUs at widths up to 4 give 4 + 3."""
    stages, rest = divmod(gpus, max(allowed))
    return (max(allowed),) * stages + ((rest,) if rest else ())


def _near_even(gpus: int, allowed: Collection[int]) -> Widths:
    """Return the fewest stages, as equal as can be: 9 GPUs at widths up to 4 give 3 + 3 + 3."""
    stages = math.ceil(gpus / max(allowed))
    return tuple((gpus + later) // stages for later in reversed(range(stages)))
