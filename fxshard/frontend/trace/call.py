"""A call of a model, as the tracer takes it."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fxshard.frontend.trace.autocast import NO_AUTOCAST, Autocast
from fxshard.frontend.trace.python_state import Address
from fxshard.frontend.trace.pytree import Leaf, Template
from fxshard.frontend.trace.source_lines import Method


class Symbols(enum.Enum):
    """Which of a call's sizes and varying numbers the model sees as symbols."""

    ALL = enum.auto()
    BATCH = enum.auto()
    NONE = enum.auto()


@dataclass(frozen=True)
class Call:
    """Everything that shapes a trace, besides the model."""

    template: Template  # of (args, kwargs)
    leaves: Sequence[Leaf]  # the template's, and then those of `attributes`
    entry: str = ""  # the submodule that is called
    grad: bool = False
    autocast: Autocast = NO_AUTOCAST  # with the ranks' type of device, whether it is on or not
    # The leaves that are cache entries on the ranks, with the dim that is sharded.
    cache_shard_dims: Mapping[int, int | None] = field(default_factory=dict)
    loss_only: bool = False  # the graph returns the loss and no other output
    same_as: Mapping[int, int] = field(default_factory=dict)  # for a tensor passed again, its first leaf
    attributes: Mapping[Address, int] = field(default_factory=dict)  # the leaves of those that vary
    strided: bool = False  # inputs have their real strides, and are otherwise taken to be contiguous
    symbols: Symbols = Symbols.ALL
    # Inputs such as images have a count of their own, which may equal that of the rows only by chance.
    has_ragged_inputs: bool = False
    folds_loops: bool = False  # the trace is only priced, so a loop over positions need not be unrolled
    host_methods: frozenset[Method] = frozenset()  # those to run on the host; see host_methods.py
    skips_entry_hooks: bool = False  # the caller runs the hooks of the module that is called
    trainable: frozenset[str] | None = None  # the weights that require grad now; None if they are the model's
