"""Traces a Python loop over experts that are modules of their own, in which each picks its tokens:

    mask = one_hot(chosen, experts).permute(2, 1, 0)
    for expert in range(experts):  # or in (mask.sum((1, 2)) > 0).nonzero()
        slot, token = torch.where(mask[expert])
        out.index_add_(0, token, modules[expert](x[token]) * gates[token, slot, None])

How many tokens an expert picks depends on the weights, which no graph can say. So the turns are recorded with
a symbol for that count, and then merged into one turn on all slots of all tokens (merge.py). If anything of
the turns is still needed after that, the module becomes an opaque call, and runs whole.
"""

from dataclasses import dataclass, field

import sympy
import torch
from torch.fx import Node

from fxshard.core import torch_private
from fxshard.core.graph import ancestors, arguments, aten, info, leaves, operands, shape
from fxshard.core.sizes import symbols
from fxshard.core.torch_private import OpOverload
from fxshard.frontend.trace.aliases import Arguments, Tree
from fxshard.frontend.trace.expert_loops.masks import busy_experts_of, column_of, expert_of, unaliased
from fxshard.frontend.trace.expert_loops.merge import SIZED_BY_WEIGHTS, TOKEN, Turn, merged
from fxshard.frontend.trace.proxy_ops import full
from fxshard.frontend.trace.proxy_tensor import ProxyTensor, read, wrap
from fxshard.frontend.trace.recorder import NeedsValues, Recorder, symbolic

_EXAMPLE_COUNT = 7  # any number from 2 up
_KEEP_VALUES = (aten.alias.default, aten.reshape.default, aten.to.dtype)


@dataclass
class _Loop:
    """What is recorded of the loop over one mask of [expert, slot, token]."""

    mask: Node
    modules: list[str]  # the paths of those that are being called
    count: Tree  # the symbol for an expert's tokens, and for the busy experts
    busy: Node | None = None  # the list of the experts that have tokens, if the model asks for it
    picks: dict[Node, int] = field(default_factory=dict)  # the expert of each `nonzero`
    turns: list[Turn] = field(default_factory=list)
    result: Node | None = None


class ExpertLoops:
    """The loops over experts of one trace."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._loops: list[_Loop] = []

    def nonzero(self, flags: Node) -> ProxyTensor | None:
        """Return the places of flags that depend on the weights, or None unless they are a loop's."""
        recorder = self._recorder
        mask, expert = expert_of(recorder, flags) or (busy_experts_of(flags), None)
        if mask is None:
            return None
        loop = self._open_loop()
        if loop is None or loop.mask is not mask:
            loop = _Loop(mask, list(recorder.modules), recorder.symbol(_EXAMPLE_COUNT))
            recorder.loop_counts.add(symbolic(loop.count).name)
            self._loops.append(loop)
        spec = recorder.spec_of([loop.count, len(shape(flags))], torch.long)
        places = recorder.add(aten.nonzero.default, (flags,), {}, spec)
        if expert is not None:
            loop.picks[places] = expert
        elif loop.busy is None:
            loop.busy = places
        return wrap(recorder, places)

    def rewrite(self, op: OpOverload, args: list[Tree], kwargs: Arguments) -> Tree:
        """Return the result of an op that starts a loop or ends a turn, and NotImplemented for others."""
        if (loop := self._open_loop()) is None:
            return NotImplemented
        named = arguments(op, args, kwargs)
        if op is aten.unbind.int and named["dim"] == 0 and read(named["self"]) is loop.busy:
            # An expert without tokens adds nothing, so all can take a turn.
            return [full(self._recorder, [1], expert, torch.long) for expert in range(shape(loop.mask)[0])]
        if op is aten.index_add.default and (named["dim"], named["alpha"]) == (0, 1):
            return self._end_turn(loop, *(read(named[name]) for name in ("self", "index", "source")))
        return NotImplemented

    def _open_loop(self) -> _Loop | None:
        return self._loops[-1] if self._loops and self._loops[-1].result is None else None

    def _end_turn(self, loop: _Loop, total: Node, index: Node, summand: Node) -> Tree:
        places, column = column_of(index)
        if places not in loop.picks or column != TOKEN:
            return NotImplemented
        is_next = loop.picks[places] == len(loop.turns)
        if not is_next or (loop.turns and unaliased(total) is not loop.turns[-1].after):
            raise NeedsValues(SIZED_BY_WEIGHTS)
        after = self._recorder.call(
            aten.index_add.default, (total, 0, index, summand), {}, infer=lambda x, *_: torch.empty_like(x)
        )
        loop.turns.append(Turn(places, summand, total, after))
        if len(loop.turns) < shape(loop.mask)[0]:
            return wrap(self._recorder, after)
        result = merged(self._recorder, loop.mask, loop.turns, symbolic(loop.count))
        loop.result = read(result)
        return result

    def check_merged(self, results: list[Node], numbers: list[object]) -> None:
        """Raise, as if in its module, for a loop whose merged turn does not say all that it does."""
        if not self._loops:
            return
        recorder, live = self._recorder, ancestors(results)
        sizes = [
            *torch_private.guards_of(recorder.shapes),
            *torch_private.runtime_asserts_of(recorder.shapes),
            *leaves(list(torch_private.replacements_of(recorder.shapes).items())),
            *recorder.conditions,
            *numbers,
        ]
        for node in live | ancestors(node for node, _ in [*recorder.expected, *recorder.measured.values()]):
            sizes += leaves([node.args, list(node.kwargs.values()), shape(node) if info(node).value else ()])
        used = {name for size in sizes if isinstance(size, sympy.Basic) for name in symbols(size)}
        for loop in self._loops:
            if loop.result is None or symbolic(loop.count).name in used or _counts_turns(loop, live):
                recorder.modules[:] = loop.modules
                raise NeedsValues(SIZED_BY_WEIGHTS)


def _counts_turns(loop: _Loop, live: set[Node]) -> bool:
    """Return whether a module that skips idle experts computes more, which might tell that none was."""
    if loop.busy is None or loop.result is None:
        return False
    harmless, node = ancestors([loop.result]), loop.busy
    while node.op != "root" and f"{info(node).module}.".startswith(f"{loop.modules[-1]}.".lstrip(".")):
        if node in live and node not in harmless:
            if node.target not in _KEEP_VALUES or operands(node)[0] not in harmless:
                return True
            harmless.add(node)
        node = node.next
    return False
