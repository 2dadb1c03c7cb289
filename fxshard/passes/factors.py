"""Dimensions as products and concatenations of factors, joined by union-find."""

from collections.abc import Mapping, Sequence

from fxshard.core.plan import Ranges
from fxshard.core.ranges import merged, moved
from fxshard.core.sizes import Size, product, ratio


class Dim:
    """A factor, until something shows that it is a product or a concatenation of `parts`."""

    __slots__ = ("is_product", "parent", "parts", "size")

    def __init__(self, size: Size, parts: Sequence["Dim"] = (), is_product: bool = False) -> None:
        self.size, self.parts, self.is_product = size, tuple(parts), is_product
        self.parent = self


def find(dim: Dim) -> Dim:
    while dim.parent is not dim:
        dim.parent = dim.parent.parent
        dim = dim.parent
    return dim


def times(parts: Sequence[Dim]) -> Dim:
    return parts[0] if len(parts) == 1 else Dim(product(part.size for part in parts), parts, True)


def joined(parts: Sequence[Dim]) -> Dim:
    return parts[0] if len(parts) == 1 else Dim(sum(part.size for part in parts), parts)


def factors(dim: Dim) -> list[Dim]:
    """Outermost first; each is a plain factor or a concatenation."""
    dim = find(dim)
    if dim.is_product:
        return [factor for part in dim.parts for factor in factors(part)]
    return [] if dim.size == 1 else [dim]


def pieces(dim: Dim) -> list[Dim]:
    dim = find(dim)
    return (
        [piece for part in dim.parts for piece in pieces(part)] if dim.parts and not dim.is_product else [dim]
    )


def terms(dim: Dim) -> list[tuple[Dim, ...]]:
    """The dimension as a sum of products of plain factors."""
    dim = find(dim)
    if not dim.parts:
        return [(dim,)] if dim.size != 1 else [()]
    if not dim.is_product:
        return [term for part in dim.parts for term in terms(part)]
    found: list[tuple[Dim, ...]] = [()]
    for part in dim.parts:
        found = [a + b for a in found for b in terms(part)]
    return found


def _divide(dim: Dim, first: Size) -> tuple[Dim, Dim] | None:
    """A plain factor as two, the outer one of size `first`."""
    rest = ratio(dim.size, first)
    if dim.parts or rest is None:
        return None
    dim.parts, dim.is_product = (Dim(first), Dim(rest)), True
    return dim.parts[0], dim.parts[1]


def regroup(dims: Sequence[Dim], sizes: Sequence[Size]) -> tuple[list[Dim], list[Dim]]:
    """A reshape's dimensions, and the factors that it mixes beyond recognition."""
    pending = [factor for dim in dims for factor in factors(dim)][::-1]
    made: list[Dim] = []
    lost: list[Dim] = []
    owed: Size = 1  # what the mixed factors hold beyond the dimensions made so far
    for size in sizes:
        parts: list[Dim] = []
        left = size
        while left != 1 and pending and owed == 1:
            factor = pending.pop()
            if find(factor).is_product:  # divided since it was listed
                pending += factors(factor)[::-1]
            elif (rest := ratio(left, factor.size)) is not None:
                parts.append(factor)
                left = rest
            elif halves := _divide(find(factor), left):
                pending += halves[::-1]
            else:
                lost.append(factor)
                owed = factor.size
        if left != 1:
            while ratio(owed, left) is None and pending:
                lost.append(pending.pop())
                owed = product((owed, lost[-1].size))
            owed = ratio(owed, left) or 1
            parts.append(Dim(left))
        made.append(times(parts) if parts else Dim(1))
    return made, lost


def section(dim: Dim, start: int, stop: int) -> Dim | None:
    """The part of a dimension that a slice takes, if it has a description."""
    dim = find(dim)
    if (start, stop) == (0, dim.size):
        return dim
    if dim.is_product:
        first, *rest = factors(dim)
        unit = dim.size // first.size
        part = None if start % unit or stop % unit else section(first, start // unit, stop // unit)
        return part and times([part, *rest])
    if not dim.parts:
        dim.parts = tuple(Dim(size) for size in (start, stop - start, dim.size - stop) if size)
    found, offset = [], 0
    for part in dim.parts:
        low, high = max(start - offset, 0), min(stop - offset, part.size)
        if low < high:
            found.append(section(part, low, high))
        offset += part.size
    return None if None in found else joined(found)  # type: ignore[arg-type]


def _contains(dim: Dim, other: Dim) -> bool:
    dim = find(dim)
    return dim is other or any(_contains(part, other) for part in dim.parts)


def unify(a: Dim, b: Dim) -> bool:
    """Record that two dimensions are cut alike. False if their structures disagree."""
    a, b = find(a), find(b)
    if a is b:
        return True
    if not a.parts or not b.parts:
        plain, other = (a, b) if not a.parts else (b, a)
        if not _contains(other, plain):
            plain.parent = other
        return True
    if a.is_product and b.is_product:
        theirs = factors(b)
        ours, lost = regroup([a], [factor.size for factor in theirs])
        if len(theirs) > 1 and not lost:
            return all([unify(x, y) for x, y in zip(ours, theirs)])
        return False
    a, b = (b, a) if b.is_product else (a, b)
    offset, agreed = 0, True
    for piece in pieces(b):
        if not (isinstance(a.size, int) and isinstance(piece.size, int)):
            return False
        part = section(a, offset, offset + piece.size)
        agreed &= part is not None and unify(part, piece)
        offset += piece.size
    return agreed


def selected(dim: Dim, box: Mapping[Dim, Ranges]) -> Ranges:
    """The indices of a dimension at which the factors in `box` lie in their ranges."""
    dim = find(dim)
    if not dim.parts:
        return box.get(dim, ((0, dim.size),))
    spans: list[tuple[int, int]] = []
    if not dim.is_product:
        offset = 0
        for part in dim.parts:
            spans += moved(selected(part, box), shift=offset)
            offset += part.size
        return merged(spans)
    rest = times(dim.parts[1:])
    outside, inside = selected(dim.parts[0], box), selected(rest, box)
    if inside == ((0, rest.size),):
        return moved(outside, rest.size)
    for start, stop in outside:
        for index in range(start, stop):
            spans += moved(inside, shift=index * rest.size)
    return merged(spans)
