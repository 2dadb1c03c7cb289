"""One kind of call, lowered for a plan: the function that each stage runs, and facts about its graph."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, cached_property, partial
from itertools import product
from typing import TYPE_CHECKING, NamedTuple

import sympy
import torch
from torch.fx import Node

from fxshard.core.graph import (
    ALL_ROWS,
    BATCH,
    ResultRole,
    Stored,
    Value,
    ancestors,
    info,
    is_opaque,
    is_random,
    leaf_of,
    leaves,
    may_be_empty,
    may_draw,
    op_name,
    requiring_grad,
    results,
    starts_autograd,
    value,
)
from fxshard.core.sharding import Sharding, sharding_of
from fxshard.core.sizes import Size, symbols
from fxshard.frontend.trace.python_state import SCALARS
from fxshard.passes.lower import Lowered
from fxshard.passes.to_local import RankGraph
from fxshard.runtime.backends.lockstep import StageFunction, lockstep
from fxshard.runtime.backends.lone_rank import overlap_collectives
from fxshard.runtime.generation.static_cache import write_in_place
from fxshard.runtime.torchrun.agreement import checksum

if TYPE_CHECKING:
    from fxshard.runtime.compiling import Compiler


class StageResults(NamedTuple):
    """A stage's results, each after its position among the outputs of a rank."""

    cache_entries: list[tuple[int, int]]
    others: list[tuple[int, int]]


class NewEntry(NamedTuple):
    """A cache entry that a program computes."""

    result: int
    dtype: torch.dtype
    stage: int
    sharding: Sharding


class Program:
    """What this process runs for one lowered trace, and what the interpreter must know of its graph.

    `trainable` names the weights that require grad. `tp_ranks` are the ranks of each tensor group that this
    process runs: all of them, or one. `in_place` has the cache entry that each of some results is written to.
    If it `compiles`, the functions run under torch.compile. Each fact is worked out when it is first needed.
    With `runs_all_replicas` the ranks of a context group take turns too.
    """

    def __init__(
        self,
        lowered: Lowered,
        divides_batch: bool,
        trainable: set[str],
        tp_ranks: Sequence[int],
        in_place: Mapping[int, str],
        compiles: bool,
        runs_all_replicas: bool = False,
    ) -> None:
        self.lowered, self.divides_batch = lowered, divides_batch
        self.trainable, self.tp_ranks = trainable, tp_ranks
        self.trace, self.stages, self.merges = lowered.trace, lowered.stages, lowered.merges
        self.results = results(self.trace.graph)
        self._in_place, self.cache_entries_written = in_place, frozenset(in_place.values())
        self._compiler = self._new_compiler() if compiles else None
        self.cp = lowered.context.cp if lowered.context else 1  # With 1 all replicas may divide the rows.
        self.replicas_together = self.cp if runs_all_replicas else 1  # in one of its functions
        self._functions: dict[int, StageFunction] = {}

    def tp_ranks_of(self, stage: int) -> list[int]:
        """Return the ranks of a stage's tensor group that this process runs."""
        return [tp_rank for tp_rank in self.tp_ranks if tp_rank < self.stages[stage].tp]

    def members_of(self, stage: int) -> dict[int, tuple[int, int]]:
        """Return the ranks of a stage's function by their keys: each one's replica in it, and `tp_rank`."""
        places = product(range(self.replicas_together), self.tp_ranks_of(stage))
        return {replica * self.stages[stage].tp + tp_rank: (replica, tp_rank) for replica, tp_rank in places}

    def function(self, stage: int) -> StageFunction:
        """Return what runs a stage's ranks in this process. It is made when it is first needed."""
        if stage not in self._functions:
            members = self.members_of(stage)
            graphs = {
                member: self._rank_graph(stage, tp_rank, member) for member, (_, tp_rank) in members.items()
            }
            wanted = [self._wanted_outputs(stage, member) for member in members]
            self._functions[stage] = lockstep(
                graphs, wanted, self.trace.grad, self.replicas_together, folds_constants=not self._compiler
            )
            self.lowered.inspector.after_lockstep(self._functions[stage].graph, stage)
            if self._compiler:
                self._functions[stage] = self._compiler.compiled(self._functions[stage])
        return self._functions[stage]

    def _rank_graph(self, stage: int, tp_rank: int, member: int) -> RankGraph:
        rank, graph = self.lowered.rank_graph(stage, tp_rank, outlined=False), self.stages[stage]
        returned = enumerate(graph.results, len(graph.sent))
        if entries := {place: self._in_place[x] for place, x in returned if x in self._in_place}:
            write_in_place(rank.graph, entries)
        if self._compiler:
            self._compiler.prepare(rank, member)
        elif len(self.tp_ranks) < graph.tp:
            overlap_collectives(rank.graph, joins_projections=self.trace.grad)
        return rank

    def _new_compiler(self) -> "Compiler":
        from fxshard.runtime.compiling import Compiler  # which imports torch.compile, and that takes seconds

        return Compiler(self.trace, self.requiring_grad, has_static_cache=bool(self._in_place))

    def _wanted_outputs(self, stage: int, member: int) -> list[bool]:
        """The first rank's copy of a result will do, unless it stays on the ranks or may have a gradient."""
        graph, is_first = self.stages[stage], member == self.tp_ranks[0]
        wanted = [True] * len(graph.sent)
        for index in graph.results:
            role, node = self.trace.roles[index], self.results[index]
            may_have_gradient = self.trace.grad and not info(node).parameter_free
            wanted.append(is_first or role is ResultRole.CACHE or may_have_gradient)
        return wanted

    def leaving(self, stage: int) -> tuple[Node, ...]:
        """Return what a stage sends, as the next one receives it. Both go by these nodes' gradients."""
        return self.stages[stage + 1].received if stage + 1 < len(self.stages) else ()

    @cached_property
    def result_stages(self) -> dict[int, int]:
        """The stage that computes each result."""
        return {index: stage for stage, graph in enumerate(self.stages) for index in graph.results}

    @cached_property
    def results_by_position(self) -> list[StageResults]:
        """Where each stage's function has the results that it computes."""
        by_stage = [StageResults([], []) for _ in self.stages]
        for (entries, others), graph in zip(by_stage, self.stages):
            for position, result in enumerate(graph.results, len(graph.sent)):
                if self.trace.roles[result] is ResultRole.CACHE:
                    entries.append((position, result))
                else:
                    others.append((position, result))
        return by_stage

    @cached_property
    def new_cache_entries(self) -> dict[tuple[Size, ...], list[NewEntry]]:
        """The results that stay on their ranks, by their whole shapes."""
        by_shape: dict[tuple[Size, ...], list[NewEntry]] = {}
        for result, (node, role) in enumerate(zip(self.results, self.trace.roles)):
            if role is ResultRole.CACHE:
                entry = NewEntry(result, value(node).dtype, self.result_stages[result], sharding_of(node))
                by_shape.setdefault(tuple(value(node).shape), []).append(entry)
        return by_shape

    @cached_property
    def is_random(self) -> bool:
        return any(is_random(node.target, node.args, node.kwargs) for node in self._calls())

    @cached_property
    def has_square_mask(self) -> bool:
        """Whether a tensor that depends on no weight has two dims that grow with the lengths."""
        masks = (info(node).value for node in self._calls() if info(node).parameter_free)
        counts_of_rows = {BATCH, ALL_ROWS}
        return any(
            sum(bool(symbols(n) - counts_of_rows) for n in x.shape) > 1 for x in masks if x is not None
        )

    @cached_property
    def takes_seed(self) -> bool:
        return any(may_draw(node.target, node.args, node.kwargs) for node in self._calls())

    @cached_property
    def requiring_grad(self) -> set[Node]:
        starts = partial(starts_autograd, trainable=self.trainable)
        return requiring_grad(self.trace.graph, starts) if self.trace.grad else set()

    @cached_property
    def upstream_of_loss(self) -> set[Node]:
        """The nodes that get a gradient in a training step."""
        losses = {node for node, role in zip(self.results, self.trace.roles) if role is ResultRole.LOSS}
        reached = losses & self.requiring_grad
        for node in reversed(self.trace.graph.nodes):
            if node in reached:
                reached.update(self.requiring_grad.intersection(node.all_input_nodes))
        return reached

    @cached_property
    def has_float16_gradients(self) -> bool:
        values = (info(node).value for node in self.upstream_of_loss)
        return any(isinstance(x, Value) and x.dtype is torch.float16 for x in values)

    @cached_property
    def sends_all_gradients_back(self) -> bool:
        """Whether a training step's backward pass goes through all floats that cross a stage boundary."""
        crossing = (node for stage in self.stages for node in stage.received)
        return self.upstream_of_loss.issuperset(x for x in crossing if value(x).dtype.is_floating_point)

    @cached_property
    def weights_read(self) -> set[str]:
        return _weight_names(set(self.trace.graph.find_nodes(op="get_attr")))

    @cached_property
    def stages_reading(self) -> dict[str, int]:
        """How many stages read each weight, in the order of the weights' first reads."""
        reads = self.trace.graph.find_nodes(op="get_attr")
        counts = Counter(name for stage in self.stages for name in _weight_names(set(stage.nodes)))
        return {str(x.target): counts[str(x.target)] for x in reads if info(x).stored is Stored.WEIGHT}

    @cached_property
    def has_opaque_calls(self) -> bool:
        return any(is_opaque(node.target) for node in self._calls())

    @cached_property
    def tower_weights(self) -> set[str]:
        """The weights of ops that a microbatch skips where it has no image."""
        return _weight_names(ancestors(filter(may_be_empty, self._calls())))

    @cached_property
    def weights_upstream_of_loss(self) -> set[str]:
        return _weight_names(self.upstream_of_loss)

    @cached_property
    def cache_entries_read(self) -> set[str]:
        nodes = self.trace.graph.find_nodes(op="get_attr")
        return {str(node.target) for node in nodes if info(node).stored is Stored.CACHE}

    @cached_property
    def constants_read(self) -> list[str]:
        nodes = self.trace.graph.find_nodes(op="get_attr")
        return [str(node.target) for node in nodes if info(node).stored is Stored.CONSTANT]

    @cached_property
    def leaves_read(self) -> list[int]:
        return [leaf_of(node) for node in self.trace.graph.find_nodes(op="placeholder")]

    @cached_property
    def symbols(self) -> list[sympy.Symbol]:
        """The sizes and numbers that the graph's ops take, in the order of their first use."""
        expressions = [x for node in self._calls() for x in _arguments(node) if isinstance(x, sympy.Basic)]
        return list(dict.fromkeys(symbol for x in expressions for symbol in sympy.ordered(x.free_symbols)))

    @cached_property
    def digest(self) -> int:
        """A checksum of the ops and their arguments, in which all Python state that the trace read shows.

        Symbols count by their order, since their names also depend on numbers that the trace did not read.
        """
        numbered = {old: sympy.Symbol(f"s{i}", **old.assumptions0) for i, old in enumerate(self.symbols)}
        spell = cache(lambda expression: str(expression.xreplace(numbered)))

        def spelled(node: Node) -> Iterator[str]:
            yield op_name(node.target) if node.op == "call_function" else str(node.target)
            for argument in _arguments(node):
                if isinstance(argument, sympy.Basic):
                    yield spell(argument)
                elif isinstance(argument, (*SCALARS, Node)):
                    yield str(argument)

        return checksum(list(spelled(node)) for node in self.trace.graph.nodes)

    def _calls(self) -> Iterator[Node]:
        return (node for node in self.trace.graph.nodes if node.op == "call_function")


def _arguments(node: Node) -> Iterator[object]:
    return leaves([node.args, list(node.kwargs.values())])


def _weight_names(nodes: set[Node]) -> set[str]:
    return {str(node.target) for node in nodes if info(node).stored is Stored.WEIGHT}
