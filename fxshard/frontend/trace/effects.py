"""What a call changes besides its results: the tensors that it writes, and the attributes that it sets."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from fxshard.core import torch_private
from fxshard.core.errors import Untraceable
from fxshard.core.graph import ancestors, info, leaves, substitute
from fxshard.core.sizes import evaluate
from fxshard.frontend.trace.proxy_tensor import ProxyTensor, read
from fxshard.frontend.trace.python_state import SCALARS, Address, dotted
from fxshard.frontend.trace.pytree import Leaf, flatten
from fxshard.frontend.trace.recorder import SYMBOLIC, NeedsValues, Recorder, symbolic
from fxshard.frontend.trace.run_model import Call, Run


class Stateful(Untraceable):
    """A call computes with the inputs of an earlier one."""


class Target(enum.Enum):
    INPUT = "an input is written in place"
    CONSTANT = "a buffer or another tensor of the model is written in place"
    BUFFER = "a buffer is replaced"


@dataclass(frozen=True)
class Write:
    """One of a graph's results is the new value of a tensor outside it."""

    target: Target
    key: Any  # the input's leaf, or the constant's or the buffer's name
    result: int


def written_tensors(run: Run, call: Call) -> list[tuple[Target, Any, Node]]:
    """Return each tensor that outlives the call and gets a new value in it, with that value."""
    written: list[tuple[Target, Any, Node]] = []
    for index, (leaf, twin) in enumerate(zip(call.leaves, run.twins)):
        if isinstance(twin, ProxyTensor) and twin.writes and not leaf.cached and index not in call.same_as:
            written.append((Target.INPUT, index, read(twin)))
    constants = run.tracing.written_constants() | dict(run.model_buffers)
    written += [(Target.CONSTANT, name, read(twin)) for name, twin in constants.items() if twin.writes]
    for name, new in _replaced_buffers(run).items():
        written.append((Target.BUFFER, name, read(run.tracing.lift(new))))
    return written


def _replaced_buffers(run: Run) -> dict[str, torch.Tensor]:
    """Return the new values of the buffers that are state. The others are caches, made again next time."""
    replaced = {}
    for name, old in run.buffers_by_alias.items():
        path, _, attribute = name.rpartition(".")
        owner = run.model.get_submodule(path)
        new = torch_private.own_buffers(owner).get(attribute)
        is_saved = attribute not in vars(owner)[torch_private.UNSAVED_BUFFERS]
        if new is old or not (is_saved or _carries_on(old, new)):
            continue
        if new is None or symbolic(new.shape) != symbolic(old.shape):
            raise Untraceable(f"The model changes the shape of its buffer {name} as it runs.")
        replaced[name] = new
    return replaced


def _carries_on(old: ProxyTensor, new: Any) -> bool:
    if not isinstance(new, ProxyTensor) or not read(old).users:
        return False
    return not info(read(new)).parameter_free or read(old) in ancestors([read(new)])


def changed_attributes(run: Run) -> list[Address]:
    """Return what the call changed in the model's Python state, apart from the buffers that are state."""
    followed = {id(new) for new in _replaced_buffers(run).values()}
    return [
        address
        for address in run.before.changes_to(run.after)
        if address[-2:-1] != (torch_private.BUFFERS,) or id(run.after.items.get(address)) not in followed
    ]


def assignments(run: Run, changed: list[Address]) -> dict[Address, Any] | None:
    """Return the new values if the call only sets flags, numbers and text, which can be repeated after it.

    It is all or nothing, since a number may describe a tensor that is stored beside it.
    """
    for address in changed:
        values = [snapshot.items.get(address) for snapshot in (run.before, run.after)]
        is_assigned = address in run.after.items and address[:-1] in run.before.holders
        if not is_assigned or not all(isinstance(value, (*SCALARS, *SYMBOLIC)) for value in values):
            return None
    values = [run.after.items[address] for address in changed]
    return {
        at: symbolic(value) if isinstance(value, SYMBOLIC) else value for at, value in zip(changed, values)
    }


def frozen_attribute(first: Run, run_again: Callable[[dict[Address, Any]], Run]) -> Address | None:
    """Check a model whose changes are not kept, so that each of its calls is the first.

    Runs a second call on what the first one left. Raises Stateful if that computes with the first call's
    inputs. Returns an attribute to warn of if it differs in another way, or a number goes on changing.
    """
    recorder, changed = first.tracing.recorder, changed_attributes(first)
    attributes = dict.fromkeys(map(first.after.attribute_of, changed))
    left = {address: first.after.items[address] for address in attributes if address in first.after.items}
    first_inputs = set(recorder.graph.find_nodes(op="placeholder"))
    recorder.expected.clear()
    try:
        second = run_again(left)
    except (Exception, NeedsValues):  # what the first call left has sent it another way
        return changed[0]
    ends = _result_nodes(second)
    if first_inputs & ancestors([*ends, *(node for node, _ in recorder.expected)]):
        stored = next(
            (at for at in changed if isinstance(first.after.items.get(at), ProxyTensor)), changed[0]
        )
        name = dotted(first.after.attribute_of(stored))
        raise Stateful(f"The model keeps values between calls, as in {name}. Hold them in a buffer.")
    if not _compute_alike(recorder, _result_nodes(first), ends):
        return changed[0]
    numbers = (at for at in changed_attributes(second) if type(second.after.items.get(at)) in (int, float))
    return next(numbers, None)


def _result_nodes(run: Run) -> list[Node]:
    results: list[Leaf] = []
    flatten(run.result, results, [])
    buffers = [twin for twin in run.model_buffers.values() if twin.writes]
    tensors = [*(leaf.value for leaf in results), *buffers, *_replaced_buffers(run).values()]
    return [read(tensor) for tensor in tensors if isinstance(tensor, ProxyTensor)]


def _compute_alike(recorder: Recorder, ours: list[Node], theirs: list[Node]) -> bool:
    """Return whether two calls on one example give the same results.

    Nodes are numbered so that equal ops on equal operands share a number. Where the numbers differ, nodes
    that depend on no weight are compared by value, since one call may read a table that the other made.
    """
    numbers: dict[Node, int] = {}
    known: dict[Any, int] = {}

    def operation(node: Node) -> Any:
        settings = leaves(substitute((node.args, tuple(node.kwargs.items())), lambda _: None))
        target = getattr(node.target, "path", node.target)  # each call has its own copy of an opaque module
        return target, info(node).leaf, *(repr(evaluate(arg, recorder.sizes)) for arg in settings)

    def have_equal_values(a: Node, b: Node) -> bool:
        try:
            return torch.equal(recorder.example(a), recorder.example(b))
        except NeedsValues:
            return False

    for node in recorder.graph.nodes:
        key = operation(node), *(numbers[operand] for operand in node.all_input_nodes)
        numbers[node] = known.setdefault(key, len(known))
    pending, compared = list(zip(ours, theirs)), set()
    while pending:
        a, b = pair = pending.pop()
        if numbers[a] == numbers[b] or pair in compared:
            continue
        compared.add(pair)
        if info(a).value and info(b).value and have_equal_values(a, b):
            continue
        if operation(a) != operation(b) or len(a.all_input_nodes) != len(b.all_input_nodes):
            return False
        pending += zip(a.all_input_nodes, b.all_input_nodes)
    return len(ours) == len(theirs)
