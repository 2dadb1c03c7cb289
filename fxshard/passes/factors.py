"""Tensor dims as products and concatenations of factors. Dims that must be sharded alike are unified.

The 96 outputs of a fused projection may turn out to be `concat(heads * 8, heads * 8, heads * 8)`: slices show
the concatenation, reshapes show the products, and attention unifies the three `heads`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from networkx.utils import UnionFind

from fxshard.core.ranges import Ranges, merged, moved
from fxshard.core.sizes import Size, product, ratio


@dataclass(eq=False, slots=True, repr=False)
class Dim:
    """A plain factor, until something shows that it is a product or a concatenation of `parts`."""

    classes: "DimClasses"
    size: Size
    parts: tuple["Dim", ...] = ()  # the outermost or first one first
    is_product: bool = False


class DimClasses:
    """The classes of unified dims. One dim represents each class, and has all that is known of its parts."""

    def __init__(self) -> None:
        self._sets = UnionFind()
        self._representatives: dict[Dim, Dim] = {}  # by the set's root, which networkx chooses

    def new(self, size: Size) -> Dim:
        return Dim(self, size)

    def representative(self, dim: Dim) -> Dim:
        root = self._sets[dim]
        return self._representatives.get(root, root)

    def merge(self, dim: Dim, into: Dim) -> None:
        """Join the classes of two representatives. `into` represents the union."""
        self._sets.union(dim, into)
        self._representatives[self._sets[into]] = into


def find(dim: Dim) -> Dim:
    """Return the dim that represents all that are unified with this one."""
    return dim.classes.representative(dim)


def product_of(parts: Sequence[Dim]) -> Dim:
    if len(parts) == 1:
        return parts[0]
    return Dim(parts[0].classes, product(part.size for part in parts), tuple(parts), is_product=True)


def concatenation_of(parts: Sequence[Dim]) -> Dim:
    if len(parts) == 1:
        return parts[0]
    return Dim(parts[0].classes, sum(part.size for part in parts), tuple(parts))


def factors(dim: Dim) -> list[Dim]:
    """Return what a dim is the product of, outermost first. Each is a plain factor or a concatenation."""
    dim = find(dim)
    if dim.is_product:
        return [factor for part in dim.parts for factor in factors(part)]
    return [] if dim.size == 1 else [dim]


def _sections(dim: Dim) -> list[Dim]:
    """Return what a dim is the concatenation of. Each is a plain factor or a product."""
    dim = find(dim)
    if dim.is_product or not dim.parts:
        return [dim]
    return [section for part in dim.parts for section in _sections(part)]


def terms(dim: Dim) -> list[tuple[Dim, ...]]:
    """Return a dim multiplied out, as a sum of products of plain factors."""
    dim = find(dim)
    if not dim.parts:
        return [()] if dim.size == 1 else [(dim,)]
    if not dim.is_product:
        return [term for part in dim.parts for term in terms(part)]
    products: list[tuple[Dim, ...]] = [()]
    for part in dim.parts:
        products = [outer + inner for outer in products for inner in terms(part)]
    return products


def _split_factor(dim: Dim, outer_size: Size) -> bool:
    """Record that a plain factor is a product of two, if `outer_size` divides it."""
    inner_size = ratio(dim.size, outer_size)
    if dim.parts or inner_size is None:
        return False
    dim.parts, dim.is_product = (dim.classes.new(outer_size), dim.classes.new(inner_size)), True
    return True


def regroup(classes: DimClasses, dims: Sequence[Dim], sizes: Sequence[Size]) -> tuple[list[Dim], list[Dim]]:
    """Return the dims that a reshape to `sizes` makes, and the factors that it mixes beyond recognition."""
    pending = [factor for dim in dims for factor in factors(dim)][::-1]  # The next one is the last.
    new_dims: list[Dim] = []
    mixed: list[Dim] = []
    surplus: Size = 1  # the part of the mixed factors that the new dims have not used up yet
    for size in sizes:
        parts: list[Dim] = []
        missing = size
        while missing != 1 and pending and surplus == 1:
            factor = pending.pop()
            if find(factor).is_product:  # It was split after it was listed.
                pending += factors(factor)[::-1]
            elif (quotient := ratio(missing, factor.size)) is not None:
                parts.append(factor)
                missing = quotient
            elif _split_factor(find(factor), missing):
                pending += find(factor).parts[::-1]
            else:
                mixed.append(factor)
                surplus = factor.size
        if missing != 1:
            while ratio(surplus, missing) is None and pending:
                mixed.append(pending.pop())
                surplus = product((surplus, mixed[-1].size))
            surplus = ratio(surplus, missing) or 1
            parts.append(classes.new(missing))
        new_dims.append(product_of(parts) if parts else classes.new(1))
    return new_dims, mixed


def reshaped(classes: DimClasses, dims: Sequence[Dim], sizes: Sequence[Size]) -> tuple[list[Dim], list[Dim]]:
    """This is `regroup`, except that the last dims stay as they are if their sizes do.

    `regroup` would lose them after sizes that are equal only by a guard.
    """
    kept = 0
    while kept < min(len(dims), len(sizes)) and dims[-1 - kept].size == sizes[-1 - kept]:
        kept += 1
    new_dims, mixed = regroup(classes, dims[: len(dims) - kept], sizes[: len(sizes) - kept])
    return [*new_dims, *dims[len(dims) - kept :]], mixed


def section(dim: Dim, start: int, stop: int) -> Dim | None:
    """Return the part of a dim that a slice takes, or None if the slice cuts through an inner factor."""
    dim = find(dim)
    if (start, stop) == (0, dim.size):
        return dim
    if dim.is_product:
        outermost, *inner = factors(dim)
        stride = dim.size // outermost.size
        if start % stride or stop % stride:
            return None
        sliced = section(outermost, start // stride, stop // stride)
        return product_of([sliced, *inner]) if sliced else None
    if not dim.parts:
        dim.parts = tuple(dim.classes.new(size) for size in (start, stop - start, dim.size - stop) if size)
    sections, offset = [], 0
    last = find(dim.parts[-1])
    if last.parts and not last.is_product:  # or each slice of a long split would nest them one level deeper
        dim.parts = (*dim.parts[:-1], *last.parts)
    for part in dim.parts:
        part_start, part_stop = max(start - offset, 0), min(stop - offset, part.size)
        if part_start < part_stop:
            sections.append(section(part, part_start, part_stop))
        offset += part.size
    described = [known for known in sections if known]
    return concatenation_of(described) if described and len(described) == len(sections) else None


def _contains(dim: Dim, other: Dim) -> bool:
    dim = find(dim)
    return dim is other or any(_contains(part, other) for part in dim.parts)


def unify(a: Dim, b: Dim) -> bool:
    """Record that two dims are sharded alike, and return False if their structures disagree."""
    a, b = find(a), find(b)
    if a is b:
        return True
    if not a.parts or not b.parts:
        plain, other = (b, a) if a.parts else (a, b)
        if not _contains(other, plain):
            plain.classes.merge(plain, into=other)
        return True
    if a.is_product and b.is_product:
        return _unify_products(a, b)
    return _unify_with_concatenation(b, a) if b.is_product else _unify_with_concatenation(a, b)


def _unify_products(a: Dim, b: Dim) -> bool:
    b_factors = factors(b)
    a_factors, mixed = regroup(a.classes, [a], [factor.size for factor in b_factors])
    if mixed or len(b_factors) < 2:
        return False
    agreements = [unify(*pair) for pair in zip(a_factors, b_factors)]  # All pairs are tried.
    return all(agreements)


def _unify_with_concatenation(dim: Dim, concatenation: Dim) -> bool:
    offset, agree = 0, True
    for joined in _sections(concatenation):
        if not (isinstance(dim.size, int) and isinstance(joined.size, int)):
            return False
        part = section(dim, offset, offset + joined.size)
        agree &= part is not None and unify(part, joined)
        offset += joined.size
    return agree


def selected(dim: Dim, box: Mapping[Dim, Ranges]) -> Ranges:
    """Return the indices of a dim at which each factor in `box` lies within its ranges."""
    dim = find(dim)
    if not dim.parts:
        return box.get(dim, ((0, dim.size),))
    if dim.is_product:
        return _selected_of_product(dim.parts, box)
    spans: list[tuple[int, int]] = []
    offset = 0
    for part in dim.parts:
        spans += moved(selected(part, box), shift=offset)
        offset += part.size
    return merged(spans)


def _selected_of_product(parts: Sequence[Dim], box: Mapping[Dim, Ranges]) -> Ranges:
    outermost, *inner = parts
    outer_ranges = selected(outermost, box)
    if not inner:
        return outer_ranges
    inner_ranges, stride = _selected_of_product(inner, box), product(part.size for part in inner)
    return _nested(outer_ranges, inner_ranges, stride)


@lru_cache(maxsize=1 << 12)
def _nested(outer_ranges: Ranges, inner_ranges: Ranges, stride: int) -> Ranges:
    """Return the indices `outer * stride + inner`. Every layer of a model asks for the same ones."""
    if inner_ranges == ((0, stride),):
        return moved(outer_ranges, scale=stride)
    indices = (index for start, stop in outer_ranges for index in range(start, stop))
    return merged(span for index in indices for span in moved(inner_ranges, shift=index * stride))
