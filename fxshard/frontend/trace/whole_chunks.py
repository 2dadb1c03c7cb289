"""Gives a length that is padded to whole chunks a symbol for its count of chunks.

Code that works in chunks of 64 pads a length `s` to `s + (64 - s % 64) % 64`. sympy is slow with that, and
can't see that 64 divides it. So the model sees `64 * chunks`, and `finish` puts in what `chunks` stands for.
"""

from collections.abc import Sequence

import sympy
import torch
from torch.fx.node import Node, map_aggregate

from fxshard.core import torch_private
from fxshard.core.sizes import Size, evaluate
from fxshard.frontend.trace.aliases import Dim
from fxshard.frontend.trace.recorder import Recorder, symbolic

_REMAINDERS = ("Mod", "PythonMod")


def in_whole_chunks(recorder: Recorder, length: Dim) -> Dim | None:
    """Return a length as a multiple of its chunks' length, or None if it need not be one."""
    padded = symbolic(length)
    chunk_length = _chunk_length(padded)
    if chunk_length is None or evaluate(padded, recorder.sizes) <= 0:
        return None
    return chunk_length * _count_of_chunks(recorder, padded, chunk_length)


def fix_sides_of_windows(recorder: Recorder, size: Sequence[Dim]) -> bool:
    """Give up the symbols of a tensor that is padded to whole chunks in several dims, and say if it is."""
    return _fix_sides(recorder, [side for side in symbolic(size) if _chunk_length(side)])


def fix_sides_cut_into_windows(recorder: Recorder, asked: Sequence[Dim], inferred: Sequence[Dim]) -> None:
    """Give up the symbols of several dims that a reshape cuts into windows.

    The model has asked for a number as a window's side, where torch infers a quotient like `s // (s // 2)`.
    """
    sides = [
        side
        for number, side in zip(symbolic(asked), symbolic(inferred))
        if isinstance(number, int) and number != -1 and not isinstance(side, int | sympy.Symbol)
    ]
    _fix_sides(recorder, sides)


def _fix_sides(recorder: Recorder, sides: Sequence[Size]) -> bool:
    """Several are an image's. A trace for each image size takes less time than sympy does over them."""
    if len(sides) < 2:
        return False
    unknowns = sorted({unknown for side in sides for unknown in side.free_symbols}, key=str)
    recorder.ragged_sizes += map(recorder.number, unknowns)
    recorder.fix_ragged_sizes()
    return True


def exact_quotient(recorder: Recorder, length: Dim, chunk_length: int) -> Dim:
    """Return the count of chunks in a length that they fill. The trace then holds only for such lengths."""
    quotient = length // chunk_length
    if isinstance(symbolic(quotient), int) or symbolic(quotient).is_polynomial():
        return quotient
    chunks = _count_of_chunks(recorder, symbolic(length), chunk_length)
    torch_private.require(length == chunk_length * chunks)
    return chunks


def join_padded_lengths(recorder: Recorder, length: Dim, padding: Dim) -> None:
    """Take a length for the one that its padding was computed from, as a mask's is for that of its tokens."""
    own, amount = symbolic(length), symbolic(padding)
    if not isinstance(own, sympy.Symbol) or isinstance(amount, int) or len(amount.free_symbols) != 1:
        return
    (other,) = amount.free_symbols
    if (
        other != own
        and recorder.sizes[other.name] == recorder.sizes[own.name]
        and _chunk_length(other + amount)
    ):
        torch_private.require(length == recorder.number(other))


def _count_of_chunks(recorder: Recorder, length: Size, chunk_length: int) -> Dim:
    count = torch_private.size_functions.FloorDiv(length, chunk_length)
    if count not in recorder.chunk_counts:
        chunks = recorder.chunk_counts[count] = recorder.symbol(evaluate(count, recorder.sizes))
        is_like_example = sympy.Ge(count, 2) if isinstance(chunks, torch.SymInt) else sympy.Eq(count, chunks)
        recorder.conditions.append(is_like_example)
        if isinstance(chunks, torch.SymInt):
            recorder.definitions[torch_private.expression(chunks)] = count
    return recorder.chunk_counts[count]


def _chunk_length(size: Size) -> int | None:
    """Return the `c` of a size's remainders `x % c`, if it divides the size for all values of the symbols.

    `x % c` and `x` differ by a multiple of `c`, so one can stand for the other in a sum.
    """
    terms = sympy.Add.make_args(size) if isinstance(size, sympy.Basic) else ()
    divisors = {factor.args[1] for term in terms if _is_remainder(factor := term.as_coeff_Mul()[1])}
    if len(divisors) != 1 or not (divisor := divisors.pop()).is_Integer or divisor < 2:
        return None

    def congruent(expression: Size) -> Size:
        summands = []
        for term in sympy.Add.make_args(expression):
            coefficient, factor = term.as_coeff_Mul()
            is_replaced = coefficient.is_Integer and _is_remainder(factor) and factor.args[1] == divisor
            summands.append(coefficient * congruent(factor.args[0]) if is_replaced else term)
        return sympy.Add(*summands)

    rest = congruent(size)
    return int(divisor) if rest.is_Integer and rest % divisor == 0 else None


def _is_remainder(expression: Size) -> bool:
    return type(expression).__name__ in _REMAINDERS


def defined(recorder: Recorder, size: Size) -> Size:
    """Return a size without the symbols for counts of chunks.

    Where a guard has found that no padding was needed, `64 * chunks` is the input's own length again.
    """
    if not recorder.definitions or size.free_symbols.isdisjoint(recorder.definitions):
        return size
    for length, replacement in torch_private.replacements_of(recorder.shapes).items():
        chunk_length, chunks = replacement.as_coeff_Mul()
        if chunks in recorder.definitions and length not in recorder.definitions:
            unpadded = size.xreplace({chunks: length / chunk_length})
            size = unpadded if unpadded.is_integer else size
    return with_definitions(recorder, size)


def define_arguments(recorder: Recorder, node: Node) -> None:
    """Let a recorded node run without values for the counts of chunks, as a guard's probe has to."""
    if recorder.definitions:
        node.args, node.kwargs = map_aggregate(
            (node.args, node.kwargs),
            lambda arg: with_definitions(recorder, arg) if isinstance(arg, sympy.Basic) else arg,
        )


def with_definitions(recorder: Recorder, expression: Size) -> Size:
    """Put in the definitions of the counts of chunks. A later one may use an earlier one's symbol."""
    for chunks, definition in reversed(recorder.definitions.items()):
        expression = expression.xreplace({chunks: definition})
    return expression
